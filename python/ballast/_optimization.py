"""The user's optimizer and scheduler."""

import collections
import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau

from ballast._errors import PermanentError
from ballast._values import Decoder, Encoder

Interval = Literal["step", "epoch", "eval"]
MakeOptimizer = Callable[[Any], Optimizer]
MakeScheduler = Callable[[Any], Any]


def _check(optimizer: object, names: Mapping[int, str]) -> None:
    if not isinstance(optimizer, Optimizer):
        raise PermanentError(
            f"`optimizer` must return one torch.optim optimizer, not {type(optimizer).__name__}. "
            "Use parameter groups; or for two optimizers, run the script with `launch: torchrun`"
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise PermanentError(
            f"{type(optimizer).__name__} needs a closure, and a step has one forward pass. Use "
            "another optimizer, or run the script with `launch: torchrun`"
        )
    if extra := optimizer.state_dict().keys() - {"state", "param_groups"}:
        raise PermanentError(
            f"{type(optimizer).__name__} keeps {sorted(extra)} outside its `state` and "
            "`param_groups`, which are what is saved. Move that there, or use `launch: torchrun`"
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise PermanentError("SparseAdam needs sparse gradients. Use Adam, with sparse=False")
    for group in optimizer.param_groups:
        if any(id(parameter) not in names for parameter in group["params"]):
            raise PermanentError(
                "the optimizer has a parameter that is not of the model that it was given. "
                "Register it there, and build the optimizer from the function's argument"
            )


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _counts_on_device(group: Mapping[str, Any]) -> bool:
    return bool(group.get("fused") or group.get("capturable"))


class Optimization:
    def __init__(
        self,
        model: nn.Module,
        names: Mapping[int, str],
        make_optimizer: MakeOptimizer,
        make_scheduler: MakeScheduler | None,
        interval: Interval | None,
    ) -> None:
        """`names` has the parameters' by their ids."""
        self._names = names
        self._interval = interval
        self._optimizer = make_optimizer(model)
        _check(self._optimizer, names)
        # After the user's hooks, which may set the rate. A wrapper such as Lookahead takes none.
        with contextlib.suppress(AttributeError):
            self._optimizer.register_step_pre_hook(self._note_rate)
        self._rate_used = 0.0
        self._scheduler = make_scheduler(self._optimizer) if make_scheduler else None
        if isinstance(self._scheduler, ReduceLROnPlateau) and interval != "eval":
            raise PermanentError('ReduceLROnPlateau needs scheduler_interval="eval"')
        # The settings as this program made them, and as the run's program did.
        self._own = copy.deepcopy(self._settings())
        self._original = [{k: repr(v) for k, v in each.items()} for each in self._own]
        self._loading: list[dict[str, Any]] = []

    def _settings(self) -> list[dict[str, Any]]:
        """Each group's, then the scheduler's."""
        groups = [_settings_of(group) for group in self._optimizer.param_groups]
        return groups + ([self._scheduler.state_dict()] if self._scheduler else [])

    def _outline(self) -> tuple[str, str | None, list[list[str]]]:
        groups = self._optimizer.param_groups
        return (
            type(self._optimizer).__name__,
            type(self._scheduler).__name__ if self._scheduler else None,
            [[self._names[id(each)] for each in group["params"]] for group in groups],
        )

    def learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0].get("lr") or 0)

    def _note_rate(self, *_: object) -> None:
        self._rate_used = self.learning_rate()

    def schedule_problem(self) -> str:
        """Says if the run has outlasted its scheduler, as it does when only the run is extended."""
        scheduler = self._scheduler
        # SequentialLR and ChainedScheduler have several.
        last = getattr(scheduler, "_schedulers", [scheduler])[-1]
        if isinstance(last, CosineAnnealingLR) and last.last_epoch >= last.T_max:
            return f"the scheduler has reached its T_max of {last.T_max}, and the rate will climb"
        rates = [group.get("lr") for group in self._optimizer.param_groups]
        if getattr(scheduler, "last_epoch", 0) > 0 and all(rate == 0 for rate in rates):
            return "the scheduler has brought the learning rate to 0"
        return ""

    def step(self, lr_factor: float) -> float:
        """Returns the first group's rate, as it was used."""
        groups = self._optimizer.param_groups if lr_factor != 1 else []
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * lr_factor
        self._note_rate()
        self._optimizer.step()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        return self._rate_used

    def advance(self, steps: int, epochs: int) -> None:
        if self._scheduler is not None:
            for _ in range({"step": steps, "epoch": epochs}.get(self._interval or "", 0)):
                self._scheduler.step()

    def observe(self, metric: float) -> None:
        assert self._scheduler is not None
        self._scheduler.step(*([metric] if isinstance(self._scheduler, ReduceLROnPlateau) else []))

    def save(self, encoder: Encoder) -> dict[str, Any]:
        kind, scheduler, members = self._outline()
        settings = self._settings()
        state = {
            self._names.get(id(key), key): value for key, value in self._optimizer.state.items()
        }
        if strays := [key for key in state if not isinstance(key, str)]:
            raise PermanentError(f"the optimizer keeps state under {strays[0]!r}, not a parameter")
        optimizer = {
            "class": kind,
            "scheduler_class": scheduler,
            "groups": [
                {"parameters": names, "settings": encoder.encode(settings[i], f"groups/{i}")}
                for i, names in enumerate(members)
            ],
            "state": {key: encoder.encode(state[key], f"optimizer/{key}") for key in sorted(state)},
            "original": self._original,
        }
        if self._scheduler is None:
            return {"optimizer": optimizer}
        return {"optimizer": optimizer, "scheduler": encoder.encode(settings[-1], "scheduler")}

    def begin_load(self, saved: Mapping[str, Any], decoder: Decoder) -> None:
        optimizer = saved["optimizer"]
        members = [group["parameters"] for group in optimizer["groups"]]
        theirs = optimizer["class"], optimizer["scheduler_class"], members
        labels = "optimizer", "scheduler", "parameter groups"
        for what, then, now in zip(labels, theirs, self._outline(), strict=True):
            if then != now:
                change = "" if isinstance(now, list) else f" from {then} to {now}"
                raise PermanentError(
                    f"the program changed its {what}{change}, which the saved state does not fit. "
                    "Submit a new job, with this checkpoint as training.init_from"
                )
        # Not load_state_dict, which would cast the state to its parameter's dtype.
        self._optimizer.state.clear()
        state = dict(optimizer["state"])
        for group, names in zip(self._optimizer.param_groups, members, strict=True):
            for parameter, name in zip(group["params"], names, strict=True):
                if name in state:
                    decoded = decoder.decode(state.pop(name), _counts_on_device(group))
                    self._optimizer.state[parameter] = decoded
        self._optimizer.state.update({key: decoder.decode(value) for key, value in state.items()})
        self._loading = [decoder.decode(group["settings"]) for group in optimizer["groups"]]
        if self._scheduler is not None:
            self._loading.append(decoder.decode(saved["scheduler"]))
        self._original = optimizer["original"]

    def end_load(self) -> None:
        if self._scheduler is not None:
            self._scheduler.load_state_dict(self._loading.pop())
        for group, settings in zip(self._optimizer.param_groups, self._loading, strict=True):
            group.update(settings)

    def apply_changes(self, steps: int, epochs: int) -> list[str]:
        """A setting that the program has changed replaces the saved one, if the run never did.

        A changed scheduler goes on from where it would be, had it been so from the start.
        """
        changes = []
        replay = self._interval in ("step", "epoch") and any(
            repr(value) != self._original[-1].get(key, repr(value))
            for key, value in self._own[-1].items()
        )
        groups = len(self._optimizer.param_groups)
        for i, (own, original, saved) in enumerate(
            zip(self._own, self._original, self._loading, strict=True)
        ):
            for key in sorted(own.keys() & original.keys() & saved.keys()):
                if repr(own[key]) == original[key]:
                    continue
                owner = f"optimizer group {i}" if i < groups else "the scheduler"
                change = f"{key} of {owner} changed from {original[key]} to {own[key]!r}"
                if repr(saved[key]) != original[key] and not replay:
                    raise PermanentError(
                        f"{change} in the program, but the run has moved it to {saved[key]!r}. "
                        "Change it back, or submit a new job with this checkpoint as init_from"
                    )
                saved[key], original[key] = copy.deepcopy(own[key]), repr(own[key])
                changes.append(change)
        if replay:
            self._replay_scheduler(steps, epochs)
        return changes

    def _replay_scheduler(self, steps: int, epochs: int) -> None:
        assert self._scheduler is not None
        *groups, scheduler = copy.deepcopy(self._own)
        for group, settings in zip(self._optimizer.param_groups, groups, strict=True):
            group.update(settings)
        self._scheduler.load_state_dict(scheduler)
        self.advance(steps, epochs)
        *groups, self._loading[-1] = self._settings()
        for saved, own, now in zip(self._loading, self._own, groups, strict=False):
            saved |= {k: v for k, v in now.items() if k == "lr" or repr(v) != repr(own.get(k))}

    def _keys_of(self, group: Mapping[str, Any]) -> set[str]:
        """The state that this optimizer would keep, from a trial step on a tiny parameter."""
        real = group["params"][0]
        tiny = nn.Parameter(real.detach().new_ones([2] * real.dim()))
        tiny.grad = torch.ones_like(tiny)
        trial = copy.copy(self._optimizer)
        trial.state = collections.defaultdict(dict)
        trial.param_groups = [_settings_of(group) | {"params": [tiny]}]
        trial.step()
        return {key for key, value in trial.state[tiny].items() if value is not None}

    def make_state(self, like: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Makes another tool's state, named "PARAMETER/KEY", with no values yet."""
        if self._interval == "eval":
            raise PermanentError(
                "continue_training cannot rebuild a scheduler that follows a metric"
            )
        stored: dict[str, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for name, tensor in like.items():
            owner, _, key = name.partition("/")
            stored[owner][key] = tensor
        made = {}
        for group in filter(lambda each: each["params"], self._optimizer.param_groups):
            keys = self._keys_of(group)
            for parameter in group["params"]:
                owner = self._names[id(parameter)]
                if not keys & stored[owner].keys():
                    continue
                if keys != stored[owner].keys():
                    raise PermanentError(
                        f"cannot continue training: the file's optimizer keeps "
                        f"{sorted(stored[owner])}, and the program's {sorted(keys)}"
                    )
                for key, tensor in stored[owner].items():
                    if tensor.shape == parameter.shape and key != "step":
                        own = torch.empty_like(parameter)
                    else:
                        on_device = _counts_on_device(group) or tensor.dim() > 0
                        own = torch.empty_like(
                            tensor, device=parameter.device if on_device else "cpu"
                        )
                    made[f"{owner}/{key}"] = self._optimizer.state[parameter][key] = own
        return made
