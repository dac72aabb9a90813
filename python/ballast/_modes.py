"""Switches modules to another mode for a while, and leaves no trace of it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode


def set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Parents must come first, because `train` sets their children too."""
    for layer, training in modes:
        if layer.training != training:
            layer.train() if training else layer.eval()


class _UndoLog(TorchDispatchMode):
    """Keeps the earlier values of those of `tensors` that are written to while it is on."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._watched = {each.untyped_storage().data_ptr(): (each, each.data) for each in tensors}
        self._earlier: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for i, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                target = args[i] if i < len(args) else kwargs.get(argument.name)
                for each in target if isinstance(target, list | tuple) else [target]:
                    self._keep(each)
        return func(*args, **kwargs)

    def _keep(self, target: Any) -> None:
        address = target.untyped_storage().data_ptr() if torch.is_tensor(target) else None
        if address in self._watched and address not in self._earlier:
            self._earlier[address] = self._watched[address][1].clone()

    def changes(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor that was written to or assigned, with its earlier value."""
        return [
            (tensor, self._earlier.get(address, data))
            for address, (tensor, data) in self._watched.items()
            if address in self._earlier or tensor.untyped_storage().data_ptr() != address
        ]


def evaluating(modules: Sequence[nn.Module]) -> contextlib.AbstractContextManager[None]:
    return _in_mode(modules, training=False)


def training(modules: Sequence[nn.Module]) -> contextlib.AbstractContextManager[None]:
    return _in_mode(modules, training=True)


@contextlib.contextmanager
def _in_mode(modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """A layer's `eval` may merge an adapter into its weight, and its `train` take that out.

    That rounds, so the weight is put back exactly, unless the caller has changed it meanwhile.
    Otherwise the training would depend on when, and on which workers, the model was evaluated.
    """
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    tensors = [
        each
        for layer, _ in modes
        if (type(layer).train, type(layer).eval) != (nn.Module.train, nn.Module.eval)
        for each in (*layer.parameters(), *layer.buffers())
        if not is_lazy(each)
    ]
    with _UndoLog(tensors) as log:
        for module in modules:
            module.train() if training else module.eval()
    merged = [(tensor, before, tensor.detach().clone()) for tensor, before in log.changes()]
    try:
        yield
    finally:
        untouched = [(tensor, before) for tensor, before, after in merged if tensor.equal(after)]
        set_modes(modes)
        for tensor, before in untouched:
            tensor.detach().copy_(before)
