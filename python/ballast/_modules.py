"""The tracked modules and tensors, as the engine's TrackedModules. python/binding calls these."""

import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ballast import _engine, _software
from ballast._carried import CarriedValues
from ballast._errors import PermanentError

MAIN = "model"
EXTRA_STATE = "_extra_state"


class Entry(NamedTuple):
    module: str
    key: str
    tensor: torch.Tensor
    transient: bool = False

    @property
    def name(self) -> str:
        """As the engine's messages and the optimizers' state have it."""
        return self.key if self.module == MAIN else f"{self.module}.{self.key}".rstrip(".")


class _Buffer(NamedTuple):
    name: str
    owner: nn.Module
    field: str
    tensor: torch.Tensor | None


@functools.cache
def _tell_of_cache(name: str) -> None:
    _engine.warn(
        f"the buffer {name} is new or changed its shape, so each worker keeps its own, unsaved. "
        "The bits stay the same only if its values do not depend on earlier batches"
    )


def _entries_of(name: str, module: nn.Module) -> tuple[list[Entry], list[Entry]]:
    parameters = {id(each): key for key, each in module.named_parameters()}
    buffers = {id(each): (key, each) for key, each in module.named_buffers()}
    saved = {
        key: value
        for key, value in module.state_dict(keep_vars=True).items()
        if key.rpartition(".")[2] != EXTRA_STATE
    }
    for key, value in saved.items():
        if id(value) not in parameters and id(value) not in buffers:
            raise PermanentError(
                f"{key} in the state dict of {name} is neither a parameter nor a buffer. Make it "
                "one, or return it from get_extra_state"
            )
    listed = {id(each) for each in saved.values()}
    if unsaved := [key for identity, key in parameters.items() if identity not in listed]:
        raise PermanentError(f"the state dict of {name} leaves out the parameter {unsaved[0]}")
    return (
        [Entry(name, key, each) for key, each in saved.items() if id(each) in parameters],
        [Entry(name, key, each) for key, each in saved.items() if id(each) in buffers]
        + [Entry(name, *each, True) for key, each in buffers.items() if key not in listed],
    )


