"""Small Python models, each with a feature that data-parallel trainers get wrong."""

import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

WIDTH = 8


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, WIDTH, generator=generator)
    return [{"x": x, "target": (x.sin().sum(),)} for x in inputs]


def loss(model, batch):
    return (model(batch["x"]).squeeze(1) - batch["target"][0]).square().mean()


def linear():
    return nn.Linear(WIDTH, WIDTH)


def head(*layers):
    return nn.Sequential(linear(), *layers, nn.Tanh(), nn.Linear(WIDTH, 1))


def grid(norm):
    return nn.Sequential(nn.Unflatten(1, (2, 4)), norm, nn.Flatten())


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def hooked():
    layer = linear()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * 0.5)
    layer.register_forward_hook(lambda _, __, output: output.sin())
    layer.weight.register_hook(lambda gradient: gradient * 2)
    return layer


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.never, self.sometimes = linear(), linear()

    def forward(self, x):
        chosen = x[:, 0] > 0.6
        return x.index_put((chosen,), self.sometimes(x[chosen])) if chosen.any() else x


class Counting(nn.Module):
    """It assigns to a buffer, has one that is not saved, and a tensor that is not registered."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("ramp", torch.linspace(1, 2, WIDTH), persistent=False)
        self.offset = torch.linspace(0, 1, WIDTH).half().float()

    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.ramp / self.calls + self.offset


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.body = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Tanh(), linear())
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=self.reentrant)


FEATURES = {
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "frozen": lambda: linear().requires_grad_(False),
    "tied": tied,
    "unused": Unused,
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "hooks": hooked,
    "assigned_buffer": Counting,
    "instance_norm": lambda: grid(nn.InstanceNorm1d(2, affine=True)),
    "group_norm": lambda: nn.GroupNorm(2, WIDTH),
    "batch_norm_in_eval_mode": lambda: nn.BatchNorm1d(WIDTH).eval(),
    "batch_norm_without_affine": lambda: nn.BatchNorm1d(WIDTH, affine=False),
    "batch_norm_without_statistics": lambda: nn.BatchNorm1d(WIDTH, track_running_stats=False),
    "cumulative_batch_norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "converted_batch_norm": lambda: nn.SyncBatchNorm(WIDTH),
    "checkpointing": lambda: Recomputed(reentrant=False),
    "reentrant_checkpointing": lambda: Recomputed(reentrant=True),
    "torchscript": lambda: torch.jit.script(
        grid(nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(), nn.Tanh()))
    ),
}


def make(*features):
    torch.manual_seed(7)
    return head(*(FEATURES[name]() for name in features))


def adam(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    rest = [p for p in model.parameters() if p.dim() <= 1]
    # A large eps, or rounding noise in a gradient that should be 0 would become a whole step.
    return torch.optim.AdamW(
        [{"params": matrices}, {"params": rest, "lr": 0.02}], lr=0.01, eps=1e-3
    )


def train_plainly(model, data, batch, steps, optimizer, first=0):
    """One process, float64, the whole batch, in the data's order."""
    for module in model.modules():
        if isinstance(module, Counting):
            module.offset = module.offset.double()
    for step in range(first, steps):
        chosen = [data[i % len(data)] for i in range(step * batch, (step + 1) * batch)]
        whole = torch.utils.data.default_collate(chosen)
        optimizer.zero_grad()
        loss(model, {"x": whole["x"].double(), "target": [whole["target"][0].double()]}).backward()
        optimizer.step()
    return model


def assert_same_state(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


def assert_close(ours, theirs):
    assert_same_state(ours.state_dict(), theirs.state_dict())
