"""Refuses a Trainer, a module or a callback that cannot keep the promises."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ballast.lightning import _support
from ballast.lightning._library import Library
from ballast.lightning._strategy import WorkerStrategy
from ballast.lightning._support import refuse

PRECISIONS = {
    "32-true": "float32",
    "64-true": "float64",
    "bf16-mixed": "bfloat16",
    "16-mixed": "float16",
}


def check_trainer(library: Library, trainer: Any, training: Mapping[str, Any]) -> None:
    _check_strategy(library, trainer.strategy)
    _check_plugins(library, trainer)
    is_set = {
        "benchmark": torch.backends.cudnn.benchmark and training.get("deterministic", True),
        "model_registry": trainer._model_registry,
        "overfit_batches": trainer.overfit_batches,
        "profiler": not isinstance(trainer.profiler, library.pl.profilers.PassThroughProfiler),
        "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
    }
    for name, advice in _support.TRAINER.refused.items():
        if is_set[name]:
            refuse(f"Trainer({name}=...)", advice)
    if trainer._val_check_time_interval is not None:
        refuse("a time as val_check_interval", "The result would follow the clock. Count batches")
    for name in ("max_epochs", "max_steps", "limit_train_batches"):
        if getattr(trainer, name) == 0:
            refuse(f"Trainer({name}=0)", "A job takes at least one step")
    if trainer.global_step > 0:
        refuse("a Trainer that has trained already", "Make a new one for each job")


def _check_strategy(library: Library, strategy: Any) -> None:
    strategies = library.pl.strategies
    plain = type(strategy) in (strategies.SingleDeviceStrategy, strategies.DDPStrategy)
    if not plain and not isinstance(strategy, WorkerStrategy):
        refuse(
            f"the strategy {type(strategy).__name__}",
            "Ballast spreads the work itself. Use strategy='auto' or 'ddp'",
        )
    for name in ("ddp_comm_hook", "model_averaging_period"):
        if getattr(strategy, f"_{name}", None) is not None:
            refuse(f"DDPStrategy({name}=...)", "Ballast sums the gradients itself. Take it out")


def _check_plugins(library: Library, trainer: Any) -> None:
    plugins, precision = library.pl.plugins, trainer.precision_plugin
    if trainer.precision not in PRECISIONS:
        refuse(f"precision={trainer.precision!r}", f"Use one of {', '.join(PRECISIONS)}")
    if type(precision) not in (plugins.Precision, plugins.MixedPrecision, plugins.DoublePrecision):
        refuse(f"the plugin {type(precision).__name__}", "Give Trainer(precision=...)")
    flag = trainer._accelerator_connector._precision_plugin_flag
    if getattr(flag, "scaler", None) is not None:
        refuse("a MixedPrecision plugin with a scaler", "Give Trainer(precision='16-mixed')")
    layers = trainer._accelerator_connector._layer_sync
    if layers is not None and type(layers) is not plugins.TorchSyncBatchNorm:
        refuse(f"the plugin {type(layers).__name__}", "Ballast synchronises BatchNorm itself")
    if isinstance(trainer.strategy.checkpoint_io, plugins.AsyncCheckpointIO):
        refuse("the plugin AsyncCheckpointIO", "A file could be lost with its worker. Take it out")


def check_module(library: Library, module: Any) -> None:
    if not module.automatic_optimization:
        refuse(
            "manual optimization",
            "Write the loop with ballast.init, which takes any number of optimizers: docs/loop.md",
        )
    for hook, advice in _support.HOOKS.refused.items():
        if library.overrides(module, hook):
            refuse(f"a module with its own `{hook}`", advice)
    for hook in ("training_step", "validation_step"):
        step = getattr(module, hook)
        if callable(step) and "dataloader_iter" in inspect.signature(step).parameters:
            refuse(f"`dataloader_iter` in {hook}", "Ballast deals out the samples. Take `batch`")


def check_callbacks(library: Library, trainer: Any) -> None:
    for callback in trainer.callbacks:
        for name, advice in _support.CALLBACKS.refused.items():
            if isinstance(callback, getattr(library.pl.callbacks, name, ())):
                refuse(f"the callback {name}", advice)
        if getattr(callback, "save_on_exception", False):
            advice = _support.CALLBACKS.refused["OnExceptionCheckpoint"]
            refuse("ModelCheckpoint(save_on_exception=True)", advice)


def check_data_hooks(strategy: WorkerStrategy, loader: Any, replicas: int) -> None:
    """They have run before the job was joined."""
    if "world_size" in strategy.asked and strategy.replicas != replicas:
        refuse(
            f"a data hook that took trainer.world_size to be {strategy.replicas}",
            f"It runs before the job is joined, so give fit replicas={replicas}",
        )
    is_split = strategy.asked >= {"world_size", "global_rank"} and replicas > 1
    if is_split and not isinstance(loader.sampler, torch.utils.data.DistributedSampler):
        refuse(
            "a data hook that splits the data by trainer.global_rank",
            "Give the whole dataset, or a ballast.Stream, which is made for each replica",
        )
