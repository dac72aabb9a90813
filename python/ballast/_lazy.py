"""Lets lazy layers find their shapes before the replicas run, alike on every worker."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from ballast import _compile, _engine, _passes
from ballast._errors import PermanentError
from ballast._modules import Modules


def waiting(modules: Modules) -> list[nn.Module]:
    """The layers that have not run yet. They may have been given their values."""
    return [
        each
        for each in modules.layers.values()
        if isinstance(each, LazyModuleMixin)
        if hasattr(each, "_initialize_hook")
    ]


def materialize(
    worker: _engine.Worker, modules: Modules, data: object, function: Callable[[Any], Any]
) -> set[str]:
    """Runs `function` once if any layer is still lazy. Returns the tensors that it missed."""
    modules.refresh()
    layers = waiting(modules)
    if not layers:
        return set()
    fresh: dict[torch.Tensor, torch.Tensor] = {}
    unmade = {each for layer in layers for each in layer.buffers(recurse=False) if is_lazy(each)}

    def note_fresh_buffers(layer: nn.Module, _: object) -> None:
        for each in unmade.intersection(layer.buffers(recurse=False)):
            fresh.setdefault(each, each.clone())

    call = _passes.on_batches(function)

    def run(structure: bytes, tensors: list[torch.Tensor]) -> bytes:
        # The real pass reports a true error. This one has no peers, which may be all that is wrong.
        with contextlib.suppress(Exception):
            call(structure, tensors)
        return b""

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(note_fresh_buffers))
        stack.enter_context(_compile.running_eagerly())
        stack.callback(modules.unwatched.clear)
        modules.unwatched += layers
        worker.rehearse(data, run)
    for buffer, value in fresh.items():
        buffer.copy_(value)
    modules.invalidate()
    return {each.name for each in modules.parameters + modules.buffers if is_lazy(each.tensor)}


def check_still_lazy(modules: Modules, names: set[str]) -> None:
    if not names:
        return
    for each in modules.parameters + modules.buffers:
        if each.name in names and not is_lazy(each.tensor):
            raise PermanentError(
                f"the lazy {each.name} was reached by only some micro-batches. Run its layer once "
                "when you make the model"
            )
