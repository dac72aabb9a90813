"""The Trainer's own files in output_dir. Ballast resumes from its checkpoints, not from these."""

import collections
import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ballast import _process
from ballast._errors import PermanentError
from ballast._framework import FrameworkRun
from ballast.huggingface._main_worker import set_main
from ballast.huggingface._patching import overriding
from ballast.huggingface._state import SharedState

_MARKER = ".ballast-saved"


def _note_best_without_saving(trainer: Trainer) -> None:
    """A save would delete the run's later folders, to keep within save_total_limit."""
    state = trainer.state
    if state.best_global_step == state.global_step:
        folder = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        state.best_model_checkpoint = os.path.join(trainer.args.output_dir, folder)


@contextlib.contextmanager
def checkpoints_by_main_worker(
    trainer: Trainer, run: FrameworkRun, shared: SharedState
) -> Iterator[None]:
    """If it dies before it has said that the folder is whole, its successor writes it again."""
    own_save, own_save_optimizer = trainer._save_checkpoint, trainer._save_optimizer_and_scheduler

    def save_optimizer(*arguments: Any, **options: Any) -> None:
        if run.is_sharded:
            run.tell_of_missing_optimizer("the trainer's checkpoint folders")
        else:
            own_save_optimizer(*arguments, **options)

    def save(*arguments: Any, **options: Any) -> None:
        trainer.store_flos()
        saved = False
        while not saved:
            is_main = run.is_main
            if _process.is_replay():
                _note_best_without_saving(trainer)
            elif is_main:
                own_save(*arguments, **options)
            saved = shared.agree(is_main)

    with (
        overriding(trainer, "_save_checkpoint", save),
        overriding(trainer, "_save_optimizer_and_scheduler", save_optimizer),
    ):
        yield


def check_best_model(trainer: Trainer) -> None:
    """The Trainer would only warn, and go on with the last weights."""
    best = trainer.state.best_model_checkpoint
    if trainer.args.load_best_model_at_end and best is not None and not os.path.isdir(best):
        raise PermanentError(
            f"load_best_model_at_end needs {best}, which this worker cannot see. Put output_dir "
            "on storage that all the job's nodes share and that outlasts their workers"
        )


def save_once_for_all_workers(trainer: Trainer, token: str) -> None:
    """Makes `save_model` safe on all workers at once, now that they no longer talk to each other.

    They have the same weights. The first to lock the folder writes it, and the rest wait for that,
    so the script's next line can open it on any worker.
    """
    own_save = trainer.save_model
    calls = collections.Counter[Path]()

    def save_model(output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        folder = Path(output_dir or trainer.args.output_dir).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        calls[folder] += 1
        with open(folder / _MARKER, "a+") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)
            marker.seek(0)
            line = f"{token} {calls[folder]}\n"
            if line in marker.readlines():
                return
            is_main = trainer.is_world_process_zero()
            set_main(trainer, True)
            try:
                own_save(output_dir, *arguments, **options)
            finally:
                set_main(trainer, is_main)
            marker.write(line)

    trainer.save_model = save_model
