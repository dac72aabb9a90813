"""Everything that a run tracks, as the engine's TrackedState. python/binding calls these."""

import collections
import json
from collections.abc import Mapping, Set
from typing import Any, Protocol

import torch
from torch import nn

from ballast import _engine, _module_state, _pretrained, _software
from ballast._errors import PermanentError
from ballast._modules import MAIN, Modules
from ballast._optimization import MAIN_OPTIMIZER, Optimization
from ballast._sharding import placeholder, support
from ballast._values import Decoder, Encoder, stand_ins
from ballast._variables import Variables

Named = list[tuple[str, torch.Tensor]]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _refuse_other_names(what: str, saved: Any, own: Any) -> None:
    if sorted(saved) != sorted(own):
        raise PermanentError(
            f"the saved {what} has {sorted(saved)}, and the program's {sorted(own)}"
        )


def _optimizers_in(saved: dict[str, Any]) -> dict[str, Any]:
    """The main one's parts are at the top."""
    main = {MAIN_OPTIMIZER: saved} if "optimizer" in saved else {}
    return dict(saved.get("optimizers", {})) | main


class Tracked:
    def __init__(self) -> None:
        self.modules = Modules()
        self.optimizations: dict[str, Optimization] = {}
        self.objects: dict[str, Stateful] = {}
        self._loading: dict[str, Any] = {}

    def start(self, device: torch.device, has_average: bool, data_fingerprint: str) -> None:
        """Once all objects are there. What changes on them from now on is state."""
        self._device = device
        self.modules.fix_names()
        self._changes = _module_state.Changes(self.modules)
        self._extra_states = _module_state.ExtraStates(self.modules, device, has_average)
        self._pretrained = _pretrained.Records({**self.modules.named, **self.objects})
        self._data_fingerprint = data_fingerprint
        self._software = _software.survey()

    def _variables(self) -> list[tuple[str, Variables]]:
        return [(k, v) for k, v in sorted(self.objects.items()) if isinstance(v, Variables)]

    def save(self) -> tuple[Named, str]:
        encoder = Encoder(self._device)
        others = {name: each.save(encoder) for name, each in sorted(self.optimizations.items())}
        saved = others.pop(MAIN_OPTIMIZER, {})
        if others:
            saved["optimizers"] = others
        if self.objects:
            saved["state"] = {
                name: encoder.encode(self.objects[name].state_dict(), f"state/{name}")
                for name in sorted(self.objects)
            }
        if variables := self._variables():
            saved["in_place"] = {name: each.in_place() for name, each in variables}
        saved |= self._changes.save(encoder) | self._extra_states.save(encoder)
        saved |= {"data": self._data_fingerprint, "software": self._software}
        saved |= self._pretrained.save()
        return list(encoder.tensors.items()), json.dumps(saved)

    def begin_load(self, description: str) -> Named:
        saved = json.loads(description or "{}")
        optimizers = _optimizers_in(saved)
        _refuse_other_names("`state`", saved.get("state", []), self.objects)
        _refuse_other_names("list of optimizers", optimizers, self.optimizations)
        self._compare_with_job(saved)
        self._pretrained.load(saved)
        decoder = Decoder(self._device)
        self._changes.load(saved, decoder)
        self._extra_states.begin_load(saved, decoder)
        for name, optimization in self.optimizations.items():
            optimization.begin_load(optimizers[name], decoder)
        for name, each in self.objects.items():
            if isinstance(each, nn.Module):
                decoder.reusable |= {f"state/{name}/{k}": v for k, v in each.state_dict().items()}
        for name, variables in self._variables():
            variables.fill = saved.get("in_place", {}).get(name, [])
        self._loading = {name: decoder.decode(saved["state"][name]) for name in self.objects}
        return list(decoder.tensors.items())

    def save_shards(self) -> dict[str, tuple[Named, str]]:
        """A shard's description has its parameter's state, by the optimizer's name."""
        encoders: dict[str, Encoder] = collections.defaultdict(lambda: Encoder(self._device))
        shards: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for name, optimization in sorted(self.optimizations.items()):
            for parameter, state in optimization.save_shards(encoders).items():
                shards[parameter][name] = state
        return {
            parameter: (list(encoders[parameter].tensors.items()), json.dumps(shard))
            for parameter, shard in shards.items()
        }

    def join(self, description: str, shards: Mapping[str, str]) -> str:
        saved = json.loads(description)
        optimizers = _optimizers_in(saved)
        for parameter, shard in sorted(shards.items()):
            for name, state in json.loads(shard).items():
                optimizers[name]["optimizer"]["state"][parameter] = state
        return json.dumps(saved)

    def shards_in(self, description: str) -> dict[str, str]:
        parameters = set(self.modules.parameter_names.values())
        shards: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for name, saved in _optimizers_in(json.loads(description or "{}")).items():
            for key, state in saved["optimizer"]["state"].items():
                if key in parameters:
                    shards[key][name] = state
        return {parameter: json.dumps(shard) for parameter, shard in shards.items()}

    def begin_load_shards(self, descriptions: Mapping[str, str], absent: Set[str]) -> Named:
        shards = {key: json.loads(text or "{}") for key, text in descriptions.items()}
        decoder = Decoder(self._device)
        for name, optimization in self.optimizations.items():
            own = {key: None if key in absent else each.get(name) for key, each in shards.items()}
            optimization.begin_load_shards(own, decoder)
        others = [list(each.values()) for key, each in shards.items() if key in absent]
        return list((decoder.tensors | stand_ins(others)).items())

    def has_optimizer(self) -> bool:
        return bool(self.optimizations)

    def why_not_sharded(self) -> str:
        return support.problem(self)

    def placeholders(self, parameters: Named) -> list[torch.Tensor]:
        return [placeholder.make(parameter, name) for name, parameter in parameters]

    def _compare_with_job(self, saved: Mapping[str, Any]) -> None:
        """It then keeps the job's values, so that all workers save the same."""
        data = saved.get("data", self._data_fingerprint)
        software = saved.get("software", self._software)
        if data != self._data_fingerprint:
            _engine.end_same_bits(
                "`data` gives other samples in one of the job's processes than in another. If the "
                "script splits or shuffles it before Ballast has seeded the generators, seed that"
            )
        if changes := _software.describe_changes(software, self._software):
            _engine.end_same_bits(changes)
        self._data_fingerprint, self._software = data, software

    def end_load(self, from_checkpoint: bool, step: int, epoch: int) -> list[str]:
        self._extra_states.end_load()
        while self._loading:
            name, state = self._loading.popitem()
            self.objects[name].load_state_dict(state)
        changes = []
        for optimization in self.optimizations.values():
            changes += optimization.apply_changes(step, epoch) if from_checkpoint else []
            optimization.end_load()
        return changes

    def _extra_state_setters(self) -> dict[str, nn.Module]:
        model = self.modules.named[MAIN]
        assert isinstance(model, nn.Module)
        return _module_state.with_extra_state(model, "set_extra_state")

    def extra_state_keys(self) -> list[str]:
        return list(self._extra_state_setters())

    def set_extra_states(self, states: Mapping[str, Any]) -> None:
        _module_state.set_extra_states(self._extra_state_setters(), states)

    def continue_from(
        self, like: Named, absent: Set[str], steps: int, epochs: int, rate: float | None
    ) -> Named:
        if len(self.optimizations) > 1:
            raise PermanentError("continue_training fills one optimizer, and the program has more")
        made: Named = []
        for optimization in self.optimizations.values():
            made += optimization.make_state(dict(like), absent).items()
            optimization.catch_up(steps, epochs, rate)
        return made
