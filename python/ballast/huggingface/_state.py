"""What a trainer and its callbacks carry from step to step, for a checkpoint or a new worker.

Some of it differs between workers: timings, and what a callback notes only on the main one. So the
workers take the main worker's account of it after each step, and save that.
"""

import collections
import time
import uuid
from typing import Any

from torch import nn
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from ballast._framework import FrameworkRun
from ballast.huggingface import _plain
from ballast.huggingface._main_worker import MainWorker, is_reporter

# The running loss is a tensor, which would enter the digest and make it follow logging_steps.
_NOT_THE_TRAINERS = {"train_dataset", "eval_dataset", "_tr_loss"}
_NOT_THE_STATES = {"log_history", "is_local_process_zero", "is_world_process_zero"}


def left_out_of(owner: object) -> set[str]:
    own = _NOT_THE_TRAINERS if isinstance(owner, Trainer) else set()
    return own | {k for k, v in vars(owner).items() if k not in own and _plain.is_large(v)}


def _callbacks(trainer: Trainer) -> dict[str, Any]:
    named, counts = {}, collections.Counter[str]()
    for each in trainer.callback_handler.callbacks:
        if not is_reporter(each):
            counts[kind := type(each).__name__] += 1
            named[f"{kind}_{counts[kind]}"] = each
    return named


def modules_of(trainer: Trainer) -> dict[str, nn.Module]:
    """The model, and any other on the trainer or a callback: a reference, a teacher, an average."""
    found = {"model": trainer.model}
    seen = set(trainer.model.modules())
    for label, owner in {"": trainer, **_callbacks(trainer)}.items():
        for name, value in vars(owner).items():
            if isinstance(value, nn.Module) and value not in seen:
                found[f"{label}_{name}".lstrip("_")] = value
                seen.update(value.modules())
    return found


class _Attributes:
    """How an object's plain attributes differ from when the loop began.

    Only the differences are saved, so an edit to the script still takes effect on a resume.
    """

    def __init__(self, owner: object, left_out: set[str]) -> None:
        self._owner, self._left_out = owner, left_out
        self._first = _plain.copied(self._read(tensors=False))

    def _read(self, tensors: bool) -> dict[str, Any]:
        values = vars(self._owner)
        if isinstance(self._owner, ExportableState):
            values = values | self._owner.state().get("attributes", {})
        plain = _plain.attributes(values, self._left_out)
        return {k: v for k, v in plain.items() if bool(_plain.tensors_in(v)) == tensors}

    def changes(self) -> dict[str, Any]:
        """Of those with no tensor."""
        now = self._read(tensors=False)
        return {k: v for k, v in now.items() if k not in self._first or v != self._first[k]}

    def with_tensors(self) -> dict[str, Any]:
        """These may be as large as the model, so each worker saves its own."""
        return self._read(tensors=True)

    def load(self, saved: dict[str, Any]) -> None:
        undone = {k: self._first[k] for k in self.changes() if k in self._first}
        for name, value in _plain.copied(undone | saved).items():
            _plain.assign(self._owner, name, value)


class SharedState:
    """Make it after on_train_begin, which a new worker runs for itself."""

    def __init__(self, trainer: Trainer, run: FrameworkRun, main: MainWorker) -> None:
        self._trainer, self._run, self._main = trainer, run, main
        self._owners = {
            name: _Attributes(owner, left_out_of(owner))
            for name, owner in {"trainer": trainer, **_callbacks(trainer)}.items()
        } | {"state": _Attributes(trainer.state, _NOT_THE_STATES)}
        self._agreed: dict[str, Any] = {"changes": {}, "loss": 0.0, "seconds": 0.0}
        self._history: list[dict[str, Any]] = []
        self._logs_seen = 0
        self._unrecorded: list[dict[str, Any]] = []
        self.start_time = time.time()
        """As if the job had run in this process all along."""
        self.token = uuid.uuid4().hex
        """The same on all workers that have taken a step together, and new after a restart."""

    def agree(self, note: Any = None) -> Any:
        """Every worker calls it. Each takes the main one's decisions, and returns its `note`."""
        trainer = self._trainer
        account = {
            "changes": {name: each.changes() for name, each in self._owners.items()},
            "loss": trainer._tr_loss.item(),
            "seconds": time.time() - self.start_time,
        }
        self._agreed, logs, control, self.token, note = self._run.from_main(
            (account, self._new_logs(), vars(trainer.control), self.token, note)
        )
        self._history += logs
        self._unrecorded += logs
        vars(trainer.control).update(control)
        self._owners["state"].load(self._agreed["changes"]["state"])
        self._main.follow()
        return note

    def _new_logs(self) -> list[dict[str, Any]]:
        history = self._trainer.state.log_history
        new, self._logs_seen = history[self._logs_seen :], len(history)
        return [
            {k: v for k, v in _plain.attributes(entry, ()).items() if not _plain.tensors_in(v)}
            for entry in new
        ]

    def take_logs(self) -> list[dict[str, Any]]:
        """The entries that have been agreed since the last call."""
        logs, self._unrecorded = self._unrecorded, []
        return logs

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: each.with_tensors() for name, each in self._owners.items()}
        return self._agreed | {"log_history": self._history, "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history, tensors = state.pop("log_history"), state.pop("tensors")
        self._agreed = state
        for name, each in self._owners.items():
            each.load(state["changes"].get(name, {}) | tensors.get(name, {}))
        self._trainer._tr_loss.fill_(state["loss"])
        self._trainer.state.log_history[:] = _plain.copied(self._history)
        self._logs_seen = len(self._history)
        self.start_time = time.time() - state["seconds"]
