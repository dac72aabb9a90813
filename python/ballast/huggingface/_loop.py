"""The Trainer's loop, in the same order and with the same events, over Ballast's steps."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers import Trainer, optimization
from transformers.trainer_utils import TrainOutput

from ballast import _modes
from ballast._errors import PermanentError
from ballast._framework import FrameworkRun
from ballast._passes import Loss
from ballast._run import Step
from ballast.huggingface import _accelerate, _loaders, _loss, _metrics, _saving
from ballast.huggingface._evaluation import Evaluation
from ballast.huggingface._main_worker import MainWorker
from ballast.huggingface._side_effects import SideEffects
from ballast.huggingface._state import SharedState, modules_of


def _follow_new_length(scheduler: LambdaLR) -> None:
    """A job that was extended has saved the rate of its old schedule, which may have reached 0."""
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    rates = [base * factor(scheduler.last_epoch) for base, factor in pairs]
    if rates != scheduler.get_last_lr():
        scheduler.load_state_dict(scheduler.state_dict() | {"_last_lr": rates})
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        run: FrameworkRun,
        loader: Any,
        ignore_keys: list[str] | None,
        stack: contextlib.ExitStack,
    ) -> None:
        """Goes as far as on_train_begin. The stack undoes what this puts on the trainer."""
        self._trainer, self._run, self._ignore_keys = trainer, run, ignore_keys
        self._steps = _loaders.steps(run, loader)
        self._epoch_samples = _loaders.epoch_samples(run, loader)
        self._main = MainWorker(trainer, run)
        self._prepare(loader)
        mixed = run.settings.precision in ("bfloat16", "float16")
        _accelerate.leave_precision_to_engine(trainer, modules_of(trainer).values(), mixed, stack)
        _accelerate.compile_model(trainer, stack)
        self._tell("on_train_begin")

        self.shared = SharedState(trainer, run, self._main)
        self._side_effects = SideEffects(trainer)
        stack.enter_context(Evaluation(trainer, run, self._main, self._side_effects).shared())
        stack.enter_context(_saving.checkpoints_by_main_worker(trainer, run, self.shared))
        run.track(
            **modules_of(trainer),
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            trainer=self.shared,
        )
        run.keep_for_each_replica(self._side_effects.attributes)
        run.warm_up_if_compiled(self._warming_up)

    @contextlib.contextmanager
    def _warming_up(self) -> Iterator[Callable[[Any], torch.Tensor | Loss]]:
        with _modes.training([self._trainer.model]):
            yield lambda batch: _loss.compute(self._trainer, self._side_effects, batch)[0]

    def _prepare(self, loader: Any) -> None:
        trainer, total = self._trainer, self._run.total_steps
        per_epoch, epochs = total, sys.maxsize
        if self._epoch_samples is not None:
            per_epoch = math.ceil(self._epoch_samples / self._run.settings.global_batch)
            epochs = math.ceil(total / per_epoch)
        trainer._init_training_state(total, per_epoch, epochs, None, None)
        with _accelerate.preparing_nothing(trainer):
            model, _ = trainer._prepare_for_training(total, loader, None)
        if model is not trainer.model:
            raise PermanentError(
                f"the trainer wraps its model in a {type(model).__name__}, which is refused: "
                "Ballast does the work of such a wrapper"
            )
        trainer._initial_global_step = trainer._initial_num_input_tokens_seen = 0
        trainer._globalstep_last_logged, trainer._total_loss_scalar = 0, 0.0
        trainer._tr_loss = torch.zeros((), dtype=torch.float64, device="cpu")
        # The engine weights the passes, so a loss is not to be divided among them.
        trainer.current_gradient_accumulation_steps = 1
        model.zero_grad()

    def train(self) -> TrainOutput:
        trainer, run = self._trainer, self._run
        for step in self._steps:
            self._main.follow()
            self._begin(step)
            self._backward(step)
            self._end(step, *self._update(step))
            _metrics.record(step, self.shared.take_logs())
            # At its last step the job ends by itself, and can then be extended.
            if trainer.control.should_training_stop and step.number + 1 < run.total_steps:
                run.finish()
                break
        self._main.follow()
        _saving.check_best_model(trainer)
        samples = run.settings.steps * run.settings.global_batch
        if not samples and self._epoch_samples:
            samples = round(run.settings.epochs * self._epoch_samples)
        return trainer._finalize_training(None, samples, self.shared.start_time)

    def _tell(self, event: str) -> None:
        trainer = self._trainer
        handle = getattr(trainer.callback_handler, event)
        trainer.control = handle(trainer.args, trainer.state, trainer.control)

    def _begin(self, step: Step) -> None:
        trainer = self._trainer
        if trainer._created_lr_scheduler and type(trainer.lr_scheduler) is LambdaLR:
            _follow_new_length(trainer.lr_scheduler)
        # Inside the step, so that the workers share it and one that joins later does not repeat it.
        if step.number == 0 and trainer.args.eval_on_start:
            trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)
        if step.index == 0:
            self._tell("on_epoch_begin")
        self._tell("on_step_begin")
        trainer.model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()

    def _backward(self, step: Step) -> None:
        trainer, state = self._trainer, self._trainer.state
        result = self._run.backward(
            step, functools.partial(_loss.compute, trainer, self._side_effects)
        )
        self._main.follow()
        self._side_effects.apply([each.effects for each in result.outputs])
        trainer.current_flos += float(sum(each.flos for each in result.outputs))
        state.num_input_tokens_seen += sum(each.input_tokens for each in result.outputs)
        if math.isfinite(result.loss) or not trainer.args.logging_nan_inf_filter:
            trainer._tr_loss += result.loss
        else:
            # The mean of the steps since the last log stands in for it.
            trainer._tr_loss += trainer._tr_loss / (
                1 + step.number - trainer._globalstep_last_logged
            )
        if (every := trainer.args.torch_empty_cache_steps) and step.number % every == 0:
            clear_device_cache()
        for _ in range(min(self._run.settings.accumulation, self._passes_in(step.samples)) - 1):
            self._tell("on_substep_end")

    def _update(self, step: Step) -> tuple[float, float]:
        """Returns the gradient's norm, and the learning rate that was used."""
        trainer, model = self._trainer, self._trainer.model
        norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        norm = trainer._get_grad_norm(model, grad_norm=norm)
        self._tell("on_pre_optimizer_step")
        if not step.skipped:
            trainer.optimizer.step()
        self._tell("on_optimizer_step")
        rate = trainer._get_learning_rate()
        follows_metric = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | optimization.GreedyLR)
        if not step.skipped and not follows_metric:
            trainer.lr_scheduler.step()
        model.zero_grad()
        return math.nan if step.skipped else float(norm), rate

    def _end(self, step: Step, norm: float, rate: float) -> None:
        trainer = self._trainer
        trainer.state.global_step = step.number + 1
        trainer.state.epoch = step.epoch + self._share_of_epoch(step)
        self._log_save_evaluate_after("on_step_end", step, norm, rate)
        if step.ends_epoch or trainer.control.should_training_stop:
            self._log_save_evaluate_after("on_epoch_end", step, norm, rate)
        elif trainer.control.should_epoch_stop:
            raise PermanentError(
                "a callback set should_epoch_stop, which is refused: the job's steps were dealt "
                "out for whole epochs. It may set should_training_stop"
            )

    def _log_save_evaluate_after(self, event: str, step: Step, norm: float, rate: float) -> None:
        trainer = self._trainer
        self._tell(event)
        self.shared.agree()
        control = trainer.control
        is_due = control.should_log or control.should_evaluate or control.should_save
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            norm,
            trainer.model,
            None,
            step.epoch,
            self._ignore_keys,
            self.shared.start_time,
            learning_rate=rate,
        )
        if is_due:
            self.shared.agree()

    def _passes_in(self, samples: int) -> int:
        return math.ceil(samples / _loaders.micro_batch(self._run))

    def _share_of_epoch(self, step: Step) -> float:
        """A Trainer counts it in passes, and takes a stream's epoch to be max_steps long."""
        if self._epoch_samples is None:
            return float((step.index + 1) / self._run.total_steps)
        passes = (step.index + 1) * self._run.settings.accumulation
        return 1.0 if step.ends_epoch else float(passes / self._passes_in(self._epoch_samples))
