"""The user's optimizer and scheduler."""

import collections
import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Set
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau

from ballast import _schedulers
from ballast._errors import PermanentError
from ballast._modules import Modules
from ballast._values import Decoder, Encoder

Interval = Literal["step", "epoch", "eval"]
# The name of the one that export and init_from are about.
MAIN_OPTIMIZER = "optimizer"


def has_usual_state(optimizer: Optimizer) -> bool:
    return optimizer.state_dict().keys() <= {"state", "param_groups"}


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _counts_on_device(group: Mapping[str, Any]) -> bool:
    return bool(group.get("fused") or group.get("capturable"))


class Optimization:
    def __init__(
        self,
        name: str,
        modules: Modules,
        optimizer: Optimizer,
        scheduler: Any,
        interval: Interval | None = None,
    ) -> None:
        """With no `interval`, the loop steps the scheduler when it likes."""
        self.name, self.optimizer = name, optimizer
        self._modules, self._scheduler, self._interval = modules, scheduler, interval
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self._unscaled: list[tuple[dict[str, Any], Any]] = []
        self._rate_used = 0.0
        self._noting_rate = False
        self._checked = 0
        self._first_members = self._members()
        # The settings as this program made them, and as the run's program did.
        self._own = copy.deepcopy(self._settings())
        self._original = [{k: repr(v) for k, v in each.items()} for each in self._own]
        self._loading: list[dict[str, Any]] = []

    def _settings(self) -> list[dict[str, Any]]:
        """Each group's, then the scheduler's."""
        groups = [_settings_of(group) for group in self.optimizer.param_groups]
        return groups + ([self._scheduler.state_dict()] if self._scheduler else [])

    def _members(self) -> list[list[str]]:
        """The names of each group's parameters."""
        self._modules.refresh()
        names, groups = self._modules.parameter_names, self.optimizer.param_groups
        for i, group in enumerate(groups):
            for each in group["params"]:
                if id(each) not in names:
                    raise PermanentError(
                        f"group {i} of {self.name} has a parameter that is not of the model or of "
                        f"any tracked module, with the shape {tuple(each.shape)}, so it would get "
                        "no gradient and not be saved. Register it in the model, or track it"
                    )
        return [[names[id(each)] for each in group["params"]] for group in groups]

    def check_parameters(self) -> None:
        """Quick unless there are new ones."""
        count = sum(len(group["params"]) for group in self.optimizer.param_groups)
        if count != self._checked:
            self._members()
            self._checked = count

    def _classes(self) -> tuple[str, str | None]:
        return type(self.optimizer).__name__, self._scheduler and type(self._scheduler).__name__

    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr") or 0)

    def _note_rate(self, *_: object) -> None:
        self._rate_used = self.learning_rate()

    def schedule_problem(self) -> str:
        """Says if the run has outlasted its scheduler, as it does when only the run is extended."""
        scheduler = self._scheduler
        # SequentialLR and ChainedScheduler have several.
        last = getattr(scheduler, "_schedulers", [scheduler])[-1]
        if isinstance(last, CosineAnnealingLR) and last.last_epoch >= last.T_max:
            return f"the scheduler has reached its T_max of {last.T_max}, and the rate will climb"
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        if getattr(scheduler, "last_epoch", 0) > 0 and all(rate == 0 for rate in rates):
            return "the scheduler has brought the learning rate to 0"
        return ""

    def scale_rates(self, factor: float) -> None:
        groups = self.optimizer.param_groups if factor != 1 else []
        self._unscaled = [(group, group["lr"]) for group in groups]
        for group, rate in self._unscaled:
            group["lr"] = rate * factor

    def restore_rates(self) -> None:
        for group, rate in self._unscaled:
            group["lr"] = rate
        self._unscaled = []

    def step(self, lr_factor: float, *closure: Any) -> float:
        """Returns the first group's rate, as it was used."""
        if not self._noting_rate:
            self._noting_rate = True
            # After the user's hooks, which may set the rate. A wrapper like Lookahead takes none.
            with contextlib.suppress(AttributeError):
                self.optimizer.register_step_pre_hook(self._note_rate)
        self.check_parameters()
        self.scale_rates(lr_factor)
        self._note_rate()
        self.optimizer.step(*closure)
        self.restore_rates()
        return self._rate_used

    def advance(self, steps: int, epochs: int) -> None:
        if self._scheduler is not None:
            for _ in range({"step": steps, "epoch": epochs}.get(self._interval or "", 0)):
                self._scheduler.step()

    def observe(self, metric: float) -> None:
        if self._scheduler is not None:
            self._scheduler.step(*[metric] * isinstance(self._scheduler, ReduceLROnPlateau))

    def _prefix(self, of_main: str, of_others: str) -> str:
        return of_main if self.name == MAIN_OPTIMIZER else f"{of_others}/{self.name}"

    def _encode_state(self, key: str, state: Any, encoder: Encoder) -> Any:
        return encoder.encode(state, f"{self._prefix('optimizer', 'optimizers')}/{key}")

    def _states(self) -> Iterator[tuple[Any, Any]]:
        # Looking a parameter up makes an empty entry, on that worker only.
        return ((k, v) for k, v in self.optimizer.state.items() if not isinstance(v, dict) or v)

    def save_shards(self, encoders: Mapping[str, Encoder]) -> dict[str, Any]:
        """Each parameter's state. Both are by the parameter's name."""
        names = self._modules.parameter_names
        return {
            name: self._encode_state(name, state, encoders[name])
            for key, state in self._states()
            if (name := names.get(id(key))) is not None
        }

    def begin_load_shards(self, shards: Mapping[str, Any], decoder: Decoder) -> None:
        """Replaces these parameters' state. None drops it."""
        parameters = {each.name: each.tensor for each in self._modules.parameters}
        for name in shards:
            self.optimizer.state.pop(parameters[name], None)
        on_device = {
            id(parameter)
            for i, group in enumerate(self.optimizer.param_groups)
            if _counts_on_device((self._loading[i] if self._loading else {}) | group)
            for parameter in group["params"]
        }
        # Not load_state_dict, which would cast the state to its parameter's dtype.
        for name, state in shards.items():
            if state is not None:
                parameter = parameters[name]
                self.optimizer.state[parameter] = decoder.decode(state, id(parameter) in on_device)

    def save(self, encoder: Encoder) -> dict[str, Any]:
        """All but the parameters' state, whose place is in "state"."""
        members, settings, names = self._members(), self._settings(), self._modules.parameter_names
        state = {key: value for key, value in self._states() if id(key) not in names}
        if strays := [key for key in state if not isinstance(key, str)]:
            raise PermanentError(f"{self.name} keeps state under {strays[0]!r}, not a parameter")
        of_groups = self._prefix("groups", "groups")
        of_scheduler = self._prefix("scheduler", "schedulers")
        kind, scheduler = self._classes()
        optimizer: dict[str, Any] = {
            "class": kind,
            "scheduler_class": scheduler,
            "groups": [
                {"parameters": each, "settings": encoder.encode(settings[i], f"{of_groups}/{i}")}
                for i, each in enumerate(members)
            ],
            "state": {key: self._encode_state(key, state[key], encoder) for key in sorted(state)},
            "original": self._original,
        }
        if members[: len(self._first_members)] != self._first_members:
            optimizer["first_parameters"] = self._first_members
        if self._scheduler is None:
            return {"optimizer": optimizer}
        return {"optimizer": optimizer, "scheduler": encoder.encode(settings[-1], of_scheduler)}

    def _check_fits(self, saved: Mapping[str, Any]) -> None:
        """The run may have added groups. Those that it began with must be the program's."""
        first = len(saved["original"]) - bool(saved["scheduler_class"])
        members = [group["parameters"] for group in saved["groups"][:first]]
        theirs = saved["class"], saved["scheduler_class"], saved.get("first_parameters", members)
        labels = self.name, "scheduler", "parameter groups"
        for what, then, now in zip(
            labels, theirs, (*self._classes(), self._first_members), strict=True
        ):
            if then != now:
                change = "" if isinstance(now, list) else f" from {then} to {now}"
                raise PermanentError(
                    f"the program changed its {what}{change}, which the saved state does not fit. "
                    "Submit a new job, with this checkpoint as training.init_from"
                )

    def _regroup(self, saved: list[dict[str, Any]]) -> None:
        parameters = {each.name: each.tensor for each in self._modules.parameters}
        groups = self.optimizer.param_groups
        del groups[len(saved) :]
        groups += [{"params": []} for _ in saved[len(groups) :]]
        for group, each in zip(groups, saved, strict=True):
            if missing := [name for name in each["parameters"] if name not in parameters]:
                raise PermanentError(
                    f"the saved {self.name} steps {missing[0]}, which is not there"
                )
            group["params"][:] = [parameters[name] for name in each["parameters"]]
            if "param_names" in groups[0] and len(group.get("param_names", ())) != len(
                group["params"]
            ):
                group["param_names"] = list(each["parameters"])

    def begin_load(self, saved: Mapping[str, Any], decoder: Decoder) -> None:
        optimizer = saved["optimizer"]
        self._check_fits(optimizer)
        self._regroup(optimizer["groups"])
        self._loading = [decoder.decode(group["settings"]) for group in optimizer["groups"]]
        names, state = self._modules.parameter_names, self.optimizer.state
        for key in [key for key in state if id(key) not in names]:
            del state[key]
        for key in optimizer["state"].keys() - names.values():
            state[key] = decoder.decode(optimizer["state"][key])
        if self._scheduler is not None:
            self._loading.append(decoder.decode(saved["scheduler"]))
        self._original = optimizer["original"]

    def end_load(self) -> None:
        if self._scheduler is not None:
            self._scheduler.load_state_dict(self._loading.pop())
        for group, settings in zip(self.optimizer.param_groups, self._loading, strict=True):
            group.update(settings)
        self._loading = []

    def apply_changes(self, steps: int, epochs: int) -> list[str]:
        """A setting that the program has changed replaces the saved one, if the run never did.

        A changed scheduler goes on from where it would be, had it been so from the start.
        """
        changes = []
        ticks = self._ticks_so_far(steps, epochs)
        replay = ticks is not None and any(
            repr(value) != self._original[-1].get(key, repr(value))
            for key, value in self._own[-1].items()
        )
        groups = len(self._first_members)
        loading = self._loading[:groups] + (self._loading[-1:] if self._scheduler else [])
        for i, (own, original, saved) in enumerate(
            zip(self._own, self._original, loading, strict=True)
        ):
            for key in sorted(own.keys() & original.keys() & saved.keys()):
                if repr(own[key]) == original[key]:
                    continue
                owner = f"{self.name} group {i}" if i < groups else "the scheduler"
                change = f"{key} of {owner} changed from {original[key]} to {own[key]!r}"
                if repr(saved[key]) != original[key] and not replay:
                    raise PermanentError(
                        f"{change} in the program, but the run has moved it to {saved[key]!r}. "
                        "Change it back. `ballast resume JOB --lr-scale FACTOR` scales the "
                        "learning rate; for anything else, submit a new job with this checkpoint "
                        "as init_from"
                    )
                saved[key], original[key] = copy.deepcopy(own[key]), repr(own[key])
                changes.append(change)
        if replay and ticks is not None:
            self._replay_scheduler(ticks)
        return changes

    def _ticks_so_far(self, steps: int, epochs: int) -> int | None:
        """How often the scheduler has been stepped, if that can be done again."""
        if (
            self._scheduler is None
            or isinstance(self._scheduler, ReduceLROnPlateau)
            or len(self.optimizer.param_groups) != len(self._first_members)
        ):
            return None
        if self._interval is None:
            count = self._loading[-1].get("_step_count")
            return self._loading[-1].get("last_epoch") if count is None else int(count) - 1
        return {"step": steps, "epoch": epochs}.get(self._interval)

    def _replay_scheduler(self, ticks: int) -> None:
        *groups, scheduler = copy.deepcopy(self._own)
        for group, settings in zip(self.optimizer.param_groups, groups, strict=True):
            group.update(settings)
        self._scheduler.load_state_dict(scheduler)
        for _ in range(ticks):
            self._scheduler.step()
        *groups, self._loading[-1] = self._settings()
        for saved, own, now in zip(self._loading, self._own, groups, strict=False):
            saved |= {k: v for k, v in now.items() if k == "lr" or repr(v) != repr(own.get(k))}

    def catch_up(self, steps: int, epochs: int, rate: float | None) -> None:
        """Takes the scheduler to where another tool's run stood, whose rate was `rate`."""
        if self._scheduler is None or self._interval in ("step", "epoch"):
            self.advance(steps, epochs)
        else:
            _schedulers.catch_up(self._scheduler, steps, epochs, rate)

    def _keys_of(self, group: Mapping[str, Any]) -> set[str]:
        """The state that this optimizer would keep, from a trial step on a tiny parameter."""
        real = group["params"][0]
        tiny = nn.Parameter(real.detach().new_ones([2] * real.dim()))
        tiny.grad = torch.ones_like(tiny)
        trial = copy.copy(self.optimizer)
        trial.state = collections.defaultdict(dict)
        trial.param_groups = [_settings_of(group) | {"params": [tiny]}]
        trial.step()
        return {key for key, value in trial.state[tiny].items() if value is not None}

    def make_state(
        self, like: Mapping[str, torch.Tensor], absent: Set[str]
    ) -> dict[str, torch.Tensor]:
        """Makes another tool's state, named "PARAMETER/KEY", with no values yet.

        That of the `absent` parameters is other workers', and stays on the meta device.
        """
        stored: dict[str, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for name, tensor in like.items():
            owner, _, key = name.partition("/")
            stored[owner][key] = tensor
        made: dict[str, torch.Tensor] = {}
        for group in filter(lambda each: each["params"], self.optimizer.param_groups):
            keys = self._keys_of(group)
            for parameter in group["params"]:
                owner = self._modules.parameter_names[id(parameter)]
                if not keys & stored[owner].keys():
                    continue
                if keys != stored[owner].keys():
                    raise PermanentError(
                        f"cannot continue training: the file's optimizer keeps "
                        f"{sorted(stored[owner])}, and the program's {sorted(keys)}"
                    )
                if owner in absent:
                    made |= {f"{owner}/{key}": each for key, each in stored[owner].items()}
                    continue
                for key, tensor in stored[owner].items():
                    if tensor.shape == parameter.shape and key != "step":
                        own = torch.empty_like(parameter)
                    else:
                        on_device = _counts_on_device(group) or tensor.dim() > 0
                        own = torch.empty_like(
                            tensor, device=parameter.device if on_device else "cpu"
                        )
                    made[f"{owner}/{key}"] = self.optimizer.state[parameter][key] = own
        return made
