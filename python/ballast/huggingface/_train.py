"""The entry point: checks the trainer, joins the job, and puts Ballast's loop under `train`."""

import contextlib
import functools
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from ballast import _process
from ballast._framework import FrameworkRun
from ballast.huggingface import _accelerate, _arguments, _checks, _devices, _loaders, _saving
from ballast.huggingface._loop import Loop
from ballast.huggingface._patching import overriding

_PRECISIONS = {"no": "float32", "bf16": "bfloat16", "fp16": "float16"}


def train(
    trainer: Trainer,
    *,
    resume_from_checkpoint: str | bool | None = None,
    trial: Any = None,
    ignore_keys_for_eval: list[str] | None = None,
    **training: Any,
) -> TrainOutput:
    """In place of `trainer.train()`. The batch is what the script would have on `replicas` GPUs.

    Args:
        trainer: With its own model, data, arguments and callbacks. What cannot be honoured is
            refused by name.
        resume_from_checkpoint: Refused. A job resumes by itself.
        trial: Refused. A trial is a job of its own.
        ignore_keys_for_eval: As in `Trainer.train`.
        **training: Fields of the job spec's `training`. They win over the trainer's arguments,
            and the spec's win over both.
    """
    with _process.giving_up():
        _checks.check(trainer)
        _arguments.check(trainer.args)
        _arguments.check_call(resume_from_checkpoint=resume_from_checkpoint, trial=trial)
        _devices.use_one_gpu(trainer)
        # Trainer.train sets up model_init, activation checkpointing and NEFTune, and then calls it.
        loop = functools.partial(_run_job, trainer, training, ignore_keys_for_eval)
        with overriding(trainer, "_inner_training_loop", lambda *_, **__: loop()):
            return trainer.train()


def _run_job(
    trainer: Trainer, training: dict[str, Any], ignore_keys: list[str] | None
) -> TrainOutput:
    with contextlib.ExitStack() as stack:
        trainer.accelerator.free_memory()
        with _accelerate.preparing_nothing(trainer):
            loader = trainer.get_train_dataloader()
        _loaders.check_for_training(loader)
        run = FrameworkRun("ballast.huggingface.train", _settings(trainer, loader), training)
        stack.callback(run.close)
        _devices.check(trainer, run)
        loop = Loop(trainer, run, loader, ignore_keys, stack)
        output = loop.train()
    if not _process.is_alone():
        _saving.save_once_for_all_workers(trainer, loop.shared.token)
    return output


def _settings(trainer: Trainer, loader: Any) -> dict[str, Any]:
    """The `training` fields that follow from the trainer's arguments."""
    args = trainer.args
    length = {"steps": args.max_steps} if args.max_steps > 0 else {"epochs": args.num_train_epochs}
    return length | {
        "replica_batch": loader.batch_size * args.gradient_accumulation_steps,
        "accumulation": args.gradient_accumulation_steps,
        "seed": args.seed,
        "precision": _PRECISIONS[trainer.accelerator.mixed_precision],
        "loader_workers": loader.num_workers,
    }
