import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from ballast import _process
from ballast._fit_arguments import (
    Arguments,
    Callback,
    LossFunction,
    MakeOptimizer,
    MakeScheduler,
    Predict,
    Score,
)
from ballast._fit_loop import FitLoop
from ballast._optimization import Interval
from ballast._recipe import Batches, Collate
from ballast._session import Session
from ballast._tracked import Stateful


@dataclasses.dataclass
class Result:
    """What `fit` returns, on every worker, once the run has finished and is saved."""

    model: nn.Module
    """With the final weights, in evaluation mode, on this worker's device."""
    step: int
    """How many steps the job has taken in all."""
    metrics: dict[str, float]
    """The last value of each metric, with those of the final evaluation."""
    checkpoint: str
    """The final checkpoint's URI, for `ballast.load`."""
    is_main: bool
    """True on one worker. Let that one write files or print."""


def fit(
    *,
    model: Callable[[], nn.Module],
    data: Any,
    loss: LossFunction,
    optimizer: MakeOptimizer | Sequence[MakeOptimizer] | Mapping[str, Any] | None = None,
    scheduler: MakeScheduler | Sequence[MakeScheduler | None] | None = None,
    scheduler_interval: Interval | None = None,
    scheduler_metric: str | None = None,
    eval_data: Any = None,
    predict: Predict | None = None,
    score: Score | None = None,
    collate: Collate | None = None,
    batches: Batches | None = None,
    on_step: Callback | None = None,
    on_eval: Callback | None = None,
    state: Mapping[str, Stateful] | None = None,
    checkpoint: Mapping[str, Any] | None = None,
    **training: Any,
) -> Result:
    """Trains as one of a job's workers, or with no cluster, as the only one.

    It returns when the job is finished. A worker that is paused or not needed exits inside it.
    With no cluster, Ctrl-C saves a checkpoint and then raises KeyboardInterrupt.

    Args:
        model: Makes a model. It is called once, after seeding.
        data: A map-style dataset or a stream. Its random draws are seeded for each sample.
        loss: Given the model and one micro-batch, which is on the device. Returns the mean over
            the samples, or a `Loss`.
        optimizer: Given the model, returns a torch.optim optimizer or a list of them. Or a list of
            such functions, or the spec's form as a dict.
        scheduler: Given an optimizer, returns its scheduler. Or a list of these, one for each.
        scheduler_interval: When the scheduler steps. Required with one.
        scheduler_metric: With "eval", the metric that it follows, such as "eval_loss".
        eval_data: A dataset, or a dict of them by name.
        predict: In evaluation, takes the place of `loss`, and returns what `score` needs.
        score: Given a list of `predict`'s results for a whole set, in order and on the CPU.
            Returns a dict of metrics.
        collate: Makes a micro-batch of a list of samples. Its random draws are seeded.
        batches: Given the step, from 0, and the seed, returns all of that step's indices.
        on_step: Runs on every worker after each step, given its metrics if it takes an argument.
        on_eval: The same, after each evaluation.
        state: Objects that are saved and copied with the rest. Change them in the two callbacks.
        checkpoint: Any field of the job spec's `checkpoint`, such as `every_steps` or `keep_best`.
        **training: Any field of the job spec's `training`. The spec's win.
    """
    if isinstance(optimizer, Mapping):
        training["optimizer"], optimizer = optimizer, None
    elif optimizer is not None:
        training["optimizer"] = {"kind": "program"}
    training["checkpoint"] = checkpoint
    if not isinstance(eval_data, Mapping):
        eval_data = {} if eval_data is None else {"": eval_data}
    arguments = Arguments(
        model, data, loss, optimizer, scheduler, scheduler_interval, scheduler_metric, eval_data,
        predict, score, collate, batches, on_step, on_eval, state or {},
    )  # fmt: skip
    with _process.giving_up():
        arguments.check()
        with contextlib.closing(Session(training, "ballast.fit")) as session:
            loop = FitLoop(session, arguments)
            loop.run()
            end = session.worker.outcome()
            loop.model.eval()
            return Result(
                loop.model, end.step, end.metrics, end.checkpoint, session.context.is_main
            )
