"""Python's part of a trace, for `ballast check`. See worker/engine/audit/trace.h."""

import contextlib
import hashlib
import os
import random
import sys
import types
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from ballast import _compile, _engine, _software
from ballast._modules import Modules

_MOST_ITEMS = 100
_MOST_BYTES = 1 << 20
_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))


def _plain(value: object, depth: int = 2) -> object:
    """What can be compared of a value, or None."""
    if isinstance(value, bool | int | float | str):
        return value
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta:
        return value.tolist() if value.nbytes <= _MOST_BYTES and not value.requires_grad else None
    if isinstance(value, np.ndarray):
        return value.tolist() if value.nbytes <= _MOST_BYTES and value.dtype != object else None
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return value.get_state()[1].tolist(), value.get_state()[2]
    if depth == 0:
        return None
    if isinstance(value, nn.Module):
        value = [each.detach() for each in (*value.parameters(), *value.buffers())]
    elif Modules.is_followed(type(value)):  # type: ignore[arg-type]
        value = getattr(value, "__dict__", None)
    items = list(value.values()) if isinstance(value, dict) else value
    if isinstance(items, list | tuple):
        return len(items), [_plain(each, depth - 1) for each in items[:_MOST_ITEMS]]
    return None


def _is_users_own(namespace: dict[str, object]) -> bool:
    return "__file__" in namespace and _software.is_users_own(str(namespace.get("__name__")))


def _variables(modules: Modules) -> Iterator[tuple[str, object]]:
    # The script is there under two names.
    for module in {id(each): each for each in list(sys.modules.values())}.values():
        if type(module) is types.ModuleType and _is_users_own(vars(module)):
            prefix = "" if module.__name__ == "__main__" else f"{module.__name__}."
            yield from ((f"the global `{prefix}{k}`", v) for k, v in list(vars(module).items()))
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if _is_users_own(frame.f_globals) and frame.f_code.co_name != "<module>":
            where = frame.f_code.co_name
            yield from ((f"`{k}` in {where}()", v) for k, v in dict(frame.f_locals).items())
        frame = frame.f_back
    for path, layer in modules.layers.items():
        for key, value in vars(layer).items():
            if key not in _OWN_ATTRIBUTES:
                yield f"the attribute `{path}.{key}`", value


class Trace:
    @staticmethod
    def open(modules: Modules, stack: contextlib.ExitStack) -> "Trace | None":
        """None unless this is a worker of `ballast check`. The stack undoes its hook."""
        folder, worker = os.environ.get("BALLAST_TRACE"), os.environ.get("BALLAST_WORKER_ID")
        if not folder or not worker:
            return None
        trace = Trace(modules, Path(folder, f"python-{worker}.tsv"))
        # A hook would change what is compiled.
        if not _compile.is_used():
            stack.enter_context(register_module_forward_hook(trace._log_output))
        return trace

    def __init__(self, modules: Modules, path: Path) -> None:
        self._modules, self._path = modules, path
        self._names = {id(layer): name for name, layer in modules.layers.items()}
        self._step = -1

    def _log_output(self, layer: nn.Module, _: object, output: object) -> None:
        for each in output if isinstance(output, tuple | list) else [output]:
            if type(each) is not torch.Tensor or id(layer) not in self._names:
                continue
            if each.layout == torch.strided and not each.is_nested:
                # Inside torch.func's transforms a tensor has no memory to hash.
                with contextlib.suppress(RuntimeError):
                    _engine.log_output(f"{self._names[id(layer)]} ({type(layer).__name__})", each)

    def add_variables(self, step: int) -> None:
        """The kind `variable`, for the program's values as the step's first `backward` begins."""
        if step == self._step:
            return
        self._step = step
        with self._path.open("a") as file:
            for name, value in _variables(self._modules):
                if id(value) not in self._names and (plain := _plain(value)) is not None:
                    digest = hashlib.blake2b(repr(plain).encode(), digest_size=8).hexdigest()
                    print(
                        step,
                        "",
                        "",
                        "variable",
                        " ".join(name.split()),
                        digest,
                        sep="\t",
                        file=file,
                    )
