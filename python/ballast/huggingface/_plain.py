"""An object's attributes that are plain data, which a checkpoint can hold."""

import collections
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

_SCALARS = {bool, int, float, str, bytes, type(None)}
_SEQUENCES = {list, tuple, set, collections.deque}
_MAPPINGS = {dict, collections.defaultdict, collections.OrderedDict, collections.Counter}
_FACTORIES = (bool, int, float, str, list, set, dict)
# An attribute that starts with more items is data, such as a list of examples, and not state.
_MOST_ITEMS = 4096


def _members(value: Any) -> Collection[Any]:
    if type(value) in _MAPPINGS:
        return [*value, *value.values()]
    return value if type(value) in _SEQUENCES else ()


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """The value and all that is in it, but for Python's scalars. One in a cycle gives `...`."""
    yield value if depth < 16 else ...
    members = _members(value)
    if depth < 16 and not _SCALARS.issuperset(map(type, members)):
        for each in members:
            if type(each) not in _SCALARS:
                yield from _parts(each, depth + 1)


def _is_plain_part(part: Any) -> bool:
    kind = type(part)
    if kind is collections.defaultdict:
        return part.default_factory in _FACTORIES
    if kind is torch.Tensor:
        return not (part.is_leaf and part.requires_grad)
    if isinstance(part, np.ndarray | np.generic):
        return part.dtype.kind in "biuf"
    return kind in _SCALARS or kind in _SEQUENCES or kind in _MAPPINGS


def is_plain(value: Any) -> bool:
    return all(map(_is_plain_part, _parts(value)))


def tensors_in(value: Any) -> list[Any]:
    """Arrays too."""
    return [part for part in _parts(value) if isinstance(part, torch.Tensor | np.ndarray)]


def is_large(value: Any) -> bool:
    count = 0
    return any((count := count + len(_members(part))) > _MOST_ITEMS for part in _parts(value))


def attributes(values: Mapping[str, Any], left_out: Collection[str]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if k not in left_out and is_plain(v)}


def copied(value: Any, change: Callable[[torch.Tensor], torch.Tensor] = lambda same: same) -> Any:
    """New containers, with `change` of each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in _MAPPINGS:
        result = copy.copy(value)
        for key, each in value.items():
            result[key] = copied(each, change)
        return result
    if type(value) not in _SEQUENCES or _SCALARS.issuperset(map(type, value)):
        return copy.copy(value)
    items = [copied(each, change) for each in value]
    if isinstance(value, collections.deque):
        return collections.deque(items, value.maxlen)
    return type(value)(items)


def is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, torch.Tensor | np.ndarray):
        return torch.equal(torch.as_tensor(one), torch.as_tensor(other))
    if not tensors_in(one) and not tensors_in(other):
        return bool(one == other)
    return len(one) == len(other) and all(map(is_same, _members(one), _members(other)))


def assign(owner: object, name: str, value: Any) -> None:
    """A list or a dict is filled in place, because the script may have another name for it."""
    target: Any = getattr(owner, name, None)
    if isinstance(target, list) and isinstance(value, list):
        target[:] = value
    elif isinstance(target, dict) and isinstance(value, dict):
        target.clear()
        for key, each in value.items():
            target[key] = each
    else:
        setattr(owner, name, value)
