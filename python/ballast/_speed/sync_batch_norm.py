"""SyncBatchNorm for the peer on the CPU, where PyTorch refuses its own.

Like PyTorch's, it takes one all-gather forward and one all-reduce backward. It goes over an
activation with PyTorch's fused kernels, which keep its memory format.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def _normalize(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    return torch.native_batch_norm(x, weight, bias, mean, var, False, 0, eps)[0]


class _Synchronised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any) -> Tensor:
        channels = x.size(1)
        moments = torch.batch_norm_update_stats(x, None, None, 0)
        mine = torch.cat([*moments, x.new_tensor([x.numel() // channels])])
        rows = mine.new_empty(dist.get_world_size(), len(mine))
        dist.all_gather_into_tensor(rows.view(-1), mine)
        means, variances, counts = rows[:, :channels], rows[:, channels:-1], rows[:, -1]
        count = counts.sum().item()
        shares = counts / count
        mean = shares @ means
        var = shares @ (means - mean).square_().add_(variances)
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(var * (count / (count - 1)), layer.momentum)
        ctx.save_for_backward(x, weight, mean, var)
        ctx.count, ctx.eps = count, layer.eps
        return _normalize(x, weight, bias, mean, var, layer.eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, var = ctx.saved_tensors
        if dy.stride() != x.stride():  # Or the kernels take their slow path.
            dy = torch.empty_like(x).copy_(dy)
        inverse_std = (var + ctx.eps).rsqrt_()
        # This worker's sums of dy * x_hat and of dy. DDP averages them with the other gradients.
        _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            dy, x, weight, None, None, mean, inverse_std, True, ctx.eps, [False, True, True]
        )
        sums = torch.stack([grad_weight, grad_bias])
        dist.all_reduce(sums)
        # dx = gain * (dy - mean(dy * x_hat) * x_hat - mean(dy)), which is a normalisation plus dy.
        gain = weight * inverse_std
        slope, offset = sums.mul_(gain / -ctx.count)
        dx = _normalize(x, slope, offset, mean, var, ctx.eps)
        return dx.addcmul_(dy, gain.view(-1, 1, 1)), grad_weight, grad_bias, None


class CpuSyncBatchNorm2d(nn.BatchNorm2d):
    """For float32, with the weights and running statistics that BatchNorm2d has by default."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or dist.get_world_size() == 1:
            return super().forward(input)
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        output: Tensor = _Synchronised.apply(input, self.weight, self.bias, self)
        return output


def synchronise(model: nn.Module) -> nn.Module:
    """On a GPU, with PyTorch's own SyncBatchNorm."""
    if next(model.parameters()).is_cuda:
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return converted
    for layer in model.modules():
        if type(layer) is nn.BatchNorm2d:
            layer.__class__ = CpuSyncBatchNorm2d
    return model
