"""One module object, as the engine's Model."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ballast import _engine, _packing
from ballast._errors import PermanentError

Named = list[tuple[str, torch.Tensor]]
Number = torch.Tensor | float


@dataclasses.dataclass
class Loss:
    """A micro-batch's loss as a sum. A step's loss is all the totals over all the weights."""

    total: torch.Tensor
    weight: Number | None = None
    """How many things were summed, such as tokens. None for the number of samples."""
    metrics: Mapping[str, Number] = dataclasses.field(default_factory=dict)
    """Further sums, reported over the same weight: a count of right answers gives the accuracy."""


LossFunction = Callable[[Any, Any], torch.Tensor | Loss]
Predict = Callable[[Any, Any], Any]


def _as_tensor(value: Number) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)


@functools.cache
def _tell_of_cache(name: str) -> None:
    _engine.warn(
        f"the buffer {name} changed its shape, so each replica keeps its own, unsaved. The bits "
        "stay the same only if its values do not depend on earlier batches"
    )


class Replica:
    def __init__(self, module: nn.Module, loss: LossFunction, predict: Predict | None) -> None:
        self.module = module
        self._loss = loss
        self._predict = predict
        self._buffers = [
            (f"{path}.{name}".lstrip("."), owner, name, buffer)
            for path, owner in module.named_modules()
            for name, buffer in owner._buffers.items()
        ]

    def contents(self) -> tuple[Named, Named, set[str]]:
        """Parameters and buffers under their state dict's names, and the buffers it leaves out."""
        parameters = {id(each): name for name, each in self.module.named_parameters()}
        buffers = {id(each): (name, each) for name, each in self.module.named_buffers()}
        saved = self.module.state_dict(keep_vars=True)
        for name, value in saved.items():
            if id(value) not in parameters and id(value) not in buffers:
                raise PermanentError(
                    f"{name} in the model's state dict is neither a parameter nor a buffer. Make "
                    "it one, or keep it in an object that you give to `state`"
                )
        listed = {id(each) for each in saved.values()}
        if unsaved := [name for key, name in parameters.items() if key not in listed]:
            raise PermanentError(f"the model's state dict leaves out the parameter {unsaved[0]}")
        transient = [each for key, each in buffers.items() if key not in listed]
        return (
            [(name, each) for name, each in saved.items() if id(each) in parameters],
            [(name, each) for name, each in saved.items() if id(each) in buffers] + transient,
            {name for name, _ in transient},
        )

    def collect_buffers(self) -> None:
        for path, owner, name, own in self._buffers:
            assigned = owner._buffers[name]
            if assigned is own:
                continue
            if own is not None and assigned is not None and assigned.shape == own.shape:
                own.detach().copy_(assigned.detach())
                owner._buffers[name] = own
            elif name in owner._non_persistent_buffers_set:
                _tell_of_cache(path)
            else:
                raise PermanentError(
                    f"the buffer {path} changed its shape. Give it the final one from the start, "
                    "or if it is only a cache, register it with persistent=False"
                )

    def compute_loss(
        self, structure: bytes, tensors: list[torch.Tensor], samples: int
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
        offloading: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if _engine.is_offloading():
            offloading = torch.autograd.graph.saved_tensors_hooks(
                _engine.Offloaded, _engine.Offloaded.take
            )
        torch._C._set_graph_executor_optimize(False)  # Each replica's thread has its own setting.
        with offloading:
            loss = self._loss(self.module, _packing.join(structure, tensors))
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            loss = Loss(loss.to(torch.promote_types(loss.dtype, torch.float32)) * samples)
        if not isinstance(loss, Loss):
            got = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise PermanentError(
                f"`loss` must return a mean as a tensor, or a ballast.Loss, not {got}"
            )
        return (
            loss.total,
            _as_tensor(samples if loss.weight is None else loss.weight),
            {name: _as_tensor(value) for name, value in loss.metrics.items()},
        )

    def predict(self, structure: bytes, tensors: list[torch.Tensor]) -> bytes:
        assert self._predict is not None
        torch._C._set_graph_executor_optimize(False)
        return _packing.dumps(self._predict(self.module, _packing.join(structure, tensors)))
