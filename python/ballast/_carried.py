"""What forward passes carry from step to step in plain attributes, which no checkpoint holds.

A cache there does no harm, and a counter that the loss reads does. An audit tells them apart: it
computes a replica as a new worker would, with the values from before any pass.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ballast import _context

_ABSENT = object()
# In place of a key, for a list, a set or a deque.
_WHOLE = object()


class _Change(NamedTuple):
    first: Any
    # What the last pass left. If it is there no more, the loop has set the value, on every worker.
    left: object
    # A later call of that step may read it, which a new worker could do too.
    step: int


def _is_unchanged(last: _Change | None, found: object) -> TypeGuard[_Change]:
    """Whether a pass has found what the last one left."""
    return last is not None and last.left == found


def _is_carried(change: _Change, found: object) -> bool:
    return change.left == found and change.step != _context.context().step


def _mark(value: object) -> object:
    """Stands for the value, without keeping a tensor alive."""
    return value if isinstance(value, int | float | str) else id(value)


def _read(container: Any, key: object) -> object:
    return list(map(_mark, container)) if key is _WHOLE else _mark(container.get(key, _ABSENT))


def _write(container: Any, key: object, value: Any) -> None:
    if key is _WHOLE:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(value)
    elif value is _ABSENT:
        del container[key]
    else:
        container[key] = value


def _names(layers: Mapping[str, nn.Module], changed: list[tuple[Any, object]]) -> Iterator[str]:
    for path, layer in layers.items():
        own = vars(layer)
        for target, key in changed:
            if target is own:
                yield f"{path}.{key}"
            for name, value in own.items():
                if target is value or target is getattr(value, "__dict__", None):
                    yield f"{path}.{name}"


class CarriedValues:
    """python/binding calls these."""

    def __init__(self) -> None:
        # By the container's id, and then by key.
        self._changes: dict[int, dict[object, _Change]] = {}
        self._tensors = WeakTensorKeyDictionary()

    def note_pass(self, container: Any, before: list[Any]) -> None:
        """`before` has the items from before a pass changed them; of a dict, keys and values."""
        changes = self._changes.setdefault(id(container), {})
        old: dict[object, Any] = {_WHOLE: before}
        if isinstance(container, dict):
            whole = dict(zip(before[::2], before[1::2], strict=True))
            for key in whole.keys() - container.keys():
                changes.pop(key, None)
            old = {
                key: whole.get(key, _ABSENT)
                for key, value in container.items()
                if whole.get(key, _ABSENT) is not value
            }
        for key, value in old.items():
            found = _read(before, key) if key is _WHOLE else _mark(value)
            last = changes.get(key)
            first = last.first if _is_unchanged(last, found) else value
            changes[key] = _Change(first, _read(container, key), _context.context().step)

    def note_write(self, tensor: torch.Tensor) -> None:
        """Before the tensor gets what a pass wrote to it, which leaves its version as it is."""
        last, version = self._tensors.get(tensor), tensor._version
        first = last.first if _is_unchanged(last, version) else tensor.detach().clone()
        self._tensors[tensor] = _Change(first, version, _context.context().step)

    def forget(
        self,
        containers: list[Any],
        tensors: list[tuple[torch.Tensor, int]],
        layers: Mapping[str, nn.Module],
    ) -> list[str]:
        """Puts back the first values, and returns their names. The engine undoes that."""
        known = {id(each): each for each in containers if id(each) in self._changes}
        self._changes = {identity: self._changes[identity] for identity in known}
        changed: list[tuple[Any, object]] = [
            (container, key)
            for identity, container in known.items()
            for key, change in self._changes[identity].items()
            if (key is _WHOLE) != isinstance(container, dict)
            if _is_carried(change, _read(container, key))
        ]
        written = [
            tensor
            for tensor, version in tensors
            if tensor in self._tensors and _is_carried(self._tensors[tensor], version)
        ]
        names = sorted(set(_names(layers, changed + [(each, _WHOLE) for each in written])))
        for container, key in changed:
            _write(container, key, self._changes[id(container)][key].first)
        for tensor in written:
            tensor.data = self._tensors[tensor].first.clone()
        return names or ["deep inside a module"] * bool(changed or written)
