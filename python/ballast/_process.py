"""This process as a worker: joining a job, and how it ends."""

import atexit
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch

from ballast import _engine, _native
from ballast._errors import Error, PermanentError, describe
from ballast._tracked import Tracked

# The address of a C function that returns a new Device, for running on simulated ones.
open_device = 0


def is_alone() -> bool:
    return "BALLAST_WORKER_ID" not in os.environ


def is_replay() -> bool:
    return "BALLAST_REPLAY" in os.environ


def give_up(error: BaseException) -> NoReturn:
    """In a cluster: exits, and the job's status shows the error."""
    if isinstance(error, torch.OutOfMemoryError):
        _engine.give_up_for_memory(describe(error))
    _engine.give_up(isinstance(error, PermanentError), describe(error))


@contextlib.contextmanager
def giving_up() -> Iterator[None]:
    """With no cluster, an exception goes on to the caller."""
    try:
        yield
    except BaseException as error:
        if is_alone():
            raise
        give_up(error)


@contextlib.contextmanager
def failing_at_exit() -> Iterator[None]:
    """For a finalizer, whose exception Python only prints."""

    def fail() -> None:
        sys.stdout.flush()
        print("ballast: the job could not be finished; see the error above", file=sys.stderr)
        os._exit(1)

    try:
        yield
    except BaseException:
        atexit.register(fail)
        raise


def _read_settings(keywords: Mapping[str, Any], caller: str) -> bytes:
    """Returns a JobSpec, by way of the reader of job files."""
    training = dict(keywords)
    checkpoint = training.pop("checkpoint", None)
    if not isinstance(checkpoint, Mapping | None):
        raise PermanentError(
            f"{caller}: `checkpoint` takes the spec's fields as a dict, such as "
            '{"every_steps": 1000, "store": FOLDER}. To start from a checkpoint, give `init_from`'
        )

    def spell(value: object) -> str:
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        if isinstance(value, os.PathLike):
            return str(os.fspath(value))
        raise PermanentError(f"{caller}: a setting cannot be a {type(value).__name__}")

    assignments = [
        f"{name}={json.dumps(dict(fields or {}), default=spell, ensure_ascii=False)}"
        for name, fields in [("training", training), ("checkpoint", checkpoint)]
    ]
    try:
        return _native.edit_spec(b"", assignments, caller)
    except Error as error:
        raise PermanentError(str(error), error.code) from None


def join(tracked: Tracked, training: Mapping[str, Any], caller: str) -> _engine.Worker:
    alone = is_alone()
    if alone and "BALLAST_CHECKPOINT_DIR" in os.environ:
        raise PermanentError(f"{caller} needs `launch: engine`, which is the default")
    if alone:
        training = {"loader_workers": 0, **training}  # So that a debugger can stop in the dataset.
    # Ctrl-C is left alone if the program handles it, or if it would not reach this thread.
    save_on_interrupt = (
        alone
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        and threading.current_thread() is threading.main_thread()
    )
    command = [sys.executable, *sys.argv] if alone else None
    spec = _read_settings(training, caller)
    return _engine.Worker(tracked, spec, command, save_on_interrupt, open_device)
