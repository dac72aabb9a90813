"""The loop of ballast.fit."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ballast import _data, _engine, _modes, _module_checks, _passes, _torch_setup, _wrappers
from ballast._errors import PermanentError
from ballast._fit_arguments import Arguments, Metrics
from ballast._loaders import Source
from ballast._modules import MAIN
from ballast._optimization import MAIN_OPTIMIZER, Optimization
from ballast._session import Session


def _taking_metrics(callback: Any) -> Callable[[Metrics], object]:
    if callback is None:
        return lambda _: None
    try:
        inspect.signature(callback).bind({})
    except TypeError:
        return lambda _: callback()
    except ValueError:  # A built-in with no signature.
        pass
    return lambda metrics: callback(metrics)


class FitLoop:
    def __init__(self, session: Session, given: Arguments) -> None:
        given.check_against(session.settings)
        self._session, self._worker, self._given = session, session.worker, given
        self._on_step, self._on_eval = (
            _taking_metrics(given.on_step),
            _taking_metrics(given.on_eval),
        )

        seed = session.settings.seed
        training = _data.training_recipe(given.data, given.collate, given.batches, seed, "fit")
        held_out = [
            session.evaluation_recipes.of(each, given.collate, "fit")
            for each in given.eval_data.values()
        ]
        sources = session.set_data(training, held_out)
        self._held_out = dict(sorted(zip(given.eval_data, sources, strict=True)))
        self.model = self._make_model()
        self._loss = functools.partial(given.loss, self.model)
        session.context.get_model = lambda: self.model
        session.tracked.modules.add(MAIN, self.model)
        session.tracked.objects |= given.state
        session.materialize(session.data, self._loss)
        self._optimizations = self._make_optimizations()

    def run(self) -> None:
        given = self._given
        # Such an optimizer changes the model between its calls.
        restartable = not any(each.needs_closure for each in self._optimizations)
        if self._session.is_worth_warming_up():
            self._session.warm_up(self._loss)
        self._session.start(
            evaluations=True,
            follows=given.scheduler_interval == "eval" or given.on_eval is not None,
            restartable=restartable,
            uniform=restartable and given.on_step is None and given.on_eval is None,
        )
        self._worker.drop_gradients()
        while (stage := self._session.next()) is not None:
            work = self._evaluate if stage.is_evaluation else self._train
            self._worker.attempt(functools.partial(work, stage))
            self._session.sharding.after_attempt()

    def _train(self, step: _engine.StepInfo) -> None:
        self._worker.set_metric("lr", self._update())
        self._worker.drop_gradients()
        self._worker.update_average()
        self._session.context.step, self._session.context.epoch = step.number + 1, step.next_epoch
        if self._given.on_step is None and self._given.scheduler is None:
            return
        with self._callback():
            for each in self._optimizations:
                each.advance(1, step.next_epoch - step.epoch)
            self._on_step(self._worker.metrics())

    def _update(self) -> float:
        """Returns the rate that was used."""
        factor = self._worker.lr_factor()
        if any(each.needs_closure for each in self._optimizations):
            return self._step_optimizers(factor, self._closure)
        applied = self._session.backward(self._loss).applied
        if not self._optimizations:
            return self._worker.step_job_optimizer()
        if not applied:
            return self._optimizations[0].learning_rate() * factor
        return self._step_optimizers(factor)

    def _closure(self) -> torch.Tensor:
        self._worker.drop_gradients()
        return torch.tensor(self._session.backward(self._loss).loss, dtype=torch.float64)

    def _step_optimizers(self, factor: float, *closure: Callable[[], torch.Tensor]) -> float:
        self._session.warn_of_ended_schedules()
        rates = [each.step(factor, *closure) for each in self._optimizations]
        return rates[0]

    def _evaluate(self, stage: _engine.StepInfo) -> None:
        for name, data in self._held_out.items():
            prefix = f"{name}_" if name else ""
            self._score(data, f"eval_{prefix}", counted=True)
            if self._session.settings.has_average:
                self._worker.swap_average()
                try:
                    self._score(data, f"eval_ema_{prefix}", counted=False)
                finally:
                    self._worker.swap_average()
        metrics, wanted = self._worker.metrics(), self._given.scheduler_metric
        if wanted is not None and wanted not in metrics:
            raise PermanentError(
                f"`scheduler_metric` must be one of {', '.join(metrics)}, not {wanted}"
            )
        with self._callback():
            # Not for an evaluation that takes place only because the run ends.
            if wanted is not None and stage.evaluation_is_due:
                for each in self._optimizations:
                    each.observe(metrics[wanted])
            self._on_eval(metrics)

    def _score(self, data: Source, prefix: str, counted: bool) -> None:
        predict, score = self._given.predict, self._given.score
        scores: Any
        with _modes.evaluating([self.model]):
            if predict is None or score is None:
                count, scores = self._worker.evaluate(data, _passes.as_loss(self._loss))
            else:
                count = data.size
                scores = score(self._session.predict(data, functools.partial(predict, self.model)))
        if counted:
            self._worker.log_evaluation(f"{prefix}count", count)
        for name, value in (scores if isinstance(scores, Mapping) else {"score": scores}).items():
            self._worker.log_evaluation(prefix + name, float(value))

    @contextlib.contextmanager
    def _callback(self) -> Iterator[None]:
        """The model is in evaluation mode from when the callback asks for it."""
        context = self._session.context
        context.stopping = False
        self._worker.seed_for_callback()
        with contextlib.ExitStack() as stack:

            @functools.cache
            def get_model() -> nn.Module:
                stack.enter_context(_modes.evaluating([self.model]))
                return self.model

            stack.enter_context(_torch_setup.replacing(context, "get_model", get_model))
            yield
        if context.stopping:
            self._worker.stop()
        # A callback may have run a backward pass of its own.
        self._worker.drop_gradients()

    def _make_model(self) -> nn.Module:
        self._worker.seed_for_model()
        with _wrappers.needing_no_process_group():
            made = self._given.model()
        if not isinstance(made, nn.Module):
            raise PermanentError(
                f"`model` must return a torch.nn.Module, not {type(made).__name__}"
            )
        model = _wrappers.unwrap(made)
        _module_checks.check(model, {id(each) for each in model.parameters()})
        _module_checks.move(model, self._session.device, self._session.dtype)
        self._session.stack.enter_context(_module_checks.keeping_weights_in_place(model))
        return model

    def _make_optimizations(self) -> list[Optimization]:
        tracked = self._session.tracked
        if self._given.optimizer is None:
            self._worker.add_job_optimizer()
            return []
        with _modes.evaluating([self.model]):
            made = self._given.make_optimizers(self.model)
        for i, (optimizer, scheduler) in enumerate(made):
            name = f"{MAIN_OPTIMIZER}_{i + 1}" if i else MAIN_OPTIMIZER
            tracked.optimizations[name] = Optimization(
                name, tracked.modules, optimizer, scheduler, self._given.scheduler_interval
            )
        return list(tracked.optimizations.values())
