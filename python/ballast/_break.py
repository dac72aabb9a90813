"""Tells `break` from an exception, which close a `for` loop's generator in just the same way."""

import dis
import inspect
from types import FrameType

from ballast import _engine

# With these a loop drops its iterator of its own accord. None of them can raise.
_DROPS = {"POP_TOP", "POP_ITER", "END_FOR"}


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def is_leaving_on_purpose(frame: FrameType | None) -> bool:
    """`frame` is the one that has just dropped the generator.

    An exception unwinds a frame while that is still at the instruction which raised.
    """
    # An iterator such as `islice` or `zip` held the generator. It has run out, or has raised.
    if frame is not None and _instruction(frame) == "FOR_ITER":
        return not _engine.is_unwinding()
    while frame is not None:
        if _instruction(frame) in _DROPS:
            return True
        # A generator in between, such as a progress bar's, is being closed by its own caller.
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    return False
