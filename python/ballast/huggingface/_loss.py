"""One micro-batch's loss, weighted so that a step's is the mean over all its tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import find_batch_size

from ballast._passes import Loss
from ballast.huggingface._side_effects import Effects, SideEffects

_IGNORED = -100


class Output(NamedTuple):
    effects: Effects
    flos: float
    input_tokens: int


def compute(
    trainer: Trainer, side_effects: SideEffects, batch: Any
) -> tuple[torch.Tensor | Loss, Output]:
    """In place of Trainer.training_step, less its backward pass.

    The step's count of tokens is not known yet. So compute_loss is given this micro-batch's, and
    the engine weights the means. That is also right for a term that the count does not divide.
    """
    items = trainer._get_num_items_in_batch([batch], trainer.args.device)
    weight = _weight(trainer, batch, items)
    with side_effects.recording() as effects, trainer.compute_loss_context_manager():
        loss = trainer.compute_loss(
            trainer.model,
            trainer._prepare_inputs(batch),
            num_items_in_batch=None if items is None else torch.as_tensor(items).clamp(min=1),
        )
    effects.weight = float((find_batch_size(batch) or 1) if weight is None else weight)
    output = Output(effects, trainer.floating_point_ops(batch), _input_tokens(trainer, batch))
    if weight is None:
        return loss, output
    # The mean over no tokens may be NaN.
    mean = torch.where(weight > 0, loss.to(torch.promote_types(loss.dtype, torch.float32)), 0)
    return Loss(mean * weight, weight), output


def _weight(trainer: Trainer, batch: Any, items: Any) -> torch.Tensor | None:
    """What the loss is a mean over. None for the samples."""
    config = getattr(trainer.model, "config", None)
    if trainer.loss_is_scaled_for_ga is False or hasattr(config, "ctc_loss_reduction"):
        return None
    if items is not None:
        return torch.as_tensor(items, device=trainer.args.device)
    # A model that takes no count still averages over its labels.
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return None
    return (labels[..., 1:] if _shifts_labels(trainer) else labels).ne(_IGNORED).sum()


def _shifts_labels(trainer: Trainer) -> bool:
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    causal = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return bool(trainer._loss_shifts_labels or causal)


def _input_tokens(trainer: Trainer, batch: Any) -> int:
    before = trainer.state.num_input_tokens_seen
    trainer._track_num_input_tokens(batch)
    count, trainer.state.num_input_tokens_seen = trainer.state.num_input_tokens_seen, before
    return int(count - before)
