"""Refuses a trainer whose class or methods Ballast's loop could not honour."""

import transformers
from transformers import Trainer

from ballast._errors import PermanentError

_OWN_LOOP = "A loop of your own, with ballast.init, can do all that it does"

# A release may move any of these.
_PRIVATE = {
    "Trainer": """_clip_grad_norm _created_lr_scheduler
        _evaluate _finalize_training _get_grad_norm _get_learning_rate
        _get_num_items_in_batch _init_training_state _inner_training_loop _loss_shifts_labels
        _maybe_log_save_evaluate _prepare_for_training _prepare_inputs _save_checkpoint
        _save_optimizer_and_scheduler _track_num_input_tokens _train_batch_size
        loss_is_scaled_for_ga""",
    "TrainingArguments": "_n_gpu distributed_state",
    "Accelerator": "_dataloaders _models native_amp scaler",
    "TRL's trainer": "_metrics _total_train_tokens",
}
# Ballast's loop takes their place.
_REPLACED = [
    "training_step",
    "get_batch_samples",
    "get_total_train_batch_size",
    "set_initial_training_values",
    "_inner_training_loop",
    "_run_epoch",
]
# Their training_step adds only activation offloading, which is refused as an argument.
_SERVED_OF_TRL = {"SFTTrainer", "DPOTrainer"}


def _is_trls(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "trl"


def is_from_trl(trainer: Trainer) -> bool:
    return any(map(_is_trls, type(trainer).__mro__))


def check(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise PermanentError(
            f"ballast.huggingface.train takes a transformers.Trainer, not {type(trainer).__name__}"
        )
    _check_class(type(trainer))
    _check_private_names(trainer)
    _check_overrides(trainer)
    _check_launch(trainer)


def _check_class(kind: type) -> None:
    for each in filter(_is_trls, kind.__mro__):
        if each.__name__ not in {*_SERVED_OF_TRL, "_BaseTrainer"}:
            raise PermanentError(
                f"TRL's {each.__name__} is refused: only SFTTrainer and DPOTrainer are served, "
                f"and no trainer with generation inside a step. {_OWN_LOOP}"
            )


def _check_private_names(trainer: Trainer) -> None:
    owners = {
        "Trainer": trainer,
        "TrainingArguments": trainer.args,
        "Accelerator": trainer.accelerator,
    } | ({"TRL's trainer": trainer} if is_from_trl(trainer) else {})
    for label, owner in owners.items():
        for name in _PRIVATE[label].split():
            if not hasattr(owner, name):
                raise PermanentError(
                    f"{label} has no {name}, which Ballast needs. This is transformers "
                    f"{transformers.__version__}; docs/huggingface.md has the versions tested"
                )


def _check_overrides(trainer: Trainer) -> None:
    kinds = type(trainer).__mro__
    own = [each for each in kinds[: kinds.index(Trainer)] if not _is_trls(each)]
    for name in _REPLACED:
        if any(name in vars(each) for each in (trainer, *own)):
            raise PermanentError(
                f"{type(trainer).__name__} overrides {name}, which Ballast's loop does not call. "
                f"Move the change into compute_loss or a callback. {_OWN_LOOP}"
            )


def _check_launch(trainer: Trainer) -> None:
    """Accelerate also takes these from the environment."""
    accelerator = trainer.accelerator
    for wrong, what in [
        (trainer.is_deepspeed_enabled, "DeepSpeed"),
        (trainer.is_fsdp_enabled, "FSDP"),
        (accelerator.num_processes > 1, "a launch by torchrun or accelerate"),
        (accelerator.mixed_precision == "fp8", "mixed precision in fp8"),
    ]:
        if wrong:
            raise PermanentError(
                f"{what} is refused: Ballast starts the workers, and each trains the whole model. "
                "To keep it, call trainer.train() and give the job `launch: torchrun`"
            )