class Modules:
    def __init__(self) -> None:
        self.named: dict[str, nn.Module | torch.Tensor] = {}
        # Other things that a pass may write to.
        self.containers: list[Any] = []
        # Layers whose attributes are not to be put back after a pass.
        self.unwatched: list[nn.Module] = []
        # A module's attributes that passes write to, by the id of its __dict__.
        self.written_by_passes: set[tuple[int, str]] = set()
        self.carried = CarriedValues()
        # As of the last refresh. These include what a lazy layer has not made yet.
        self.parameters: list[Entry] = []
        self.buffers: list[Entry] = []
        self.layers: dict[str, nn.Module] = {}
        self.parameter_names: dict[int, str] = {}
        self._slots: list[_Buffer] = []
        self._caches: set[str] = set()
        # Layers whose attributes their own or an outer layer's extra state may save.
        self._under_extra_state: set[nn.Module] = set()
        self._tables: list[Any] = []
        self._members: list[int] | None = None
        self._engine_is_behind = True
        self._fixed: tuple[set[str], set[str]] | None = None

    def add(self, name: str, value: nn.Module | torch.Tensor) -> None:
        self.named[name] = value
        self.invalidate()

    def invalidate(self) -> None:
        self._members = None

    def whole(self) -> list[nn.Module]:
        return [each for each in self.named.values() if isinstance(each, nn.Module)]

    def fix_names(self) -> None:
        """From now on a new worker must find the same tensors in the modules that it makes."""
        self.refresh()
        self._fixed = {each.name for each in self.parameters}, {each.name for each in self.buffers}

    def refresh(self) -> None:
        if self._members == self._current_members():
            return
        before = {each.name: each for each in self.buffers if each.transient}
        self.parameters, self.buffers, self.layers = [], [], {}
        for name, value in sorted(self.named.items(), key=lambda each: each[0] != MAIN):
            if isinstance(value, torch.Tensor):
                trained = value.requires_grad or isinstance(value, nn.Parameter)
                (self.parameters if trained else self.buffers).append(Entry(name, "", value))
                continue
            parameters, buffers = _entries_of(name, value)
            self.parameters += parameters
            self.buffers += [self._unless_cache(each, before.get(each.name)) for each in buffers]
            self.layers |= dict(value.named_modules(prefix=name))
        self._hold_to_fixed_names()
        self.parameter_names = {id(each.tensor): each.name for each in reversed(self.parameters)}
        self._slots = list(self._buffer_slots())
        self._under_extra_state = {
            inner
            for layer in self.layers.values()
            if type(layer).get_extra_state is not nn.Module.get_extra_state
            for inner in layer.modules()
        }
        self._tables = [
            table
            for layer in self.layers.values()
            for table in (layer._parameters, layer._buffers, layer._modules)
        ]
        self._members, self._engine_is_behind = self._current_members(), True

    def _unless_cache(self, now: Entry, before: Entry | None) -> Entry:
        """An unsaved buffer that is replaced by one of another shape stays out of the state."""
        if before is None or self._fixed is None:
            return now
        if now.tensor.shape != before.tensor.shape:
            self._caches.add(now.name)
            _tell_of_cache(now.name)
        return before if now.name in self._caches else now

    def cache_owners(self) -> set[nn.Module]:
        return {each.owner for each in self._slots if each.name in self._caches}

    def _current_members(self) -> list[int]:
        return [id(each) for table in self._tables for each in table.values()]

    def _hold_to_fixed_names(self) -> None:
        if self._fixed is None:
            return
        parameters, buffers = self._fixed
        if changed := parameters ^ {each.name for each in self.parameters}:
            raise PermanentError(
                f"the parameter {min(changed)} was added or removed during the run, so a new "
                "worker or a resumed job would not match. Make every layer before the loop, and "
                "freeze or skip it until it is needed"
            )
        for each in self.buffers:
            if each.name not in buffers:
                _tell_of_cache(each.name)
        self.buffers = [each for each in self.buffers if each.name in buffers]

    def _buffer_slots(self) -> Iterator[_Buffer]:
        listed = {each.name: each.tensor for each in self.buffers}
        for path, layer in self.layers.items():
            for field, tensor in layer._buffers.items():
                name = f"{path}.{field}".removeprefix(f"{MAIN}.")
                yield _Buffer(
                    name, layer, field, listed.get(name) if name in self._caches else tensor
                )

    def list_if_changed(self) -> tuple[list[Entry], list[Entry]] | None:
        self.refresh()
        if not self._engine_is_behind:
            return None
        self._engine_is_behind = False
        return (
            [each for each in self.parameters if not is_lazy(each.tensor)],
            [each for each in self.buffers if not is_lazy(each.tensor)],
        )

    def roots(self) -> tuple[list[Any], list[Any]]:
        """Where the search starts for the containers that follow a replica's turn: those whose
        contents are saved, and the others.
        """
        watched = [each for each in self.layers.values() if each not in self.unwatched]
        scripted = [each._buffers for each in watched if not isinstance(each._buffers, dict)]
        saved = [*scripted, *self.containers]
        unsaved: list[object] = []
        for layer in watched:
            (saved if layer in self._under_extra_state else unsaved).append(vars(layer))
        return saved, unsaved

    @staticmethod
    @functools.cache
    def is_followed(kind: type) -> bool:
        """Whether its attributes are searched too. A library's may belong to other threads."""
        return kind is types.SimpleNamespace or (
            not issubclass(kind, nn.Module | torch.Tensor)
            and _software.is_users_own(kind.__module__)
        )

    def note_pass(self, attributes: dict[Any, Any], before: list[Any]) -> None:
        """`before` has the keys and the values, in turn, from before a pass changed them."""
        old = dict(zip(before[::2], before[1::2], strict=True))
        self.written_by_passes.update(
            (id(attributes), key)
            for key, value in attributes.items()
            if isinstance(key, str) and "_modules" in attributes
            if key not in old or old[key] is not value
        )

    def collect_buffers(self) -> None:
        for name, owner, field, own in self._slots:
            assigned = owner._buffers[field]
            if assigned is own:
                continue
            if own is not None and assigned is not None and assigned.shape == own.shape:
                own.detach().copy_(assigned.detach())
            elif field in owner._non_persistent_buffers_set:
                self._caches.add(name)
                _tell_of_cache(name)
                continue
            elif own is not None and assigned is not None:
                own.data = assigned.detach().to(own, copy=True)
            else:
                raise PermanentError(
                    f"the buffer {name} changed to or from None. Start it as an empty tensor, or "
                    "if it is only a cache, register it with persistent=False"
                )
            owner._buffers[field] = own
