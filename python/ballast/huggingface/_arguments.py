"""What becomes of each of the libraries' arguments. docs/huggingface.md has the same lists."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainingArguments

from ballast._errors import PermanentError


def _each(reasons: dict[str, str]) -> dict[str, str]:
    return {name: reason for names, reason in reasons.items() for name in names.split()}


_OF_TRANSFORMERS = """
    output_dir per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps
    seed learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim_args weight_decay
    adam_beta1 adam_beta2 adam_epsilon optim_target_modules max_grad_norm label_smoothing_factor
    bf16 fp16 tf32 bf16_full_eval fp16_full_eval full_determinism use_cpu use_cache
    torch_compile torch_compile_backend torch_compile_mode
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs neftune_noise_alpha torch_empty_cache_steps skip_memory_metrics
    logging_strategy logging_steps logging_first_step logging_nan_inf_filter log_level disable_tqdm
    include_num_input_tokens_seen report_to run_name project trackio_space_id trackio_bucket_id
    trackio_static_space_id
    eval_strategy eval_steps eval_delay eval_on_start per_device_eval_batch_size
    prediction_loss_only eval_do_concat_batches include_for_metrics batch_eval_metrics
    save_strategy save_steps save_only_model save_total_limit load_best_model_at_end
    metric_for_best_model greater_is_better
    dataloader_drop_last dataloader_num_workers remove_unused_columns label_names
    predict_with_generate generation_max_length generation_num_beams generation_config
"""
_OF_TRL = """
    model_init_kwargs trust_remote_code router_aux_loss_coef chat_template_path dataset_text_field
    dataset_kwargs dataset_num_proc eos_token pad_token max_length truncation_mode shuffle_dataset
    packing packing_strategy eval_packing padding_free pad_to_multiple_of completion_only_loss
    assistant_only_loss loss_type loss_weights disable_dropout precompute_ref_log_probs
    precompute_ref_batch_size ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing
    beta use_weighting discopop_tau sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
"""
HONOURED = frozenset((_OF_TRANSFORMERS + _OF_TRL).split())

_PLAIN_SCRIPT = "To keep it, call trainer.train() and give the job `launch: torchrun`"

# Unless they have their defaults.
REFUSED = _each(
    {
        "deepspeed fsdp fsdp_config parallelism_config": (
            f"each of Ballast's workers trains the whole model. {_PLAIN_SCRIPT}"
        ),
        "use_liger_kernel liger_kernel_config": (
            "PyTorch cannot tell whether those kernels are deterministic"
        ),
        "auto_find_batch_size": (
            "the batch would follow the device. Set training.on_out_of_memory to adapt"
        ),
        "activation_offloading": "Ballast offloads activations by itself when memory runs out",
        "average_tokens_across_devices": "the loss is always the mean over all of a step's tokens",
        "ddp_broadcast_buffers": "replica 0's buffers are always everyone's after a step",
        "save_on_each_node": "only the main worker writes output_dir",
        "enable_jit_checkpoint": "Ballast saves by itself before a job is paused or preempted",
        "push_to_hub": "call trainer.push_to_hub() after training, where args.should_save",
        "debug": "its hooks count the batches that one worker has seen",
    }
)

# Some of their values are refused. Each function says whether this one is.
PARTLY_REFUSED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "optim": (
        lambda args: args.optim.endswith(("lomo", "_layerwise")),
        "it updates the weights during the backward pass, before the gradients are summed",
    ),
    "train_sampling_strategy": (
        lambda args: args.train_sampling_strategy not in ("random", "sequential"),
        "use random or sequential, or give `batches` to a loop of your own",
    ),
    "data_seed": (
        lambda args: args.data_seed not in (None, args.seed),
        "a job has one seed, for the sample order too. Make it equal to `seed`",
    ),
    "accelerator_config": (
        lambda args: bool(args.accelerator_config.split_batches),
        "in place of its split_batches, set training.global_batch",
    ),
}

WITHOUT_EFFECT = _each(
    {
        """ddp_find_unused_parameters ddp_bucket_cap_mb ddp_static_graph ddp_backend ddp_timeout
        local_rank""": "Ballast sums the gradients, and there is no DDP",
        """dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order""": (
            "Ballast's loaders make the batches, always in order"
        ),
        "eval_accumulation_steps eval_use_gather_object": (
            "each batch's predictions go to every worker's host memory"
        ),
        "log_on_each_node log_level_replica": "only the main worker reports",
        "ignore_data_skip restore_callback_states_from_checkpoint": (
            "a job always resumes with its place in the data and its callbacks' state"
        ),
        """length_column_name hub_token hub_private_repo hub_model_id hub_strategy hub_always_push
        hub_revision""": "they configure a refused setting",
        "do_train do_eval do_predict resume_from_checkpoint sortish_sampler": (
            "Trainer.train does not read them either"
        ),
    }
)

# The arguments of Trainer.train.
HONOURED_IN_CALL = {"ignore_keys_for_eval"}
REFUSED_IN_CALL = {
    "resume_from_checkpoint": (
        "a job resumes by itself, from Ballast's checkpoints. To start from a Trainer's "
        "checkpoint folder, set training.init_from"
    ),
    "trial": "submit a job for each trial",
}


def _library_fields(kind: type) -> Iterator[dataclasses.Field[Any]]:
    """Each with the default that the library gives it. A subclass's own fields are left out."""
    seen: set[str] = set()
    for each in kind.__mro__:
        if each.__module__.partition(".")[0] in ("transformers", "trl"):
            fields = [field for field in dataclasses.fields(each) if field.name not in seen]
            seen.update(field.name for field in fields)
            yield from fields


def _is_set(args: TrainingArguments, field: dataclasses.Field[Any]) -> bool:
    factory = field.default_factory
    default = field.default if factory is dataclasses.MISSING else factory()
    value = getattr(args, field.name)
    # TrainingArguments turns some empty defaults into other empty values.
    return bool(value != default and (value is False or value or default))


def _objection(args: TrainingArguments, field: dataclasses.Field[Any]) -> str | None:
    name = field.name
    if name in PARTLY_REFUSED:
        is_refused, reason = PARTLY_REFUSED[name]
        return reason if is_refused(args) else None
    if name in HONOURED or name in WITHOUT_EFFECT or not _is_set(args, field):
        return None
    return REFUSED.get(name, "it is newer than this Ballast, which cannot tell what it would do")


def check(args: TrainingArguments) -> None:
    refusals = [
        f"{field.name}={getattr(args, field.name)!r} is refused: {reason}"
        for field in _library_fields(type(args))
        if (reason := _objection(args, field))
    ]
    if refusals:
        raise PermanentError(". ".join(refusals))


def check_call(**given: Any) -> None:
    for name, value in given.items():
        if value is not None and value is not False:
            raise PermanentError(f"{name} is refused: {REFUSED_IN_CALL[name]}")
