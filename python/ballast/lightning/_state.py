"""What a new worker needs of the Trainer, besides the module's tensors and the optimizer."""

import os
from collections.abc import Callable
from typing import Any

import torch

from ballast.lightning import _logs
from ballast.lightning._library import Library
from ballast.lightning._prepare import job_id
from ballast.lightning._steps import Steps

_SCALAR = "0-dim tensor"
# ModelCheckpoint decides by these, and its load_state_dict leaves them out.
_CHECKPOINT_FIELDS = (
    "current_score",
    "_defer_save_until_validation",
    "_last_checkpoint_saved",
    "_last_global_step_saved",
)


def _map(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    if is_leaf(value):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_map(each, is_leaf, change) for each in value)
    if isinstance(value, dict):
        # A copy keeps the type, and a defaultdict's factory.
        changed = value.copy()
        for key, each in value.items():
            changed[key] = _map(each, is_leaf, change)
        return changed
    return value


def _to_numbers(value: Any) -> Any:
    """A tensor enters the digest under its name, which for a best score has the job's folder."""
    return _map(
        value,
        lambda each: isinstance(each, torch.Tensor) and each.dim() == 0 and not each.is_complex(),
        lambda each: {_SCALAR: (each.item(), each.dtype, each.is_cpu)},
    )


def _to_tensors(value: Any, device: torch.device) -> Any:
    def restore(each: dict[str, Any]) -> torch.Tensor:
        number, dtype, is_cpu = each[_SCALAR]
        return torch.tensor(number, dtype=dtype, device="cpu" if is_cpu else device)

    return _map(value, lambda each: isinstance(each, dict) and _SCALAR in each, restore)


def _is_same(before: Any, now: Any) -> bool:
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(now[k] is v for k, v in before.items())
    return before is now


