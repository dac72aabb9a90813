"""What a step does to the plain attributes of its LightningModule.

A worker runs only some of the micro-batches. So what one of them appends to a list is taken off
again, and is appended on every worker later, in order.
"""

import collections
import functools
import numbers
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ballast import _engine
from ballast._modules import Modules
from ballast.lightning._support import refuse

Path = tuple[Any, ...]

_DEEPEST = 3
_FEW_ITEMS = 16
# As in the engine.
_MOST_ITEMS = 1024
_SMALL_BYTES = 256 * 1024
_NOT_PLAIN = {*vars(nn.Module()), "_trainer", "_current_fx_name", "_metric_attributes"}
_COUNTING = (collections.Counter, collections.defaultdict)
_ADVICE = (
    "A worker sees only some micro-batches. Append to a list on the module, use self.log or a "
    "torchmetrics Metric, or make the change in a hook"
)


class Appended(NamedTuple):
    path: Path
    items: list[Any]


def _spell(path: Path) -> str:
    return f"self.{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


@functools.cache
def _tell_of_scratch(name: str) -> None:
    _engine.warn(f"a step sets {name}, which lasts only for that micro-batch. No hook sees it")


def _is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.allclose(other, rtol=0, atol=0, equal_nan=True)


def _inside(value: Any) -> Any:
    """The list or the dict that holds its members, or None."""
    if isinstance(value, list | dict | set | collections.deque):
        return value
    kind: Any = type(value)
    return getattr(value, "__dict__", None) if Modules.is_followed(kind) else None


class Attributes:
    """The module as it is before the passes."""

    def __init__(self, module: nn.Module, metric_class: type) -> None:
        self._metric_class = metric_class
        self._containers: list[tuple[Path, Any, Any]] = []
        self._tensors: list[tuple[Path, torch.Tensor, int, torch.Tensor | None]] = []
        self._own = vars(module)
        self._containers.append(((), self._own, self._plain(self._own)))
        self._seen = {id(self._own)}
        for name, value in self._plain(self._own).items():
            self._add((name,), value)

    def _plain(self, table: dict[Any, Any]) -> dict[Any, Any]:
        skipped = _NOT_PLAIN if table is self._own else ()
        return {key: value for key, value in table.items() if key not in skipped}

    def _add(self, path: Path, value: Any) -> None:
        if isinstance(value, self._metric_class):
            refuse(f"the metric {_spell(path)}", "Keep it in an nn.ModuleDict or nn.ModuleList")
        if isinstance(value, torch.Tensor) and not value.is_inference():
            # The engine rewrites a small one as it switches replicas, so its version says little.
            is_small = value.layout == torch.strided and value.nbytes <= _SMALL_BYTES
            copy = value.detach().clone() if is_small else None
            self._tensors.append((path, value, value._version, copy))
        container = _inside(value)
        if container is None or id(container) in self._seen or len(path) > _DEEPEST:
            return
        self._seen.add(id(container))
        is_table = isinstance(container, dict)
        self._containers.append((path, container, dict(container) if is_table else list(container)))
        if len(container) <= _MOST_ITEMS and not isinstance(container, set):
            for key, member in container.items() if is_table else enumerate(container):
                # A longer list has results, which would take long to watch.
                if is_table or len(container) <= _FEW_ITEMS or isinstance(member, list):
                    self._add((*path, key), member)

    def check_unchanged(self) -> None:
        """As a pass begins. The engine gives each replica its own copy of only the short lists."""
        for path, container, before in self._containers:
            if len(before) > _MOST_ITEMS and len(container) != len(before):
                refuse(
                    f"an append to the long {_spell(path)} before the model's last BatchNorm",
                    "Append at the end of the step",
                )

    def undo(self) -> list[Appended]:
        """As a pass ends."""
        for path, tensor, version, copy in self._tensors:
            if tensor._version != version and not (copy is not None and _is_equal(tensor, copy)):
                refuse(f"a step that changes {_spell(path)}", _ADVICE)
        appended: list[Appended] = []
        for path, container, before in self._containers:
            undo = self._undo_table if isinstance(container, dict) else self._undo_list
            appended += undo(path, container, before)
        return appended

    def _undo_list(self, path: Path, now: Any, before: list[Any]) -> Iterator[Appended]:
        is_kept = len(now) >= len(before) and all(map(operator.is_, now, before))
        if not is_kept or (len(now) > len(before) and not isinstance(now, list)):
            refuse(f"a step that changes {_spell(path)}", _ADVICE)
        if len(now) > len(before):
            yield Appended(path, now[len(before) :])
            del now[len(before) :]

    def _undo_table(
        self, path: Path, now: dict[Any, Any], before: dict[Any, Any]
    ) -> Iterator[Appended]:
        if missing := before.keys() - now.keys():
            refuse(f"a step that deletes {_spell((*path, missing.pop()))}", _ADVICE)
        for key, value in self._plain(now).items():
            if key in before and before[key] is value:
                continue
            place = (*path, key)
            if isinstance(before.get(key), numbers.Number | torch.Tensor | np.ndarray | list):
                refuse(f"a step that changes {_spell(place)}", _ADVICE)
            if key not in before and isinstance(value, list):
                yield Appended(place, value)
            elif key not in before and isinstance(now, _COUNTING):
                refuse(f"a step that changes {_spell(place)}", _ADVICE)
            else:
                _tell_of_scratch(_spell(place))
            if key in before:
                now[key] = before[key]
            else:
                del now[key]


def append(module: nn.Module, appended: Appended) -> None:
    container: Any = vars(module)
    for key in appended.path:
        container = _inside(
            container.setdefault(key, []) if isinstance(container, dict) else container[key]
        )
    container.extend(appended.items)
