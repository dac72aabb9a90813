"""Sorts what a loop gives to `run.track`, and names what it has forgotten to."""

import contextlib
import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ballast import _compile, _engine, _module_checks, _optimization, _wrappers
from ballast._errors import PermanentError
from ballast._modules import MAIN
from ballast._optimization import Optimization
from ballast._tracked import Tracked, is_stateful
from ballast._variables import Variables


def _is_object(value: object) -> bool:
    return is_stateful(value) or isinstance(value, nn.Parameter)


def _expand(objects: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A list or a dict of objects stands for its members."""
    flat: list[tuple[str, Any]] = []
    for name, value in objects.items():
        members = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        if isinstance(members, dict) and members and all(map(_is_object, members.values())):
            flat += [(f"{name}_{key}", each) for key, each in members.items()]
        else:
            flat.append((name, value))
    return flat


class Tracking:
    def __init__(self, tracked: Tracked, dtype: torch.dtype) -> None:
        self._tracked, self._dtype = tracked, dtype
        self._given: dict[str, Any] = {}
        # The optimizers whose `step` is running, outermost first.
        self._stepping: list[Optimizer] = []

    def add(self, objects: Mapping[str, Any]) -> None:
        for name, value in _expand(objects):
            if not name.isidentifier() or name in self._given:
                raise PermanentError(f"cannot track {name!r}: it needs an identifier of its own")
            if name == MAIN and not isinstance(value, nn.Module):
                raise PermanentError("what is tracked as `model` must be a torch.nn.Module")
            if isinstance(value, nn.Module | torch.Tensor):
                self._add_tensors(name, value)
            elif not is_stateful(value) and not isinstance(value, dict | list):
                raise PermanentError(
                    f"cannot track {name}, a {type(value).__name__}: give a module, an optimizer, "
                    "a tensor, or anything with state_dict and load_state_dict. Keep a number or "
                    "a text in a dict, and track that"
                )
            self._given[name] = value

    def _add_tensors(self, name: str, value: nn.Module | torch.Tensor) -> None:
        if isinstance(value, nn.Module):
            value = _wrappers.bypass(name, value)
        if self._dtype == torch.float64:
            _module_checks.widen(value)
        self._tracked.modules.add(name, value)

    def start(self, worker: _engine.Worker, stack: contextlib.ExitStack) -> None:
        """The stack undoes what this puts on the modules and on torch.optim."""
        tracked = self._tracked
        if not tracked.modules.named:
            raise PermanentError(
                "no module is tracked. Call run.track(model=model) before the loop"
            )
        tracked.modules.refresh()
        for module in tracked.modules.whole():
            _module_checks.check(module, set(tracked.modules.parameter_names))
            stack.enter_context(_module_checks.keeping_weights_in_place(module))
        rest = {k: v for k, v in self._given.items() if k not in tracked.modules.named}
        for name, value in list(rest.items()):
            if isinstance(value, Optimizer) and _optimization.has_usual_state(value):
                self._add_optimizer(name, rest)
        for name, value in rest.items():
            plain = not is_stateful(value)
            tracked.objects[name] = Variables(value) if plain else value
            if plain or tracked.modules.is_followed(value.__class__):
                tracked.modules.containers.append(
                    value if plain else getattr(value, "__dict__", {})
                )
        self._refuse_untracked_schedulers()
        self._worker = worker
        stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
        stack.enter_context(register_optimizer_step_post_hook(self._after_step))

    def _add_optimizer(self, name: str, rest: dict[str, Any]) -> None:
        optimizer = rest.pop(name)
        schedulers = [
            key
            for key, each in sorted(rest.items())
            if isinstance(each, LRScheduler) and each.optimizer is optimizer
        ]
        self._tracked.optimizations[name] = Optimization(
            name, self._tracked.modules, optimizer, rest.pop(schedulers[0]) if schedulers else None
        )

    def _within_reach(self) -> list[Any]:
        """What was tracked, and what an object with a state dict of its own may save for it."""
        held = [getattr(each, "__dict__", {}).values() for each in self._tracked.objects.values()]
        return [*self._given.values(), *(each for values in held for each in values)]

    def _refuse_untracked_schedulers(self) -> None:
        reach = self._within_reach()
        scheduled = [each.optimizer for each in reach if isinstance(each, LRScheduler)]
        for name, optimization in self._tracked.optimizations.items():
            optimizer = optimization.optimizer
            if optimizer in scheduled:
                continue
            # Python may have an object's attributes in a dict, or in the object itself.
            holders = gc.get_referrers(optimizer)
            tables = [each for each in holders if type(each) is dict and "last_epoch" in each]
            for each in holders + (gc.get_referrers(*tables) if tables else []):
                if issubclass(type(each), LRScheduler):
                    raise PermanentError(
                        f"{name} has a {type(each).__name__} that is not tracked, so a new worker "
                        "would start its schedule again. Add it to run.track"
                    )

    def _owner_of(self, optimizer: Optimizer) -> Optimization | None:
        """A wrapper, such as Lookahead, shares its groups with the optimizer inside."""
        for each in self._tracked.optimizations.values():
            if each.optimizer.param_groups[0] is optimizer.param_groups[0]:
                return each
        return None

    # Tracing it would read every `.grad`, which may be a placeholder.
    @_compile.untraced
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        owner = self._owner_of(optimizer)
        if owner is None:
            if not self._stepping:
                self._refuse_if_untracked(optimizer)
        elif _engine.is_in_pass():
            raise PermanentError(f"step {owner.name} after `step.backward`, not in its function")
        elif not self._stepping:
            self._stepping.append(optimizer)
            owner.check_parameters()
            owner.scale_rates(self._worker.lr_factor())

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        owner = self._owner_of(optimizer)
        if owner is None or self._stepping != [optimizer]:
            return
        self._stepping.clear()
        if owner is next(iter(self._tracked.optimizations.values())):
            self._worker.set_metric("lr", owner.learning_rate())
        owner.restore_rates()

    def _refuse_if_untracked(self, optimizer: Optimizer) -> None:
        """One for tensors of its own, as in a linear probe, is none of Ballast's business."""
        first = optimizer.param_groups[0]
        reach = [each for each in self._within_reach() if isinstance(each, Optimizer)]
        if any(each.param_groups[0] is first for each in reach):
            if self._worker.lr_factor() != 1:
                raise PermanentError(
                    "training.schedule and lr_scale cannot be applied to this "
                    f"{type(optimizer).__name__}, "
                    "which is saved by a state dict of its own. Set its rate in the loop"
                )
            return
        names = self._tracked.modules.parameter_names
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in names:
                    raise PermanentError(
                        f"the {type(optimizer).__name__} that steps {names[id(parameter)]} is not "
                        "tracked, so its state would be lost. Add it to run.track, before the loop"
                    )
