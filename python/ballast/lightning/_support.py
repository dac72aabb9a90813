"""What becomes of each of Lightning's arguments, hooks and callbacks.

A test compares these tables with the library, so a new name cannot be ignored. An honoured
argument may still have values that are refused; _checks.py and _loaders.py have those.
"""

from typing import NamedTuple, NoReturn

from ballast._errors import PermanentError
from ballast.lightning._library import CALLER


def refuse(what: str, advice: str) -> NoReturn:
    raise PermanentError(f"{CALLER} refuses {what}. {advice}")


class Support(NamedTuple):
    honoured: list[str]
    refused: dict[str, str]
    """Unless it is left at its default. The text says what to do."""
    no_effect: dict[str, str]
    """The text says why."""


_AFTERWARDS = "It is for trainer.test, validate or predict, which are Lightning's own"
_LOADING = "Ballast's processes load the samples, and how they do cannot change the result"
_RESUMING = (
    "A job resumes by itself. To start from a Lightning checkpoint, give init_from={'path': FILE}"
)
_ONE_BATCH_SIZE = "A job has one global batch. Choose it beforehand"
_ON_EXCEPTION = "The job has checkpoints of its own, and goes on from them"

TRAINER = Support(
    honoured=[
        "accumulate_grad_batches",
        "barebones",
        "callbacks",
        "check_val_every_n_epoch",
        "default_root_dir",
        "detect_anomaly",
        "enable_autolog_hparams",
        "enable_checkpointing",
        "enable_model_summary",
        "enable_progress_bar",
        "fast_dev_run",
        "gradient_clip_algorithm",
        "gradient_clip_val",
        "limit_train_batches",
        "limit_val_batches",
        "log_every_n_steps",
        "logger",
        "max_epochs",
        "max_steps",
        "max_time",
        "min_epochs",
        "min_steps",
        "num_sanity_val_steps",
        "plugins",
        "precision",
        "strategy",
        "use_distributed_sampler",
        "val_check_interval",
    ],
    refused={
        "benchmark": "It picks kernels by the clock. Take it out, or give deterministic=False",
        "model_registry": "Upload the checkpoint after training",
        "overfit_batches": "Use limit_train_batches and limit_val_batches, without shuffling",
        "profiler": "Profile with trainer.fit. `ballast metrics` has each step's time",
        "reload_dataloaders_every_n_epochs": (
            "A job has one dataset. Let that ask ballast.context().epoch"
        ),
    },
    no_effect={
        "accelerator": "The job's `device` says where it runs",
        "deterministic": "The job's `deterministic` picks the kernels, and it is on by default",
        "devices": "The job's `replicas` take their place",
        "inference_mode": _AFTERWARDS,
        "limit_predict_batches": _AFTERWARDS,
        "limit_test_batches": _AFTERWARDS,
        "num_nodes": "The job's `replicas` take their place",
        "sync_batchnorm": "BatchNorm spans the job's `batch_norm_group`, by default all replicas",
    },
)

FIT = Support(
    honoured=["model", "train_dataloaders", "val_dataloaders", "datamodule"],
    refused={"ckpt_path": _RESUMING, "weights_only": _RESUMING},
    no_effect={},
)

LOADER = Support(
    honoured=[
        "batch_size",
        "collate_fn",
        "dataset",
        "drop_last",
        "num_workers",
        "sampler",
        "shuffle",
    ],
    refused={
        "batch_sampler": "Give batch_size",
        "worker_init_fn": "Ballast seeds each sample. Let the dataset open its files on first use",
    },
    no_effect={"generator": "The job's `seed` gives the order"}
    | dict.fromkeys(
        [
            "in_order",
            "multiprocessing_context",
            "persistent_workers",
            "pin_memory",
            "pin_memory_device",
            "prefetch_factor",
            "timeout",
        ],
        _LOADING,
    ),
)

