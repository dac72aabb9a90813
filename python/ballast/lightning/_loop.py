"""Drives Lightning's own loops, one of the job's steps at a time."""

import math
from collections.abc import Iterable
from typing import Any

from ballast._framework import FrameworkRun
from ballast._run import Step
from ballast.lightning._loaders import Batch, Loader
from ballast.lightning._output import Output
from ballast.lightning._state import TrainerState
from ballast.lightning._steps import Steps
from ballast.lightning._support import refuse


class _Fetcher:
    """What Lightning's epoch loop takes one batch from."""

    def __init__(self, batch: Batch, is_last: bool) -> None:
        self._batch, self.done = batch, is_last

    def __next__(self) -> tuple[Batch, int, int]:
        return self._batch, self._batch.index, 0


class Loop:
    def __init__(
        self, trainer: Any, run: FrameworkRun, steps: Steps, state: TrainerState, output: Output
    ) -> None:
        self._trainer, self._run, self._steps = trainer, run, steps
        self._state, self._output = state, output
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def train(self, job_steps: Iterable[Step], loader: Loader) -> None:
        strategy, has_begun = self._trainer.strategy, False
        for step in job_steps:
            strategy.follow_main()
            if not has_begun:
                has_begun = True
                self._output.start(self._state.in_epoch)
            strategy.in_step = True
            try:
                self._take(step, loader)
            finally:
                strategy.in_step = False
            # A job that runs out by itself can be resumed with more steps.
            if self._fit_loop.done and step.number + 1 != self._run.total_steps:
                self._run.finish()
        strategy.follow_main()

    def _take(self, step: Step, loader: Loader) -> None:
        state, accumulation = self._state, self._trainer.accumulate_grad_batches
        self._output.begin_step(state.in_epoch)
        first = step.index * accumulation
        if not state.in_epoch:
            self._begin_epoch(step.epoch, first)
        batches = accumulation
        if step.ends_epoch:
            batches = min(batches, max(1, math.ceil(step.samples / loader.batch_samples)))
        self._steps.begin(step, batches)
        for i in range(batches):
            samples = min(loader.batch_samples, step.samples - i * loader.batch_samples)
            batch = Batch(loader, first + i, max(1, round(samples)))
            self._advance(_Fetcher(batch, step.ends_epoch and i == batches - 1))
            if self._epoch_loop.done:
                self._fit_loop.on_advance_end()
                self._agree_on_stopping()
                state.in_epoch = False
                break
        # Gradients that are left would be saved with the job.
        self._trainer.lightning_module.zero_grad()
        self._steps.metrics.drop_caches()
        self._output.end_step(step)
        state.agree()

    def _begin_epoch(self, epoch: int, batches_done: int) -> None:
        """Where max_steps ended the job within an epoch, a longer job goes on with that epoch."""
        progress = self._fit_loop.epoch_progress
        progress.increment_by(epoch - progress.current.completed)
        self._fit_loop.on_advance_start()
        self._epoch_loop.reset()
        self._epoch_loop.batch_progress.current.increment_by(batches_done)
        self._state.in_epoch = True

    def _advance(self, fetcher: _Fetcher) -> None:
        try:
            self._epoch_loop.advance(fetcher)
        except StopIteration:
            refuse("-1 from on_train_batch_start", "Use limit_train_batches or trainer.should_stop")
        self._agree_on_stopping()
        validated = self._epoch_loop.val_loop.batch_progress.total.ready
        self._epoch_loop.on_advance_end(fetcher)
        if self._epoch_loop.val_loop.batch_progress.total.ready != validated:
            self._agree_on_stopping()

    def _agree_on_stopping(self) -> None:
        self._trainer.should_stop = self._trainer.strategy.broadcast(self._trainer.should_stop)
