"""The arguments of ballast.fit, and what is wrong with them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ballast import _engine, _optimization
from ballast._data import check_dataset
from ballast._errors import PermanentError
from ballast._optimization import Interval
from ballast._passes import Loss
from ballast._recipe import Batches, Collate
from ballast._tracked import Stateful, is_stateful

Metrics = dict[str, float]
LossFunction = Callable[[Any, Any], torch.Tensor | Loss]
Predict = Callable[[Any, Any], Any]
MakeOptimizer = Callable[[Any], Optimizer | Sequence[Optimizer]]
MakeScheduler = Callable[[Any], Any]
Callback = Callable[[Metrics], object] | Callable[[], object]
Score = Callable[[list[Any]], Mapping[str, Any] | float | torch.Tensor]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclasses.dataclass
class Arguments:
    model: Callable[[], nn.Module]
    data: Any
    loss: LossFunction
    optimizer: MakeOptimizer | Sequence[MakeOptimizer] | None
    scheduler: MakeScheduler | Sequence[MakeScheduler | None] | None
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
            if not is_stateful(each):
                raise PermanentError(f"state[{name!r}] needs state_dict and load_state_dict")
        by_metric = self.scheduler_interval == "eval"
        for wrong, problem in [
            (
                isinstance(self.model, nn.Module) or not callable(self.model),
                "`model` must be a function that makes the model, so that it is made after seeding",
            ),
            (
                self.optimizer is not None and not all(map(callable, _as_list(self.optimizer))),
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

    def check_against(self, settings: _engine.Settings) -> None:
        if self.scheduler_interval == "eval" and not settings.evaluates_periodically:
            raise PermanentError(
                'scheduler_interval="eval" needs eval_every_steps or eval_every_epochs'
            )
        if settings.has_own_optimizer != (self.optimizer is not None):
            raise PermanentError(
                "the job began with the spec's optimizer and now has its own, or the reverse. "
                "Submit a new job, with its checkpoint as training.init_from"
            )

    def make_optimizers(self, model: nn.Module) -> list[tuple[Optimizer, Any]]:
        """Each with its scheduler, or None."""
        optimizers = [each for make in _as_list(self.optimizer) for each in _as_list(make(model))]
        for each in optimizers or [None]:
            if not isinstance(each, Optimizer):
                raise PermanentError(
                    "`optimizer` must return a torch.optim optimizer or a list of them, not "
                    + type(each).__name__
                )
            if not _optimization.has_usual_state(each):
                raise PermanentError(
                    f"{type(each).__name__} keeps more than its `state` and `param_groups`, which "
                    "are what fit saves. Move that there, or track it in a loop of your own"
                )
        makers = self.scheduler
        if not isinstance(makers, Sequence):
            makers = [makers] * len(optimizers)
        if len(makers) != len(optimizers):
            raise PermanentError(
                f"`scheduler` needs an entry for each of {len(optimizers)} optimizers"
            )
        schedulers = [make and make(each) for make, each in zip(makers, optimizers, strict=True)]
        follows_metric = any(isinstance(each, ReduceLROnPlateau) for each in schedulers)
        if follows_metric and self.scheduler_interval != "eval":
            raise PermanentError('ReduceLROnPlateau needs scheduler_interval="eval"')
        return list(zip(optimizers, schedulers, strict=True))
