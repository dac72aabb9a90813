"""A tracked dict or list."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

_SEQUENCES = (list, tuple, collections.deque)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, _SEQUENCES) else ()


def _mutable_parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | set | collections.deque | torch.Tensor | np.ndarray):
        yield path, value
    for key, member in _members(value):
        yield from _mutable_parts(member, f"{path}[{key!r}]")


class Variables:
    """The script may have another name for a member. So one that the loop has changed in place,
    and not replaced, is restored in place.
    """

    def __init__(self, values: dict[Any, Any] | list[Any]) -> None:
        self._values = values
        self._first = dict(_mutable_parts(values, ""))
        # Set before a load, to what `in_place` gave at the save.
        self.fill: list[str] = []

    def in_place(self) -> list[str]:
        parts = _mutable_parts(self._values, "")
        return [path for path, part in parts if path and self._first.get(path) is part]

    def state_dict(self) -> Any:
        return dict(self._values) if isinstance(self._values, dict) else list(self._values)

    def load_state_dict(self, state: Any, /) -> None:
        self._merge(state, "", {"", *self.fill})

    def _merge(self, saved: Any, path: str, fill: set[str]) -> Any:
        members = [(k, self._merge(v, f"{path}[{k!r}]", fill)) for k, v in _members(saved)]
        target = self._first.get(path, saved) if path in fill else saved
        if isinstance(target, dict):
            target.clear()
            for key, member in members:
                target[key] = member
        elif isinstance(target, list | collections.deque):
            target.clear()
            target.extend(member for _, member in members)
        elif isinstance(target, tuple):
            return tuple(member for _, member in members)
        elif target is not saved:
            _overwrite(target, saved)
        return target


def _overwrite(target: Any, saved: Any) -> None:
    if isinstance(target, set):
        target.clear()
        target.update(saved)
    elif isinstance(target, np.ndarray):
        target[...] = saved
    elif target.shape == saved.shape:
        target.detach().copy_(saved)
    else:
        target.data = saved.to(target.device)
