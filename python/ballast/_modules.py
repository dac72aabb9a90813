"""Gets a user's module ready for the engine, or says why it cannot be trained."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ballast._errors import PermanentError


def _wrapped_by(module: nn.Module) -> str | None:
    """The name of the module inside, if this is only a wrapper."""
    if isinstance(module, nn.DataParallel | DistributedDataParallel):
        return "module"
    # By its field, because naming torch.compile's class would import the compiler.
    return "_orig_mod" if "_orig_mod" in module._modules else None


def is_compiled(model: nn.Module) -> bool:
    return any(
        _wrapped_by(each) == "_orig_mod" or getattr(each, "_compiled_call_impl", None)
        for each in model.modules()
    )


def unwrap(module: nn.Module) -> nn.Module:
    """Takes out DataParallel, DDP and torch.compile's wrapper, wherever they are."""
    while inner := _wrapped_by(module):
        module = module.get_submodule(inner)
    for name, child in list(module._modules.items()):
        if child is not None and (plain := unwrap(child)) is not child:
            module._modules[name] = plain
    return module


def plain_name(model: nn.Module, name: str) -> str:
    """A state dict's key as it would be after `unwrap`."""
    module: nn.Module | None = model
    parts = []
    for part in name.split("."):
        if module is None or part != _wrapped_by(module):
            parts.append(part)
        module = module._modules[part] if module is not None and part in module._modules else None
    return ".".join(parts)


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


def check(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
            raise PermanentError(
                f"{name} has no values yet. In the model's factory, run a lazy layer once"
            )
        if parameter._post_accumulate_grad_hooks:
            raise PermanentError(
                f"{name} has a post-accumulate hook, which would see one replica's gradient. Use "
                "the optimizer's register_step_pre_hook, which sees the step's"
            )
    registered = {id(each) for each in model.parameters()}
    for name, module in model.named_modules():
        _refuse_strays(name, module, registered)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise PermanentError(f"{name} has sparse gradients. Make it with sparse=False")


def settle(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Moves the tensors that are plain attributes. The engine moves those that are registered."""
    for module in model.modules():
        for field, value in list(vars(module).items()):
            if isinstance(value, torch.Tensor) and not value.requires_grad:
                widen = dtype == torch.float64 and value.is_floating_point()
                vars(module)[field] = value.to(device, dtype if widen else value.dtype)
        if isinstance(module, nn.RNNBase):
            # It would give this replica weights of its own.
            vars(module)["flatten_parameters"] = lambda: None
