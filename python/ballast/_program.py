"""The arguments of ballast.fit, as the engine's Program. python/binding calls these methods."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from ballast import _context, _engine, _modules, _packing, _software, _torch_setup
from ballast._data import Batches, Collate, Recipe, Sampler, check_dataset
from ballast._errors import PermanentError
from ballast._loaders import Loaders
from ballast._optimization import Interval, MakeOptimizer, MakeScheduler, Optimization
from ballast._replica import LossFunction, Named, Predict, Replica
from ballast._values import Decoder, Encoder

Metrics = dict[str, float]
Callback = Callable[[Metrics], object] | Callable[[], object]
Score = Callable[[list[Any]], Mapping[str, Any] | float | torch.Tensor]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


@dataclasses.dataclass
class Arguments:
    model: Callable[[], nn.Module]
    data: Any
    loss: LossFunction
    optimizer: MakeOptimizer | None
    scheduler: MakeScheduler | None
    scheduler_interval: Interval | None
    scheduler_metric: str | None
    eval_data: Mapping[str, Any]
    predict: Predict | None
    score: Score | None
    collate: Collate | None
    batches: Batches | None
    on_step: Callback | None
    on_eval: Callback | None
    state: Mapping[str, Stateful]

    def check(self) -> None:
        check_dataset(self.data, "data")
        for name, dataset in self.eval_data.items():
            check_dataset(dataset, f"eval_data[{name!r}]" if name else "eval_data")
        for name, each in self.state.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise PermanentError(f"state[{name!r}] needs state_dict and load_state_dict")
        by_metric = self.scheduler_interval == "eval"
        for wrong, problem in [
            (
                isinstance(self.model, nn.Module) or not callable(self.model),
                "`model` must be a function that makes the model, because each replica has its own",
            ),
            (
                self.optimizer is not None and not callable(self.optimizer),
                "`optimizer` must be a function that is given the model and returns its optimizer",
            ),
            (
                self.scheduler is not None and self.optimizer is None,
                "`scheduler` needs `optimizer`. The spec's optimizer takes `schedule`",
            ),
            (
                self.scheduler is not None
                and self.scheduler_interval not in ("step", "epoch", "eval"),
                '`scheduler` needs `scheduler_interval`: "step", "epoch" or "eval"',
            ),
            (
                self.scheduler is None and self.scheduler_interval is not None,
                "`scheduler_interval` needs `scheduler`",
            ),
            (
                by_metric != (self.scheduler_metric is not None),
                'scheduler_interval="eval" goes with `scheduler_metric`, such as "eval_loss"',
            ),
            ((self.predict is None) != (self.score is None), "`predict` and `score` go together"),
            (
                not self.eval_data
                and (by_metric or self.predict is not None or self.on_eval is not None),
                "`predict`, `on_eval` and a scheduler that follows a metric need `eval_data`",
            ),
        ]:
            if wrong:
                raise PermanentError(problem)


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


class Program:
    def __init__(
        self, arguments: Arguments, settings: _engine.Settings, device: torch.device
    ) -> None:
        if arguments.scheduler_interval == "eval" and not settings.evaluates_periodically:
            raise PermanentError(
                'scheduler_interval="eval" needs eval_every_steps or eval_every_epochs'
            )
        if settings.has_own_optimizer != (arguments.optimizer is not None):
            raise PermanentError(
                "the job began with the spec's optimizer and now has its own, or the reverse. "
                "Submit a new job, with its checkpoint as training.init_from"
            )
        if device.type == "cuda":
            # Or seeds that the script set earlier would take effect in the middle of a step.
            torch.cuda.init()
        self._arguments = arguments
        self._dtype = torch.float64 if settings.float64 else torch.float32
        self.context = _context.current = _context.Context(device)
        self._epoch_before = 0
        self._optimization: Optimization | None = None
        self._loading: dict[str, Any] = {}
        self._software: dict[str, str] = {}
        self._schedule_warnings: set[str] = set()
        self._on_step = _taking_metrics(arguments.on_step)
        self._on_eval = _taking_metrics(arguments.on_eval)

        self.has_callbacks = any((arguments.on_step, arguments.on_eval, arguments.scheduler))
        self.predicts = arguments.predict is not None
        self.evaluation_names = list(arguments.eval_data)
        sampler = Sampler(arguments.batches, settings.seed) if arguments.batches else None
        recipes = [
            Recipe(arguments.data, arguments.collate, sampler),
            *(
                Recipe(each, arguments.collate, evaluating=True)
                for each in arguments.eval_data.values()
            ),
            Recipe(arguments.data, list),
        ]
        self.loaders = Loaders(recipes, settings.loader_workers)
        self._data_fingerprint = self.loaders.fingerprint(len(recipes) - 1)

    def make_model(self) -> Replica:
        made = self._arguments.model()
        if not isinstance(made, nn.Module):
            raise PermanentError(
                f"`model` must return a torch.nn.Module, not {type(made).__name__}"
            )
        _torch_setup.keep_compiler_off()
        if _modules.is_compiled(made) or hasattr(
            self._arguments.loss, "_torchdynamo_orig_callable"
        ):
            _torch_setup.tell_that_compiling_is_refused()
        module = _modules.unwrap(made)
        _modules.check(module)
        _modules.settle(module, self.context.device, self._dtype)
        return Replica(module, self._arguments.loss, self._arguments.predict)

    def start(self, replica: Replica) -> None:
        self.context.model = replica.module
        # By now the model's factory has imported what it needs.
        self._software = _software.survey()
        given = self._arguments
        if given.optimizer is not None:
            names = {id(tensor): name for name, tensor in reversed(replica.contents()[0])}
            self._optimization = Optimization(
                replica.module, names, given.optimizer, given.scheduler, given.scheduler_interval
            )

    def reach(self, step: int, epoch: int, total_steps: int, is_main: bool) -> None:
        self._epoch_before = self.context.epoch
        self.context.step, self.context.epoch = step, epoch
        self.context.total_steps, self.context.is_main = total_steps, is_main

    def learning_rate(self) -> float:
        assert self._optimization is not None
        return self._optimization.learning_rate()

    def step_optimizer(self, lr_factor: float) -> float:
        assert self._optimization is not None
        problem = self._optimization.schedule_problem()
        if problem and self.context.is_main and problem not in self._schedule_warnings:
            self._schedule_warnings.add(problem)
            _engine.warn(
                f"at step {self.context.step + 1} of {self.context.total_steps}, {problem}"
            )
        return self._optimization.step(lr_factor)

    def follows_evaluations(self) -> bool:
        return self._arguments.scheduler_interval == "eval" or self._arguments.on_eval is not None

    def after_step(self, metrics: Metrics) -> bool:
        if self._optimization is not None:
            self._optimization.advance(1, self.context.epoch - self._epoch_before)
        return self._call(self._on_step, metrics)

    def after_evaluation(self, metrics: Metrics, on_schedule: bool) -> bool:
        wanted = self._arguments.scheduler_metric
        if wanted is not None and wanted not in metrics:
            raise PermanentError(
                f"`scheduler_metric` must be one of {', '.join(metrics)}, not {wanted}"
            )
        if wanted is not None and on_schedule:
            assert self._optimization is not None
            self._optimization.observe(metrics[wanted])
        return self._call(self._on_eval, metrics)

    def _call(self, callback: Callable[[Metrics], object], metrics: Metrics) -> bool:
        self.context.stopping = False
        callback(metrics)
        self.context.model.eval()
        return self.context.stopping

    def score(self, predictions: list[bytes]) -> Metrics:
        assert self._arguments.score is not None
        scores = self._arguments.score([_packing.loads(each) for each in predictions])
        if not isinstance(scores, Mapping):
            scores = {"score": scores}
        return {name: float(value) for name, value in scores.items()}

    def save(self) -> tuple[Named, str]:
        encoder = Encoder(self.context.device)
        saved = self._optimization.save(encoder) if self._optimization else {}
        if objects := self._arguments.state:
            saved["state"] = {
                name: encoder.encode(objects[name].state_dict(), f"state/{name}")
                for name in sorted(objects)
            }
        saved |= {"data": self._data_fingerprint, "software": self._software}
        return list(encoder.tensors.items()), json.dumps(saved)

    def begin_load(self, description: str) -> Named:
        saved = json.loads(description or "{}")
        objects = self._arguments.state
        if sorted(objects) != sorted(saved.get("state", [])):
            raise PermanentError(
                f"the saved `state` has {sorted(saved.get('state', []))}, "
                f"and the program's {sorted(objects)}"
            )
        self._compare_with_job(saved)
        decoder = Decoder(self.context.device)
        if self._optimization is not None:
            self._optimization.begin_load(saved, decoder)
        for name, each in objects.items():
            if isinstance(each, nn.Module):
                decoder.reusable |= {f"state/{name}/{k}": v for k, v in each.state_dict().items()}
        self._loading = {name: decoder.decode(saved["state"][name]) for name in objects}
        return list(decoder.tensors.items())

    def _compare_with_job(self, saved: Mapping[str, Any]) -> None:
        """It then keeps the job's values, so that all workers save the same."""
        data = saved.get("data", self._data_fingerprint)
        software = saved.get("software", self._software)
        if data != self._data_fingerprint:
            _engine.end_same_bits(
                "`data` gives other samples in one of the job's processes than in another. If the "
                "script splits or shuffles it before ballast.fit, seed that"
            )
        if changes := _software.describe_changes(software, self._software):
            _engine.end_same_bits(changes)
        self._data_fingerprint, self._software = data, software

    def end_load(self, from_checkpoint: bool) -> list[str]:
        while self._loading:
            name, state = self._loading.popitem()
            self._arguments.state[name].load_state_dict(state)
        if self._optimization is None:
            return []
        now = self.context
        changes = self._optimization.apply_changes(now.step, now.epoch) if from_checkpoint else []
        self._optimization.end_load()
        return changes

    def continue_from(self, like: Named) -> Named:
        if self._optimization is None:
            return []
        made = self._optimization.make_state(dict(like))
        self._optimization.advance(self.context.step, self.context.epoch)
        return list(made.items())
