"""The Lightning that a script uses, and the private names of it that Ballast leans on."""

import functools
import importlib
import inspect
from typing import Any

from ballast._errors import PermanentError

CALLER = "ballast.lightning.fit"
TESTED = "2.6"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# By the attribute of a Trainer that has them.
_TRAINER_NAMES = {
    "": "_detect_anomaly _model_registry _run_sanity_check _teardown _val_check_time_interval",
    "_accelerator_connector": "strategy use_distributed_sampler _layer_sync _precision_plugin_flag",
    "_callback_connector": "_attach_model_callbacks _attach_model_logging_functions",
    "_data_connector": "attach_data prepare_data",
    "_logger_connector": "_callback_metrics _current_fx _first_loop_iter _logged_metrics "
    "_progress_bar_metrics reset_metrics reset_results",
    "fit_loop": "_data_source.dataloader done epoch_progress on_advance_end on_advance_start "
    "on_iteration_done on_run_end on_run_start reset setup_data",
    "fit_loop.epoch_loop": "_results.batch_size advance automatic_optimization batch_progress done "
    "manual_optimization on_advance_end reset",
    "fit_loop.epoch_loop.val_loop": "_data_source _has_run _results _seen_batches_per_dataloader "
    "max_batches",
}
_PACKAGE_NAMES = {
    "core.module": "LightningModule._on_before_batch_transfer "
    "LightningModule._apply_batch_transfer_handler",
    "core.optimizer": "_MockOptimizer",
    "loggers.csv_logs": "ExperimentWriter._check_log_dir_exists",
    "loggers.utilities": "_log_hyperparams",
    "loops.utilities": "_parse_loop_limits",
    "trainer.call": "_call_callback_hooks _call_configure_model _call_lightning_datamodule_hook "
    "_call_lightning_module_hook _call_teardown_hook _interrupt",
    "trainer.configuration_validator": "_verify_loop_configurations",
    "utilities.compile": "_maybe_unwrap_optimized",
}


class Library:
    """`lightning.pytorch` and `pytorch_lightning` are two copies, whose classes do not mix."""

    def __init__(self, trainer: Any) -> None:
        homes = {each.__module__ for each in type(trainer).__mro__}
        found = [each for each in _PACKAGES if f"{each}.trainer.trainer" in homes]
        if not found:
            raise PermanentError(
                f"{CALLER} takes a Lightning Trainer first, not a {type(trainer).__name__}"
            )
        self.pl: Any = importlib.import_module(found[0])
        for path, names in _TRAINER_NAMES.items():
            for name in names.split():
                self._require(trainer, "Trainer", f"{path}.{name}".lstrip("."))
        for path, names in _PACKAGE_NAMES.items():
            for name in names.split():
                self._require(self.pl, found[0], f"{path}.{name}")
        self.call = self.pl.trainer.call

    def _require(self, owner: object, label: str, name: str) -> None:
        *path, last = name.split(".")
        try:
            # A property is not run.
            inspect.getattr_static(functools.reduce(getattr, path, owner), last)
        except AttributeError:
            raise PermanentError(
                f"Lightning {self.pl.__version__} has no {label}.{name}, which {CALLER} needs. "
                f"Use Lightning {TESTED}"
            ) from None

    def overrides(self, instance: object, hook: str) -> bool:
        return bool(self.pl.utilities.model_helpers.is_overridden(hook, instance))

    def is_builtin(self, instance: object, hook: str) -> bool:
        """Whether the hook is Lightning's own code."""
        home = getattr(getattr(instance, hook), "__module__", None) or ""
        return home.startswith(f"{self.pl.__name__}.")
