import contextlib
import dataclasses
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ballast import _context, _engine, _native, _torch_private, _torch_setup
from ballast._data import Batches, Collate
from ballast._errors import Error, PermanentError
from ballast._optimization import Interval, MakeOptimizer, MakeScheduler
from ballast._program import Arguments, Callback, Program, Score, Stateful
from ballast._replica import LossFunction, Predict

# The address of a C function that returns a new Device, for running on simulated ones.
open_device = 0


@dataclasses.dataclass
class Result:
    """A finished run."""

    model: nn.Module
    """With the final weights, in evaluation mode, on this worker's device."""
    step: int
    metrics: dict[str, float]
    checkpoint: str
    is_main: bool


def _spell(value: object) -> str:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    raise PermanentError(f"ballast.fit: a `training` field cannot be a {type(value).__name__}")


def _read_training(fields: dict[str, Any]) -> bytes:
    """Returns a JobSpec, by way of the reader of job files."""
    text = json.dumps(fields, default=_spell, ensure_ascii=False)
    return _native.edit_spec(b"", [f"training={text}"], "ballast.fit")


def fit(
    *,
    model: Callable[[], nn.Module],
    data: Any,
    loss: LossFunction,
    optimizer: MakeOptimizer | Mapping[str, Any] | None = None,
    scheduler: MakeScheduler | None = None,
    scheduler_interval: Interval | None = None,
    scheduler_metric: str | None = None,
    eval_data: Any = None,
    predict: Predict | None = None,
    score: Score | None = None,
    collate: Collate | None = None,
    batches: Batches | None = None,
    on_step: Callback | None = None,
    on_eval: Callback | None = None,
    state: Mapping[str, Stateful] | None = None,
    **training: Any,
) -> Result:
    """Trains as one of a job's workers, or with no cluster, as the only one.

    It returns when the job is finished. A worker that is paused or not needed exits inside it.
    With no cluster, Ctrl-C saves a checkpoint and then raises KeyboardInterrupt.

    Args:
        model: Makes a model. It is called after seeding, once for each replica and once more.
        data: A map-style dataset. Its random draws are seeded for each sample.
        loss: Given the model and one micro-batch, which is on the device. Returns the mean over
            the samples, or a `Loss`.
        optimizer: Given the model, returns one torch.optim optimizer. Or the spec's form as a dict.
        scheduler: Given the optimizer, returns its scheduler.
        scheduler_interval: When the scheduler steps. Required with one.
        scheduler_metric: With "eval", the metric that it follows, such as "eval_loss".
        eval_data: A dataset, or a dict of them by name.
        predict: In evaluation, takes the place of `loss`, and returns what `score` needs.
        score: Given a list of `predict`'s results for a whole set, in order and on the CPU.
            Returns a dict of metrics.
        collate: Makes a micro-batch of a list of samples. Its random draws are seeded.
        batches: Given the step, from 0, and the seed, returns all of that step's indices.
        on_step: Runs on every worker after each step, given its metrics if it takes an argument.
        on_eval: The same, after each evaluation.
        state: Objects that are saved and copied with the rest. Change them in the two callbacks.
        **training: Any field of the job spec's `training`. The spec's win.
    """
    alone = "BALLAST_WORKER_ID" not in os.environ
    if isinstance(optimizer, Mapping):
        training["optimizer"], optimizer = optimizer, None
    elif optimizer is not None:
        training["optimizer"] = {"kind": "program"}
    if alone:
        training.setdefault("loader_workers", 0)  # So that a debugger can stop in the dataset.
    if not isinstance(eval_data, Mapping):
        eval_data = {} if eval_data is None else {"": eval_data}
    arguments = Arguments(
        model, data, loss, optimizer, scheduler, scheduler_interval, scheduler_metric, eval_data,
        predict, score, collate, batches, on_step, on_eval, state or {},
    )  # fmt: skip
    try:
        if alone and "BALLAST_CHECKPOINT_DIR" in os.environ:
            raise PermanentError("ballast.fit needs `launch: engine`, which is the default")
        _torch_private.check()
        arguments.check()
        spec = _read_training(training)
    except Error as error:
        if alone:
            raise
        _engine.fail_job(str(error))
    return _run(arguments, spec, alone)


def _run(arguments: Arguments, spec: bytes, alone: bool) -> Result:
    with contextlib.ExitStack() as stack:

        def make_program(settings: _engine.Settings, device: torch.device) -> Program:
            program = Program(arguments, settings, device)
            stack.callback(program.loaders.close)
            return program

        stack.callback(setattr, _context, "current", None)
        _torch_setup.enter(stack)
        command = [sys.executable, *sys.argv] if alone else None
        # Ctrl-C is left alone if the program handles it, or if it would not reach this thread.
        save_on_interrupt = (
            alone
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            and threading.current_thread() is threading.main_thread()
        )
        step, metrics, checkpoint = _engine.run(
            make_program, spec, command, save_on_interrupt, open_device
        )
        context = _context.context()
        return Result(context.model, step, metrics, checkpoint, context.is_main)