# In training_step and validation_step. In a hook, all workers have the same value to log.
LOG = Support(
    honoured=[
        "add_dataloader_idx",
        "batch_size",
        "logger",
        "metric_attribute",
        "name",
        "on_epoch",
        "on_step",
        "prog_bar",
        "reduce_fx",
        "value",
    ],
    refused={
        "enable_graph": "A logged value goes to other workers, and its graph cannot",
        "rank_zero_only": "Log on every replica, or in a hook",
        "sync_dist_group": "A value is merged over all replicas",
    },
    no_effect={"sync_dist": "A value is always merged over all replicas"},
)

# Of a LightningModule, a LightningDataModule or a Callback.
HOOKS = Support(
    honoured=[
        "configure_callbacks",
        "configure_gradient_clipping",
        "configure_model",
        "configure_optimizers",
        "configure_sharded_model",
        "load_state_dict",
        "lr_scheduler_step",
        "on_after_backward",
        "on_after_batch_transfer",
        "on_before_backward",
        "on_before_batch_transfer",
        "on_before_optimizer_step",
        "on_before_zero_grad",
        "on_exception",
        "on_fit_end",
        "on_fit_start",
        "on_load_checkpoint",
        "on_sanity_check_end",
        "on_sanity_check_start",
        "on_save_checkpoint",
        "on_train_batch_end",
        "on_train_batch_start",
        "on_train_end",
        "on_train_epoch_end",
        "on_train_epoch_start",
        "on_train_start",
        "on_validation_batch_end",
        "on_validation_batch_start",
        "on_validation_end",
        "on_validation_epoch_end",
        "on_validation_epoch_start",
        "on_validation_model_eval",
        "on_validation_model_train",
        "on_validation_model_zero_grad",
        "on_validation_start",
        "optimizer_step",
        "optimizer_zero_grad",
        "prepare_data",
        "setup",
        "state_dict",
        "teardown",
        "train_dataloader",
        "training_step",
        "transfer_batch_to_device",
        "val_dataloader",
        "validation_step",
    ],
    refused={"backward": "Ballast runs the backward pass. Use on_after_backward, or ballast.init"},
    no_effect=dict.fromkeys(
        [
            "on_predict_batch_end",
            "on_predict_batch_start",
            "on_predict_end",
            "on_predict_epoch_end",
            "on_predict_epoch_start",
            "on_predict_model_eval",
            "on_predict_start",
            "on_test_batch_end",
            "on_test_batch_start",
            "on_test_end",
            "on_test_epoch_end",
            "on_test_epoch_start",
            "on_test_model_eval",
            "on_test_model_train",
            "on_test_start",
            "predict_dataloader",
            "predict_step",
            "test_dataloader",
            "test_step",
        ],
        _AFTERWARDS,
    ),
)

CALLBACKS = Support(
    honoured=[
        "BackboneFinetuning",
        "BaseFinetuning",
        "Callback",
        "Checkpoint",
        "DeviceStatsMonitor",
        "EMAWeightAveraging",
        "EarlyStopping",
        "LambdaCallback",
        "LearningRateMonitor",
        "ModelCheckpoint",
        "ModelSummary",
        "ProgressBar",
        "RichModelSummary",
        "RichProgressBar",
        "TQDMProgressBar",
        "Timer",
        "WeightAveraging",
    ],
    refused={
        "BatchSizeFinder": _ONE_BATCH_SIZE,
        "GradientAccumulationScheduler": _ONE_BATCH_SIZE,
        "LearningRateFinder": "It trains by itself. Find the rate beforehand",
        "ModelPruning": "It replaces parameters, so a new worker's model would not match",
        "OnExceptionCheckpoint": _ON_EXCEPTION,
        "SpikeDetection": "It judges each process's own loss. Watch the job's `loss` instead",
        "StochasticWeightAveraging": "It replaces the scheduler and the loop. Use WeightAveraging",
        "ThroughputMonitor": "It reads each batch. `ballast metrics` has each step's time",
    },
    no_effect={"BasePredictionWriter": _AFTERWARDS},
)
