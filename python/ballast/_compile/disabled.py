"""Jobs of numerics 1 began when nothing was compiled, and must keep their bits."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

from ballast import _engine
from ballast._torch_setup import replacing


@functools.cache
def _tell() -> None:
    _engine.warn(
        "torch.compile has no effect, because the job has training.numerics 1, and compiling would "
        "change its bits. To compile, resume it with --set training.numerics=2, which ends the "
        "same-bits promise, or submit a new job"
    )


def _not_compiling(model: Any = None, **options: Any) -> Any:
    _tell()
    return _not_compiling if model is None else model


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
    _tell.cache_clear()
    stack.enter_context(replacing(torch, "compile", _not_compiling))
    stack.enter_context(_setting_variable("TORCHDYNAMO_DISABLE", "1"))


def ignore_earlier_wrappers(stack: contextlib.ExitStack) -> None:
    from torch._dynamo import eval_frame

    choose = eval_frame._callback_from_stance

    def tell_and_choose(callback: Any) -> Any:
        if callback:
            _tell()
        return choose(callback)

    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(replacing(eval_frame, "_callback_from_stance", tell_and_choose))
