"""Gets a user's module ready for the engine, or says why it cannot be trained."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ballast._errors import PermanentError


def _contained(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            if isinstance(item, nn.Module | nn.Parameter):
                yield f"{path}[{key!r}]", item


def _refuse_strays(name: str, module: nn.Module, registered: set[int]) -> None:
    for field, value in vars(module).items():
        for path, item in _contained(value, f"{name}.{field}".lstrip(".")):
            parameters = item.parameters() if isinstance(item, nn.Module) else [item]
            if any(each.requires_grad and id(each) not in registered for each in parameters):
                raise PermanentError(
                    f"{path} is in a plain {type(value).__name__}, so it would not be moved, "
                    "trained or saved. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList"
                )


def check(model: nn.Module, registered: set[int]) -> None:
    """`registered` has the ids of all tracked parameters."""
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise PermanentError(f"{name} is on the meta device, so it has no values to train")
    for name, module in model.named_modules():
        _refuse_strays(name, module, registered)


def _convert(tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype) -> torch.Tensor:
    """A copy that is dense, and no view of anything."""
    widen = dtype == torch.float64 and tensor.is_floating_point()
    return tensor.data.to(device or tensor.device, dtype if widen else tensor.dtype, copy=True)


def move(model: nn.Module, device: torch.device | None, dtype: torch.dtype) -> None:
    """In place, tensors that are plain attributes too. Only float64 changes a dtype."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = _convert(tensor, device, dtype)
    for module in model.modules():
        for field, value in list(vars(module).items()):
            if isinstance(value, torch.Tensor) and not value.requires_grad:
                widen = dtype == torch.float64 and value.is_floating_point()
                vars(module)[field] = value.to(
                    device or value.device, dtype if widen else value.dtype
                )


def widen(value: nn.Module | torch.Tensor) -> None:
    if isinstance(value, nn.Module):
        move(value, None, torch.float64)
    else:
        value.data = _convert(value, None, torch.float64)


def _leave_in_place() -> None:
    pass


@contextlib.contextmanager
def keeping_weights_in_place(model: nn.Module) -> Iterator[None]:
    """An RNN's flatten_parameters, called in a forward pass, would move them under the others."""
    layers = [each for each in model.modules() if isinstance(each, nn.RNNBase)]
    for layer in layers:
        vars(layer)["flatten_parameters"] = _leave_in_place
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("flatten_parameters", None)
