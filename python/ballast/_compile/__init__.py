"""torch.compile under the same-bits promise. docs/compile.md says what that takes.

Importing the compiler takes seconds, so nothing here does until the program has.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from ballast import _engine, _torch_private
from ballast._compile import disabled, imports

_Function = TypeVar("_Function", bound=Callable[..., object])

_DYNAMO = "torch._dynamo"


def enter(stack: contextlib.ExitStack, worker: _engine.Worker) -> None:
    """Until the stack ends, this holds for all compiled code, whenever it was wrapped."""
    # The compiler may be imported later, when the stack has more on it.
    own = stack.enter_context(contextlib.ExitStack())

    def install() -> None:
        if worker.settings().numerics < 2:
            disabled.ignore_earlier_wrappers(own)
            return
        _torch_private.check_dynamo()
        from ballast._compile import hooks

        hooks.install(own, worker)

    if worker.settings().numerics < 2:
        disabled.enter(own)
    own.enter_context(imports.once_imported(_DYNAMO, install))


def is_used() -> bool:
    """Whether the program has given torch.compile anything. A library's decorators do not count."""
    if _DYNAMO not in sys.modules:
        return False
    wrapped = torch._dynamo.eval_frame.always_optimize_code_objects.refs.values()
    files = [code.co_filename for each in list(wrapped) if (code := each())]
    # A module is called through PyTorch's own code.
    return any("-packages/" not in each or each.startswith(torch.__path__[0]) for each in files)


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    if _DYNAMO not in sys.modules:
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield


def untraced(function: _Function) -> _Function:
    """A compiled caller ends its graph at this function of Ballast's, and really calls it."""
    vars(function)["_torchdynamo_disable"] = True
    return function
