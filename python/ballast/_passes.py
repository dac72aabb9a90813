"""The user's functions of a batch, in the form that the engine calls."""

import contextlib
import contextvars
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ballast import _compile, _engine, _packing
from ballast._errors import PermanentError

Number = torch.Tensor | float


@dataclasses.dataclass
class Loss:
    """A micro-batch's loss as a sum. A step's loss is all the totals over all the weights."""

    total: torch.Tensor
    weight: Number | None = None
    """How many things were summed, such as tokens. None for the number of samples."""
    metrics: Mapping[str, Number] = dataclasses.field(default_factory=dict)
    """Further sums, reported over the same weight: a count of right answers gives the accuracy."""


@_compile.untraced
def gather(tensor: torch.Tensor) -> torch.Tensor:
    """In a loss: every replica's tensor, joined in order along the first axis, with its gradient.

    Every replica must call it, and the tensors may differ only in their number of rows. In
    evaluation a batch stands by itself, and this returns what it is given.
    """
    if not isinstance(tensor, torch.Tensor):
        raise PermanentError(f"gather takes a tensor, not {type(tensor).__name__}")
    return _engine.gather(tensor)


def _as_tensor(value: Number) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)


def on_batches(function: Callable[[Any], Any]) -> Callable[[bytes, list[torch.Tensor]], Any]:
    """It may be called on another thread, and behaves there as it would on this one."""
    variables, debugger = contextvars.copy_context(), sys.gettrace()

    def call(structure: bytes, tensors: list[torch.Tensor]) -> Any:
        torch._C._set_graph_executor_optimize(False)
        if debugger is not None and sys.gettrace() is None:
            sys.settrace(debugger)
        return variables.copy().run(function, _packing.join(structure, tensors))

    return call


def as_loss(function: Callable[[Any], torch.Tensor | Loss]) -> "_engine.LossFunction":
    call = on_batches(function)

    def compute(
        structure: bytes, tensors: list[torch.Tensor], samples: int
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
        offloading: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if _engine.is_offloading():
            offloading = torch.autograd.graph.saved_tensors_hooks(
                _engine.Offloaded, _engine.Offloaded.take
            )
        with offloading:
            loss = call(structure, tensors)
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            loss = Loss(loss.to(torch.promote_types(loss.dtype, torch.float32)) * samples)
        if not isinstance(loss, Loss):
            got = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise PermanentError(
                f"the loss must be a mean as a tensor, or a ballast.Loss, not {got}"
            )
        return (
            loss.total,
            _as_tensor(samples if loss.weight is None else loss.weight),
            {name: _as_tensor(value) for name, value in loss.metrics.items()},
        )

    return compute


def as_prediction(function: Callable[[Any], Any]) -> "_engine.PredictFunction":
    call = on_batches(function)
    return lambda structure, tensors: _packing.dumps(call(structure, tensors))
