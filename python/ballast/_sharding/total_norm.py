"""Makes `get_total_norm`, and so `clip_grad_norm_`, give the bits that it gives unsharded.

PyTorch's own function runs twice. The first run notes the norms of the tensors that are here. The
workers exchange those, and the second run is given them all. So the kernels and the order of the
sum are PyTorch's, in any release.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ballast import _compile, _engine, _torch_private, _torch_setup
from ballast._modules import Modules
from ballast._sharding.placeholder import Placeholder


class _Norms(TorchFunctionMode):
    """Computes each gradient's norm once. A placeholder's is 0 until it is filled in."""

    def __init__(self, gradients: Iterable[torch.Tensor]) -> None:
        super().__init__()
        gradients = list(gradients)
        self._ids = set(map(id, gradients))
        self.known = {
            id(each): torch.zeros((), dtype=each.dtype.to_real(), device=each.device)
            for each in gradients
            if isinstance(each, Placeholder)
        }

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._foreach_norm:
            return self._look_up(args[0], lambda new: func(new, *args[1:], **kwargs))
        if func is torch.linalg.vector_norm and id(args[0]) in self._ids:
            return self._look_up(args[:1], lambda new: [func(*new, *args[1:], **kwargs)])[0]
        return func(*args, **kwargs)

    def _look_up(
        self,
        tensors: Sequence[torch.Tensor],
        compute: Callable[[list[torch.Tensor]], Iterable[torch.Tensor]],
    ) -> list[torch.Tensor]:
        if new := [each for each in tensors if id(each) not in self.known]:
            self.known.update(zip(map(id, new), compute(new), strict=True))
        return [self.known[id(each)] for each in tensors]


def _exchange(
    worker: _engine.Worker, gradients: list[torch.Tensor], known: dict[int, torch.Tensor]
) -> None:
    """A norm of any dtype survives the trip as a Python float."""
    device = gradients[0].device
    here = [i for i, each in enumerate(gradients) if not isinstance(each, Placeholder)]
    norms = [known[id(gradients[i])].to(device) for i in here]
    mine = dict(zip(here, torch.stack(norms).tolist() if norms else [], strict=True))
    theirs: dict[int, float] = {}
    for message in worker.gather_bytes(json.dumps(list(mine.items())).encode()):
        theirs.update(json.loads(message))
    missing = {i: each for i, each in enumerate(gradients) if isinstance(each, Placeholder)}
    for i, each in missing.items():
        if i not in theirs:
            each.refuse()
    values = torch.tensor([theirs[i] for i in missing], dtype=torch.float64, device=device)
    for each, value in zip(missing.values(), values.unbind(), strict=True):
        known[id(each)].copy_(value)


def _tell_of_compiling() -> None:
    _engine.end_same_bits(
        "torch.compile traces clip_grad_norm_ or get_total_norm, which a sharded job runs "
        "uncompiled, to other bits than an unsharded one. Call it outside the compiled function"
    )


# As torch.compiler.assume_constant_result, which would import the compiler: tracing calls it.
vars(_tell_of_compiling)["_dynamo_marked_constant"] = True


def install(stack: contextlib.ExitStack, worker: _engine.Worker, modules: Modules) -> None:
    """The stack must undo it as the loop ends, since the exchange needs a step."""
    # Behind its decorator, so that it also holds for a name that the script has imported.
    cell = _torch_private.total_norm_cell()
    own = cell.cell_contents

    @_compile.untraced
    def total_norm(
        tensors: torch.Tensor | Iterable[torch.Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        # All workers find the same ones, so all take part in the exchange or none does.
        tracked = {id(each.tensor.grad) for each in modules.parameters}
        gradients = [each for each in tensors if id(each) in tracked]
        if not gradients or _engine.is_in_pass():
            return own(tensors, norm_type, error_if_nonfinite, foreach)
        norms = _Norms(gradients)
        with norms:
            own(tensors, norm_type, False, foreach)
        _exchange(worker, gradients, norms.known)
        with norms:
            return own(tensors, norm_type, error_if_nonfinite, foreach)

    def entry(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _tell_of_compiling()
        return total_norm(*args, **kwargs)

    stack.enter_context(_torch_setup.replacing(cell, "cell_contents", entry))
    # Or one placeholder in a list would give the rest of it other kernels.
    kinds: list[Any] = torch.utils._foreach_utils._foreach_supported_types
    kinds.append(Placeholder)
    stack.callback(kinds.remove, Placeholder)
