"""Keeps Accelerate from wrapping the model and the optimizer, and from doing mixed precision."""

import contextlib
from collections.abc import Iterable
from typing import Any

from accelerate.utils import DynamoBackend, convert_to_fp32
from torch import nn
from transformers import Trainer

from ballast._errors import PermanentError
from ballast.huggingface._patching import overriding


def preparing_nothing(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    def prepare(*objects: Any, **_: Any) -> Any:
        return objects[0] if len(objects) == 1 else objects

    return overriding(trainer.accelerator, "prepare", prepare)


def compile_model(trainer: Trainer, stack: contextlib.ExitStack) -> None:
    """Where Accelerate would wrap the model for `torch_compile`, this compiles it in place."""
    plugin = trainer.accelerator.state.dynamo_plugin
    if plugin.backend == DynamoBackend.NO:
        return
    if plugin.use_regional_compilation:
        raise PermanentError(
            "Accelerate's regional compilation is refused. Call .compile() on each of the model's "
            "blocks, and leave torch_compile out"
        )
    stack.enter_context(overriding(trainer.model, "_compiled_call_impl", None))
    trainer.model.compile(**plugin.to_kwargs())


def leave_precision_to_engine(
    trainer: Trainer, modules: Iterable[nn.Module], mixed: bool, stack: contextlib.ExitStack
) -> None:
    """The stack undoes it, so that the trainer evaluates as usual afterwards."""
    accelerator = trainer.accelerator
    stack.enter_context(overriding(accelerator, "native_amp", False))
    stack.enter_context(overriding(accelerator, "scaler", None))
    # An evaluation prepares the model if this is empty.
    stack.enter_context(overriding(accelerator, "_models", [trainer.model]))
    for module in modules:
        # DPO's reference model has been prepared, and so has a model that was evaluated.
        plain = vars(module).get("_original_forward")
        if plain is not None:
            stack.enter_context(overriding(module, "forward", plain))
        if mixed and (plain is not None or module is trainer.model):
            # A compute_loss is written for the float32 outputs that Accelerate would give it.
            stack.enter_context(module.register_forward_hook(_widen_outputs))


def _widen_outputs(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return convert_to_fp32(outputs)
