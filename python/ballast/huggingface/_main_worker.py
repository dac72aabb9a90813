"""Shows the main worker to a Trainer as its process zero, whichever worker that is now."""

import copy

from transformers import ProgressCallback, Trainer, TrainerCallback

from ballast._framework import FrameworkRun

_HOMES_OF_REPORTERS = ("transformers.integrations.", "transformers.utils.notebook")


def is_reporter(callback: TrainerCallback) -> bool:
    """A progress bar or a logger. It belongs to one process, and has no say in the training."""
    return any(
        kind is ProgressCallback
        or kind.__module__.startswith(_HOMES_OF_REPORTERS)
        or kind.__name__ == "RichProgressCallback"
        for kind in type(callback).__mro__
    )


def set_main(trainer: Trainer, is_main: bool) -> None:
    """`args.should_save` and `trainer.is_world_process_zero()` follow."""
    # Accelerate shares the original, and its loaders need to be process 0 of 1 on every worker.
    view = trainer.args.distributed_state = copy.copy(trainer.args.distributed_state)
    view.process_index = view.local_process_index = 0 if is_main else 1
    trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = is_main


class MainWorker:
    def __init__(self, trainer: Trainer, run: FrameworkRun) -> None:
        self._trainer, self._run = trainer, run
        self._is_main = self._has_reported = run.is_main
        set_main(trainer, self._is_main)

    def follow(self) -> None:
        """After each of the run's calls, in any of which the main worker may have left."""
        if self._is_main == self._run.is_main:
            return
        self._is_main = self._run.is_main
        set_main(self._trainer, self._is_main)
        if not self._has_reported:
            self._has_reported = True
            self._start_reporters()

    def _start_reporters(self) -> None:
        """They open their bars and files in on_train_begin, and only on process zero."""
        trainer = self._trainer
        handler = copy.copy(trainer.callback_handler)
        handler.callbacks = list(filter(is_reporter, handler.callbacks))
        for each in handler.callbacks:
            if hasattr(each, "_initialized"):
                each._initialized = False
        handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
