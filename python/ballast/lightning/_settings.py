"""Turns the Trainer's settings into the job's, and what the job has decided back."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from ballast import _engine, _generators
from ballast._framework import FrameworkRun
from ballast.lightning._checks import PRECISIONS
from ballast.lightning._library import Library

# A job needs a length, even if only max_time or a callback is to end it.
_ENDLESS_EPOCHS = 1_000_000


def settle_seed(training: Mapping[str, Any]) -> int | None:
    """Returns the script's seed. With none, it seeds, so that all workers draw the same split."""
    if "PL_GLOBAL_SEED" in os.environ:
        return int(os.environ["PL_GLOBAL_SEED"])
    # The one that Torch picks for itself has 64 bits.
    if torch.initial_seed() < 2**32:
        return torch.initial_seed()
    seed = training.get("seed", 0)
    torch.manual_seed(seed)
    _generators.seed(seed)
    return None


def of_trainer(trainer: Any, loader: Any, seed: int | None) -> dict[str, Any]:
    accumulation = trainer.accumulate_grad_batches
    fields = {"replica_batch": loader.batch_size * accumulation}
    if trainer.max_steps != -1:
        fields["steps"] = trainer.max_steps
    else:
        fields["epochs"] = _ENDLESS_EPOCHS if trainer.max_epochs == -1 else trainer.max_epochs
    # A default is left out, so that the spec can set the field without a warning.
    for name, value, default in [
        ("accumulation", accumulation, 1),
        ("precision", PRECISIONS[trainer.precision], "float32"),
        ("seed", seed, None),
    ]:
        if value != default:
            fields[name] = value
    return fields | {"loader_workers": loader.num_workers}


def apply_length(trainer: Any, run: FrameworkRun, own: Mapping[str, Any]) -> None:
    """If the job has another length than the Trainer, that replaces both of its limits."""
    steps, epochs = run.settings.steps, run.settings.epochs
    if steps == own.get("steps") or epochs == own.get("epochs"):
        return
    trainer.fit_loop.max_epochs = -1 if steps else math.ceil(epochs)
    is_in_steps = steps or (epochs % 1 and run.total_steps)
    trainer.fit_loop.epoch_loop.max_steps = run.total_steps if is_in_steps else -1


def precision_plugin(library: Library, run: FrameworkRun, is_training: bool) -> Any:
    """While training, the engine does the autocasting and scales the loss."""
    plugins = library.pl.plugins
    name = next(key for key, value in PRECISIONS.items() if value == run.settings.precision)
    if name == "64-true":
        return plugins.DoublePrecision()
    if name.endswith("mixed") and not is_training:
        return plugins.MixedPrecision(name, run.device.type)
    plugin = plugins.Precision()
    plugin.precision = name
    return plugin


def tell_of_devices(run: FrameworkRun, devices: int) -> None:
    if run.is_main and devices not in (1, run.settings.replicas):
        _engine.warn(
            f"the Trainer has {devices} devices, but the job's batch is that of its "
            f"{run.settings.replicas} replicas. Set `replicas` to {devices} to keep the Trainer's"
        )
