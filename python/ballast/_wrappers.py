"""DataParallel, DDP and torch.compile's wrapper, none of which Ballast trains through."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ballast import _torch_setup
from ballast._errors import PermanentError


def _wrapped_by(module: nn.Module) -> str | None:
    """The name of the module inside, if this is only a wrapper."""
    if isinstance(module, nn.DataParallel | DistributedDataParallel):
        return "module"
    # By its field, because naming torch.compile's class would import the compiler.
    return "_orig_mod" if "_orig_mod" in module._modules else None


def unwrap(module: nn.Module) -> nn.Module:
    """Takes out DataParallel, DDP and torch.compile's wrapper, wherever they are."""
    while inner := _wrapped_by(module):
        if inner == "_orig_mod":
            _torch_setup.tell_that_compiling_is_refused()
        module = module.get_submodule(inner)
    if getattr(module, "_compiled_call_impl", None):
        _torch_setup.tell_that_compiling_is_refused()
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


def bypass(name: str, module: nn.Module) -> nn.Module:
    """As `unwrap`, for a module that the user goes on calling."""
    if isinstance(module, DistributedDataParallel):
        raise PermanentError(
            f"{name} is wrapped in DistributedDataParallel. Take that off: Ballast does its work"
        )
    if isinstance(module, nn.DataParallel):
        module.device_ids = []
    return unwrap(module)


def _only_wrap(wrapper: nn.Module, module: nn.Module, *details: Any, **options: Any) -> None:
    nn.Module.__init__(wrapper)
    wrapper.module = module


@contextlib.contextmanager
def needing_no_process_group() -> Iterator[None]:
    """For a model's factory, whose wrappers are taken off at once."""
    with (
        _torch_setup.replacing(nn.DataParallel, "__init__", _only_wrap),
        _torch_setup.replacing(DistributedDataParallel, "__init__", _only_wrap),
    ):
        yield
