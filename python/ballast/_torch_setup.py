"""What must be different in PyTorch's Python layer while the engine runs."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ballast import _engine

_NONDETERMINISM = r".*(does not have a deterministic implementation|non-deterministic algorithm)"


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
    # TorchScript's optimiser would go round the BatchNorm kernel, and fuse after a count of calls.
    stack.enter_context(torch.jit._fuser.optimized_execution(False))
    stack.callback(torch._C._jit_set_profiling_mode, torch._C._jit_set_profiling_mode(False))
    # BatchNorm refuses one row before any kernel is reached, and the other replicas add theirs.
    stack.enter_context(replacing(nn.functional, "_verify_batch_size", _accept_any_batch_size))
