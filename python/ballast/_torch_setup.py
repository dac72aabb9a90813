"""What must be different in PyTorch's Python layer while the engine runs."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ballast import _engine

_NONDETERMINISM = r".*(does not have a deterministic implementation|non-deterministic algorithm)"


def keep_compiler_off() -> None:
    """For what was compiled before the environment said not to."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("force_eager")


@functools.cache
def tell_that_compiling_is_refused() -> None:
    _engine.warn(
        "torch.compile is refused, and the model runs uncompiled: compiled BatchNorm would not be "
        "synchronised, and compiled kernels follow the shapes that a worker has seen"
    )


def notice_compiled(function: object) -> None:
    if hasattr(function, "_torchdynamo_orig_callable"):
        tell_that_compiling_is_refused()


def _not_compiling(model: Any = None, **options: Any) -> Any:
    tell_that_compiling_is_refused()
    return _not_compiling if model is None else model


@contextlib.contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _accept_any_batch_size(size: list[int]) -> None:
    """TorchScript must be able to compile this."""


@contextlib.contextmanager
def _passing_on_nondeterminism() -> Iterator[None]:
    """Python turns Torch's warnings into its own. The engine must hear of these."""
    show = warnings.showwarning

    def divert(message: Any, *details: Any) -> None:
        if not _engine.report_nondeterminism(str(message)):
            show(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _NONDETERMINISM)
        # A skipped first step is no reason for this one.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        warnings.showwarning = divert  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def _setting_variable(name: str, value: str) -> Iterator[None]:
    """Only this one is put back: rebuilding the environment is unsafe under gRPC's threads."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def enter(stack: contextlib.ExitStack) -> None:
    """The stack undoes it all, and the settings that the engine makes."""
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    stack.enter_context(_passing_on_nondeterminism())
    tell_that_compiling_is_refused.cache_clear()
    stack.enter_context(replacing(torch, "compile", _not_compiling))
    stack.enter_context(_setting_variable("TORCHDYNAMO_DISABLE", "1"))
    stack.callback(lambda: "torch._dynamo" in sys.modules and torch.compiler.set_stance("default"))
    # TorchScript's optimiser would go round the BatchNorm kernel, and fuse after a count of calls.
    stack.enter_context(torch.jit._fuser.optimized_execution(False))
    stack.callback(torch._C._jit_set_profiling_mode, torch._C._jit_set_profiling_mode(False))
    # BatchNorm refuses one row before any kernel is reached, and the other replicas add theirs.
    stack.enter_context(replacing(nn.functional, "_verify_batch_size", _accept_any_batch_size))
