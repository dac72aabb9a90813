"""Installs this package's hooks for one session, and refuses what would see a part as the whole."""

import contextlib
import functools
from typing import NoReturn

from torch.optim import Optimizer

from ballast import _engine, _torch_private
from ballast._errors import PermanentError
from ballast._sharding import total_norm
from ballast._sharding.step_hooks import StepHooks
from ballast._tracked import Tracked


def _refuse_state_dict(name: str, *_: object) -> NoReturn:
    raise PermanentError(
        f"{name}.state_dict() would have only this worker's part, because the job is sharded. The "
        "job's checkpoints have all of it: use `ballast checkpoint export`, or set "
        "`training.sharding: none`"
    )


def _refuse_step(name: str, *_: object) -> NoReturn:
    raise PermanentError(
        f"{name} cannot step after the loop: the job was sharded, so this worker has only a part "
        "of its state. Make a new optimizer, or set `training.sharding: none`"
    )


class Guards:
    def __init__(
        self, worker: _engine.Worker, tracked: Tracked, stack: contextlib.ExitStack
    ) -> None:
        """The stack ends with the loop."""
        self._worker, self._tracked, self._stack = worker, tracked, stack
        self._steps: dict[str, StepHooks] = {}
        self.is_sharded = False
        self.ended_with_part = False
        """Whether the loop has ended, and other workers hold shards that this one lacks."""

    def _optimizers(self) -> dict[str, Optimizer]:
        """A wrapper, such as Lookahead, takes no hooks. A job that has one is never sharded."""
        return {
            name: each.optimizer
            for name, each in self._tracked.optimizations.items()
            if _torch_private.step_hooks(each.optimizer)
        }

    def watch_steps(self) -> None:
        """For a loop that may call `backward` from inside an optimizer's `step`."""
        for name, optimizer in self._optimizers().items():
            if name not in self._steps:
                self._steps[name] = StepHooks(name, optimizer, self._worker, self._stack)

    def follow_engine(self) -> None:
        """After each call in which the engine may have turned sharding on."""
        if self.is_sharded or not self._worker.is_sharded():
            return
        self.is_sharded = True
        self.watch_steps()
        total_norm.install(self._stack, self._worker, self._tracked.modules)
        for name, optimizer in self._optimizers().items():
            check = functools.partial(self._check_state_dict, name)
            self._stack.enter_context(optimizer.register_state_dict_pre_hook(check))

    def _check_state_dict(self, name: str, _: Optimizer) -> None:
        if not self._worker.holds_all():
            _refuse_state_dict(name)

    def after_attempt(self) -> None:
        for each in self._steps.values():
            each.forget_step()

    def before_boundary(self) -> None:
        for each in self._steps.values():
            each.check_finished()

    def after_loop(self) -> None:
        """These hooks stay for good."""
        self.ended_with_part = self.is_sharded and not self._worker.holds_all()
        if not self.ended_with_part:
            return
        for name, optimizer in self._optimizers().items():
            optimizer.register_step_pre_hook(functools.partial(_refuse_step, name))
            optimizer.register_state_dict_pre_hook(functools.partial(_refuse_state_dict, name))
