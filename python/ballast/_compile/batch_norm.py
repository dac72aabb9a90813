"""Keeps BatchNorm in training mode out of compiled graphs.

Inside one it would be decomposed, and so miss the engine's kernel, which waits for the other
replicas. The compiler finds shapes by running each call on fake tensors, with Python's kernels
first. One of those sees every BatchNorm, however it is spelled, and breaks the graph there.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo import exc

from ballast._errors import PermanentError

_BREAK = "BatchNorm is synchronised by Ballast"
_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA, DispatchKey.AutogradPrivateUse1)
_BATCH_NORM, _INSTANCE_NORM = (
    torch.ops.aten.batch_norm.default,
    torch.ops.aten.instance_norm.default,
)

_breaks = contextvars.ContextVar("breaks", default=False)


@contextlib.contextmanager
def _breaking(enabled: bool) -> Iterator[None]:
    token = _breaks.set(enabled)
    try:
        yield
    finally:
        _breaks.reset(token)


def _batch_norm(*arguments: Any) -> Any:
    training = arguments[5]
    if training and _breaks.get():
        exc.unimplemented(
            gb_type=_BREAK,
            context="",
            explanation="It waits for the other replicas, so it runs between graphs.",
            hints=[],
        )
    return _BATCH_NORM.decompose(*arguments)


def _instance_norm(*arguments: Any) -> Any:
    """It is written as a BatchNorm whose statistics are one sample's."""
    with _breaking(False):
        return _INSTANCE_NORM.decompose(*arguments)


@contextlib.contextmanager
def _registered(operator: Any, kernel: Callable[..., Any]) -> Iterator[None]:
    for key in _KEYS:
        operator.py_impl(key)(kernel)
    try:
        yield
    finally:
        for key in _KEYS:
            del operator.py_kernels[key]
        operator._dispatch_cache.clear()


def install(stack: contextlib.ExitStack) -> None:
    stack.enter_context(_registered(_BATCH_NORM, _batch_norm))
    stack.enter_context(_registered(_INSTANCE_NORM, _instance_norm))


@contextlib.contextmanager
def breaking_graphs() -> Iterator[None]:
    """Around the compilation of a frame."""
    try:
        with _breaking(True):
            yield
    except exc.Unsupported as error:
        if _BREAK not in str(error):
            raise
        raise PermanentError(
            "torch.compile cannot make one graph of a model with BatchNorm in training mode, which "
            "must wait for the other replicas. Take out fullgraph=True"
        ) from None
