"""Shares an evaluation's batches among the workers.

Each then runs the Trainer's own evaluation loop over all the results, so that it pads, joins and
scores them as it always does.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from ballast import _data, _torch_setup
from ballast._framework import FrameworkRun
from ballast.huggingface import _loaders
from ballast.huggingface._main_worker import MainWorker
from ballast.huggingface._patching import overriding
from ballast.huggingface._side_effects import Effects, SideEffects


class _Result(NamedTuple):
    samples: int
    inputs: Any
    prediction: tuple[Any, Any, Any]
    effects: Effects


class Evaluation:
    def __init__(
        self, trainer: Trainer, run: FrameworkRun, main: MainWorker, side_effects: SideEffects
    ) -> None:
        self._trainer, self._run, self._main, self._side_effects = trainer, run, main, side_effects

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """It replaces the base class's loop, which a subclass reaches through `super()`."""
        own_loop = Trainer.evaluation_loop

        def loop(trainer: Trainer, *arguments: Any, **options: Any) -> Any:
            if trainer is not self._trainer:
                return own_loop(trainer, *arguments, **options)
            return self._loop(own_loop, *arguments, **options)

        with _torch_setup.replacing(Trainer, "evaluation_loop", loop):
            yield

    def _loop(
        self,
        own_loop: Callable[..., Any],
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        trainer = self._trainer
        loss_only = prediction_loss_only
        if loss_only is None:
            loss_only = trainer.args.prediction_loss_only
        # A schedule-free optimizer has other weights for evaluation.
        if callable(getattr(trainer.optimizer, "eval", None)):
            trainer.optimizer.eval()
        dataset, batch_size = _loaders.for_evaluation(dataloader)
        results = self._run.evaluate(
            dataset,
            dataloader.collate_fn,
            batch_size,
            lambda batch: self._predict(batch, loss_only, ignore_keys),
        )
        self._main.follow()
        remaining = iter(results)

        def replay(*_: Any, **__: Any) -> Any:
            result = next(remaining)
            self._side_effects.apply([result.effects])
            return result.prediction

        inputs = self._loader_of_inputs(results, dataset, batch_size)
        with (
            overriding(trainer, "prediction_step", replay),
            overriding(trainer, "preprocess_logits_for_metrics", None),
        ):
            output = own_loop(trainer, inputs, description, loss_only, None, metric_key_prefix)
        trainer.callback_handler.eval_dataloader = dataloader
        return output

    def _predict(self, batch: Any, loss_only: bool, ignore_keys: list[str] | None) -> _Result:
        trainer = self._trainer
        samples = find_batch_size(batch) or 1
        wanted = "inputs" in trainer.args.include_for_metrics
        inputs = dict(batch) if wanted else {"samples": torch.empty(samples, 0)}
        with self._side_effects.recording() as effects:
            loss, logits, labels = trainer.prediction_step(
                trainer.model, batch, loss_only, ignore_keys=ignore_keys
            )
        # Here, because it is there to make the logits small.
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        return _Result(samples, inputs, (loss, logits, labels), effects)

    def _loader_of_inputs(self, results: list[_Result], dataset: Any, batch_size: int) -> Any:
        """Of the true length, from which Accelerate tells the last batch and how short it is."""
        if _data.is_stream(dataset):
            size = sum(min(each.samples, batch_size) for each in results[-1:])
            size += batch_size * len(results[:-1])
        else:
            size = len(dataset)
        indices: Any = range(size)
        loader = DataLoader(
            indices, batch_size, collate_fn=lambda some: results[some[0] // batch_size].inputs
        )
        prepared = self._trainer.accelerator.prepare_data_loader(loader, device_placement=False)
        # Accelerate would keep it, and with it every evaluation's results.
        self._trainer.accelerator._dataloaders.remove(prepared)
        return prepared