class TrainerState:
    def __init__(self, library: Library, trainer: Any, steps: Steps) -> None:
        self._library, self._trainer, self._steps = library, trainer, steps
        self._module, self._device = trainer.lightning_module, trainer.strategy.root_device
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._val_loop = self._epoch_loop.val_loop
        kinds = library.pl.callbacks
        self._timers = [each for each in trainer.callbacks if isinstance(each, kinds.Timer)]
        self.in_epoch = False
        self._agreed = self._own_view()

    def _own_view(self) -> dict[str, Any]:
        """These may come from a clock, or be set on the main worker only."""
        metrics = self._steps.metrics
        view = {
            "training": _logs.save_results(self._epoch_loop._results, metrics),
            "validation": _logs.save_results(self._val_loop._results, metrics),
            "latest": _logs.save_latest(self._trainer._logger_connector),
            "timers": [each.state_dict() for each in self._timers],
        }
        return dict(_to_numbers(view))

    def agree(self) -> None:
        """As a step ends, every worker takes the main one's logged values and times."""
        own = self._own_view()
        self._agreed = self._trainer.strategy.broadcast(own)
        self._take({k: v for k, v in self._agreed.items() if repr(v) != repr(own[k])})

    def _take(self, view: dict[str, Any]) -> None:
        trainer, view = self._trainer, _to_tensors(view, self._device)
        for name, loop in [("training", self._epoch_loop), ("validation", self._val_loop)]:
            if name in view:
                _logs.load_results(loop._results, view[name], self._steps.metrics, trainer.strategy)
        if "latest" in view:
            _logs.load_latest(trainer._logger_connector, view["latest"])
        for timer, state in zip(self._timers, view.get("timers", []), strict=False):
            timer.load_state_dict(state)
            timer.on_train_start(trainer, self._module)

    def _callbacks(self) -> dict[str, Any]:
        return {x.state_key: x for x in self._trainer.callbacks if x not in self._timers}

    def _savers(self) -> dict[str, Any]:
        kind = self._library.pl.callbacks.ModelCheckpoint
        return {key: each for key, each in self._callbacks().items() if isinstance(each, kind)}

    def _folder_loggers(self) -> list[Any]:
        kinds = self._library.pl.loggers.CSVLogger, self._library.pl.loggers.TensorBoardLogger
        return [each for each in self._trainer.loggers if isinstance(each, kinds)]

    def state_dict(self) -> dict[str, Any]:
        trainer, data = self._trainer, self._trainer.datamodule
        callbacks = {key: each.state_dict() for key, each in self._callbacks().items()}
        for key, saver in self._savers().items():
            callbacks[key] |= {name: getattr(saver, name) for name in _CHECKPOINT_FIELDS}
            callbacks[key]["dirpath"] = os.fspath(saver.dirpath)
        state = {
            "job": job_id(),
            "versions": [each.version for each in self._folder_loggers()],
            "progress": trainer.fit_loop.state_dict(),
            "in_epoch": self.in_epoch,
            "should_stop": bool(trainer.should_stop),
            "has_validated": self._val_loop._has_run,
            "validated": dict(self._val_loop._seen_batches_per_dataloader),
            "callbacks": {key: each for key, each in callbacks.items() if each},
            "data": data.state_dict() if data is not None else {},
            "metrics": self._steps.metrics.state_dict(),
            "lists": {name: vars(self._module).get(name) for name in sorted(self._steps.lists)},
            "from_hooks": self._from_hooks(),
        }
        return {**_to_numbers(state), "agreed": self._agreed}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer, state = self._trainer, _to_tensors(saved, self._device)
        self._load_progress(state)
        # A job that is made from another's checkpoint writes to folders of its own.
        if state["job"] == job_id():
            for logger, version in zip(self._folder_loggers(), state["versions"], strict=False):
                if logger.version != version:
                    logger._version, logger._experiment = version, None
            for key, saver in self._savers().items():
                saver.dirpath = state["callbacks"].get(key, {}).get("dirpath", saver.dirpath)
        for key, callback in self._callbacks().items():
            if own := state["callbacks"].get(key):
                callback.load_state_dict(own)
                if key in self._savers():
                    vars(callback).update({name: own[name] for name in _CHECKPOINT_FIELDS})
        if state["data"] and trainer.datamodule is not None:
            trainer.datamodule.load_state_dict(state["data"])
        self._steps.metrics.load_state_dict(state["metrics"])
        self._steps.lists = set(state["lists"])
        vars(self._module).update(state["lists"])
        self._agreed = saved["agreed"]
        self._take(self._agreed)
        if state["from_hooks"]:
            self._run_hooks("on_load_checkpoint", self._checkpoint() | state["from_hooks"])

    def _load_progress(self, state: dict[str, Any]) -> None:
        fit_loop, epoch_loop, val_loop = self._trainer.fit_loop, self._epoch_loop, self._val_loop
        fit_loop.load_state_dict(state["progress"])
        # Lightning would now guess where in a batch it was saved. This is between two.
        optimizations = epoch_loop.automatic_optimization, epoch_loop.manual_optimization
        for loop in (fit_loop, epoch_loop, val_loop, *optimizations):
            loop.on_iteration_done()
        self.in_epoch, self._trainer.should_stop = state["in_epoch"], state["should_stop"]
        val_loop._has_run = state["has_validated"]
        val_loop._seen_batches_per_dataloader.clear()
        val_loop._seen_batches_per_dataloader.update(state["validated"])

    def _checkpoint(self) -> dict[str, Any]:
        """The parts of a Lightning checkpoint that a hook may look for."""
        trainer = self._trainer
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._library.pl.__version__,
            "state_dict": self._module.state_dict(),
            "optimizer_states": list(map(trainer.strategy.optimizer_state, trainer.optimizers)),
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "callbacks": {},
            "hyper_parameters": dict(self._module.hparams),
        }

    def _run_hooks(self, hook: str, checkpoint: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:
            getattr(callback, hook)(self._trainer, self._module, checkpoint)
        getattr(self._module, hook)(checkpoint)

    def _from_hooks(self) -> dict[str, Any]:
        """The entries that on_save_checkpoint adds or changes."""
        owners = [self._module, *self._trainer.callbacks]
        if not any(self._library.overrides(each, "on_save_checkpoint") for each in owners):
            return {}
        checkpoint = self._checkpoint()
        before = {k: v.copy() if isinstance(v, dict) else v for k, v in checkpoint.items()}
        self._run_hooks("on_save_checkpoint", checkpoint)
        return {
            k: v for k, v in checkpoint.items() if k not in before or not _is_same(before[k], v)
        }
