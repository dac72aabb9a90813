"""Runs training_step and validation_step in the engine's passes.

Lightning's loops ask for one batch at a time. At the first, the engine runs all micro-batches of
the step or of the validation set, each on some worker. Every worker then plays their records back,
batch by batch, so its hooks see what one process with all the samples would.
"""

import contextlib
import contextvars
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ballast import _compile, _torch_setup
from ballast._framework import FrameworkRun
from ballast._recipe import Collate
from ballast._run import Step
from ballast.lightning import _attributes, _records, _support
from ballast.lightning._attributes import Attributes
from ballast.lightning._library import Library
from ballast.lightning._loaders import Batch, ValidationLoader, transfer
from ballast.lightning._metrics import Metrics, Update
from ballast.lightning._records import Logged, Record
from ballast.lightning._support import refuse

# A worker's replicas take turns, each on a thread of its own.
_record: contextvars.ContextVar[Record | None] = contextvars.ContextVar("record", default=None)


def counting(collate: Collate) -> Collate:
    return lambda samples: (len(samples), collate(samples))


class _Numbered:
    """The first samples of a dataset, each with its index."""

    def __init__(self, dataset: Any, samples: int) -> None:
        self._dataset, self._samples = dataset, samples

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return index, self._dataset[index]


class Steps:
    def __init__(self, library: Library, trainer: Any, run: FrameworkRun) -> None:
        self._library, self._trainer, self._run = library, trainer, run
        self._module = trainer.lightning_module
        self._log = library.pl.LightningModule.log
        self._log_signature = inspect.signature(self._log)
        self.metrics = Metrics(self._module)
        # The module's attributes that steps have appended to.
        self.lists: set[str] = set()
        self.are_running = False
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._waiting: dict[int, list[Any]] = {}

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """On the class, because a module with such an attribute could not be copied or pickled."""
        kind = self._library.pl.LightningModule
        before_transfer = kind._on_before_batch_transfer

        @_compile.untraced
        def log(module: Any, /, *args: Any, **kwargs: Any) -> None:
            call = self._log_signature.bind(module, *args, **kwargs)
            call.apply_defaults()
            self._on_log(dict(call.arguments))

        def unless_stand_in(module: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(batch, Batch):
                return batch
            return before_transfer(module, batch, *args, **kwargs)

        with (
            _torch_setup.replacing(kind, "log", log),
            _torch_setup.replacing(kind, "_on_before_batch_transfer", unless_stand_in),
        ):
            yield

    def _on_log(self, options: dict[str, Any]) -> None:
        module, name, value = options.pop("self"), options.pop("name"), options.pop("value")
        reduction = options["reduce_fx"]
        if isinstance(reduction, str):
            options["reduce_fx"] = reduction.lower()
        elif reduction in (sum, min, max, torch.sum, torch.min, torch.max, torch.mean):
            options["reduce_fx"] = reduction.__name__
        if module._trainer is not self._trainer:
            self._log(module, name, value, **options)
        elif not self.are_running:
            results = self._trainer._results
            if results is not None and isinstance(results.batch, Batch):
                results.batch_size = results.batch.samples
            self._log(module, name, value, **options)
        # There is none while activation checkpointing repeats a forward pass.
        elif (record := _record.get()) is not None:
            weight = options.pop("batch_size") or record.samples
            record.logged.append(self._logged(name, value, int(weight), options))

    def _logged(self, name: str, value: Any, weight: int, options: dict[str, Any]) -> Logged:
        for argument, advice in _support.LOG.refused.items():
            if options[argument]:
                refuse(f"self.log({name!r}, {argument}=...) in a step", advice)
        if isinstance(value, self.metrics.metric_class):
            for key, metric in self.metrics.named.items():
                if metric is value:
                    return Logged(name, None, key, weight, options)
            refuse(f"the metric logged as {name!r}", "Make it a submodule before training starts")
        if isinstance(value, numbers.Number):
            value = torch.tensor(value, dtype=torch.get_default_dtype(), device=self._run.device)
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            refuse(f"the value logged as {name!r}", "Log one number, or a torchmetrics Metric")
        return Logged(name, value.detach().clone(), None, weight, options)

    @contextlib.contextmanager
    def _passes(self, hook: str) -> Iterator[Callable[..., tuple[Any, Any]]]:
        """Gives what runs `hook` on a micro-batch, and returns its loss and its record."""
        module, is_training = self._module, hook == "training_step"
        attributes = Attributes(module, self.metrics.metric_class)
        ending = "on_train_batch_end" if is_training else "on_validation_batch_end"
        # An output may be large, so it is not sent unless some hook could read it.
        readers = [module, *self._trainer.callbacks]
        is_read = not all(self._library.is_builtin(each, ending) for each in readers)

        def note(update: Update) -> None:
            if (record := _record.get()) is not None:
                record.updates.append(update)

        def run(samples: int, batch: Any, loader: int, args: Sequence[Any]) -> tuple[Any, Any]:
            attributes.check_unchanged()
            record = Record(samples)
            token = _record.set(record)
            try:
                output = getattr(module, hook)(transfer(module, batch, loader), *args)
            finally:
                _record.reset(token)
            record.appended = attributes.undo()
            if is_training:
                output = output if isinstance(output, Mapping) else {"loss": output}
                record.loss = _loss_of(output)
            record.output = output if is_read else None
            return record.loss, _records.pack(record)

        self.are_running = True
        try:
            with self.metrics.recording(note):
                yield run
        finally:
            self.are_running = False
        self._trainer.strategy.follow_main()

    def _play_back(self, packed: Sequence[Any]) -> list[Record]:
        records = [_records.unpack(each, self._run.device) for each in packed]
        self.metrics.apply([each for record in records for each in record.updates])
        for each in _records.merge_logged(records):
            value = each.value if each.metric is None else self.metrics.named[each.metric]
            self._log(self._module, each.name, value, batch_size=each.weight, **each.options)
        for record in records:
            for appended in record.appended:
                _attributes.append(self._module, appended)
                self.lists.add(appended.path[0])
        return records

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[Callable[[Any], torch.Tensor]]:
        """The records are dropped, so nothing is logged."""
        args = [0] if self._takes_index(self._module.training_step) else []
        with self._passes("training_step") as run:
            yield lambda both: run(*both, 0, args)[0]

    def _takes_index(self, step: Callable[..., Any]) -> bool:
        signatures = self._library.pl.utilities.signature_utils
        return bool(signatures.is_param_in_hook_signature(step, "batch_idx", min_args=2))

    def begin(self, step: Step, batches: int) -> None:
        """The step is that many of Lightning's batches."""
        self._step, self._batches = step, batches

    def train(self, batch: Batch, *args: Any) -> Any:
        place = batch.index % self._trainer.accumulate_grad_batches
        if place == 0:
            self._backward(args)
        outputs = self._result.outputs
        share = slice(*(len(outputs) * each // self._batches for each in (place, place + 1)))
        records = self._play_back(outputs[share])
        if not records:  # The spec has cut the step into fewer passes than the Trainer would.
            return torch.tensor(self._result.loss, device=self._run.device)
        weights = [each.samples for each in records]
        output = _records.merge_outputs([each.output for each in records], weights) or {}
        losses = [each.loss for each in records if each.loss is not None]
        return {**output, "loss": _records.mean(losses, weights)}

    def _backward(self, args: Sequence[Any]) -> None:
        # A closure that runs again, as that of L-BFGS does, finds the last gradients there.
        self._module.zero_grad()
        with self._passes("training_step") as run:
            self._result = self._run.backward(self._step, lambda both: run(*both, 0, args))
        # Lightning zeroes the gradients between training_step and the backward pass.
        self._gradients = [(each, each.grad) for each in self._module.parameters()]
        self._module.zero_grad()

    def hand_over_gradients(self) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self._gradients = []

    def validate(self, batch: Batch, *args: Any) -> Any:
        loader = batch.loader
        assert isinstance(loader, ValidationLoader)
        if batch.index == 0:
            self._evaluate(loader, args)
        records = self._play_back(self._waiting.pop(batch.index))
        weights = [each.samples for each in records]
        return _records.merge_outputs([each.output for each in records], weights)

    def _evaluate(self, loader: ValidationLoader, args: Sequence[Any]) -> None:
        if torch.is_grad_enabled() or any(each.training for each in self._module.modules()):
            refuse(
                "a hook that leaves gradients or training mode on for validation",
                "Turn them on inside validation_step, and off again",
            )
        batches = self._trainer.fit_loop.epoch_loop.val_loop.max_batches[loader.number]
        takes_index = self._takes_index(self._module.validation_step)

        def collate(samples: list[tuple[int, Any]]) -> tuple[int, int, Any]:
            index = int(samples[0][0] // loader.batch_samples)
            return index, len(samples), loader.collate_fn([each for _, each in samples])

        with self._passes("validation_step") as run:

            def step(numbered: tuple[int, int, Any]) -> tuple[int, Any]:
                index, samples, batch = numbered
                own = (index, *args[1:]) if takes_index else args
                return index, run(samples, batch, loader.number, own)[1]

            data = _Numbered(loader.dataset, loader.samples_in(batches))
            results = self._run.evaluate(data, collate, loader.batch_size, step)
        self._waiting = {}
        for index, record in results:
            self._waiting.setdefault(index, []).append(record)


def _loss_of(output: Mapping[str, Any]) -> torch.Tensor:
    loss = output.get("loss")
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        refuse(
            "a training_step that gives no loss",
            "Return one number as a tensor, or a dict with that as `loss`. To skip a "
            "micro-batch, multiply its loss by 0",
        )
    return loss
