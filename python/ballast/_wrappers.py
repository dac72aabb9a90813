"""DataParallel, DDP and torch.compile's wrapper, none of which is part of the state."""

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


def _compile_in_place(module: Any, wrapper: Any) -> None:
    """As `module.compile()`, with the wrapper's options."""
    from torch._dynamo import external_utils, trace_rules

    call = module._call_impl
    # Dynamo does not begin in PyTorch's own code, such as that of nn.Sequential.
    if trace_rules.check(module.forward):
        call = external_utils.wrap_inline(call)
    module._compiled_call_impl = wrapper.dynamo_ctx(call)


def unwrap(module: nn.Module, wrapper_stays: bool = False) -> nn.Module:
    """Takes out DataParallel, DDP and torch.compile's wrapper, wherever they are.

    What was compiled stays so. With `wrapper_stays`, the caller goes on calling `module`.
    """
    compilers = []
    while inner := _wrapped_by(module):
        if inner == "_orig_mod" and not wrapper_stays:
            compilers.append(module)
        module = module.get_submodule(inner)
    if compilers:
        _compile_in_place(module, compilers[0])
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
    return unwrap(module, wrapper_stays=True)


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
