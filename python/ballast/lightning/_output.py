"""Loggers, progress bars and the job's metrics. Only the main worker writes, whichever that is."""

import csv
from typing import Any

import torch

from ballast import _torch_setup
from ballast._run import Step
from ballast.lightning._library import Library
from ballast.lightning._prepare import job_id

_BALLASTS_OWN = {"loss", "lr", "grad_norm", "loss_scale", "step", "time", "workers"}


class _NotingDict(dict[str, torch.Tensor]):
    """Remembers what `update` has set."""

    def __init__(self, values: dict[str, torch.Tensor]) -> None:
        super().__init__(values)
        self.recent: dict[str, torch.Tensor] = {}

    def update(self, values: Any) -> None:  # type: ignore[override]
        super().update(values)
        self.recent.update(values)


def _take_over_file(writer: Any) -> None:
    """In place of CSVLogger's check, which deletes the file."""
    if writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])


class Output:
    def __init__(self, library: Library, trainer: Any) -> None:
        self._library, self._trainer = library, trainer
        kinds = library.pl.loggers
        self._tables = [each for each in trainer.loggers if isinstance(each, kinds.CSVLogger)]
        self._boards = [x for x in trainer.loggers if isinstance(x, kinds.TensorBoardLogger)]
        for logger in self._tables + self._boards:
            # Each worker would count the folders at another time. Lightning does this under Slurm.
            if logger._version is None and job_id():
                logger._version = job_id()
        bar = trainer.progress_bar_callback
        is_switchable = hasattr(bar, "_enabled") and bar.is_enabled
        self._bar = bar if is_switchable else None

    def open_loggers(self) -> None:
        """Also when another worker has become the main one."""
        pl, strategy = self._library.pl, self._trainer.strategy
        pl.utilities.rank_zero_only.rank = strategy.global_rank
        if job_id():
            writer = pl.loggers.csv_logs.ExperimentWriter
            with _torch_setup.replacing(writer, "_check_log_dir_exists", _take_over_file):
                for logger in self._tables:
                    logger._experiment = None
                    _ = logger.experiment
        for logger in self._trainer.loggers:
            getattr(logger, "experiment", None)

    def start(self, in_epoch: bool) -> None:
        """Once the job's state is there, which may name other folders."""
        trainer, connector = self._trainer, self._trainer._logger_connector
        if any(each._experiment is None for each in self._tables):
            self.open_loggers()
        self._logged = connector._logged_metrics = _NotingDict(connector._logged_metrics)
        if in_epoch and self._bar is not None:
            self._bar.on_train_epoch_start(trainer, trainer.lightning_module)

    def begin_step(self, in_epoch: bool) -> None:
        self._logged.recent.clear()
        trainer, bar = self._trainer, self._bar
        if bar is not None and trainer.is_global_zero and not bar.is_enabled:
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            if in_epoch:
                bar.on_train_epoch_start(trainer, trainer.lightning_module)

    def end_step(self, step: Step) -> None:
        recent = self._logged.recent.items()
        step.log(
            {f"logged_{k}" if k in _BALLASTS_OWN else k: v for k, v in recent if v.numel() == 1}
        )
        # The process may exit after any step.
        if self._trainer.is_global_zero:
            for logger in self._tables:
                logger.save()
            for logger in self._boards:
                logger.experiment.flush()
