"""What the front ends for Hugging Face and Lightning need, beyond a loop of your own."""

from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from ballast import _data, _engine, _packing
from ballast._errors import PermanentError
from ballast._passes import Loss
from ballast._recipe import Collate
from ballast._run import Run, Step, Steps

# A job has one of each pair.
_ALTERNATIVES = {
    "steps": "epochs",
    "epochs": "steps",
    "replica_batch": "global_batch",
}


class Backward(NamedTuple):
    loss: float
    outputs: list[Any]
    """One for each micro-batch of the whole step, in order and on the CPU."""


class FrameworkRun(Run):
    def __init__(self, caller: str, own: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """`own` has the `training` fields that follow from the framework's settings, and `given`
        the user's keywords, which win.
        """
        own = {k: v for k, v in own.items() if k not in given and _ALTERNATIVES.get(k) not in given}
        super().__init__({**own, **given}, caller)
        self.settings = self._session.settings
        self._has_told_of_optimizer = False
        if self.settings.evaluates_periodically:
            self.close()
            raise PermanentError(
                f"{caller} evaluates when the trainer's own settings say. Take eval_every_steps "
                "and eval_every_epochs out of `training`"
            )
        if self.is_main and (lost := self._overridden(own)):
            _engine.warn(f"the spec's settings win over the trainer's: {'; '.join(lost)}")

    def _overridden(self, own: Mapping[str, Any]) -> list[str]:
        wanted = dict(own)
        if "replica_batch" in wanted:
            wanted["global_batch"] = wanted.pop("replica_batch") * self.settings.replicas
        return [
            f"{name} is {getattr(self.settings, name) or 'unset'}, not {value}"
            for name, value in wanted.items()
            if getattr(self.settings, name, value) != value
        ]

    @property
    def total_steps(self) -> int:
        """0 while it is not known."""
        return self._session.context.total_steps

    @property
    def is_sharded(self) -> bool:
        """If so, no worker is sure to have all of the optimizer's state."""
        return self._session.sharding.is_sharded

    def tell_of_missing_optimizer(self, files: str) -> None:
        """For the worker that writes the framework's own checkpoints."""
        if not self._has_told_of_optimizer:
            self._has_told_of_optimizer = True
            _engine.warn(
                f"the job is sharded, so {files} have no optimizer state. The job's own "
                "checkpoints have it, for a resume and for `ballast checkpoint export`"
            )

    def keep_for_each_replica(self, values: MutableMapping[str, Any]) -> None:
        """Replicas take turns in the middle of a pass, and each then sees its own changes."""
        self._session.tracked.modules.containers.append(values)

    def train_steps(
        self,
        dataset: Any,
        collate: Collate | None,
        *,
        shuffle: bool = True,
        epoch_samples: int | None = None,
    ) -> Steps:
        """As `steps`, but an epoch ends with a step, which may be short.

        An epoch takes `epoch_samples` of the dataset, or all. Neither keyword applies to a stream.
        """
        recipe = _data.training_recipe(dataset, collate, None, self.settings.seed, self._caller)
        recipe.shuffles, recipe.aligned, recipe.epoch_samples = shuffle, True, epoch_samples
        return self._steps_of(recipe)

    def warm_up_if_compiled(
        self, passes: Callable[[], AbstractContextManager[Callable[[Any], torch.Tensor | Loss]]]
    ) -> None:
        """As `warm_up`. `passes` sets up what a step would, and gives the function."""

        def warm_up() -> None:
            if self._session.is_worth_warming_up():
                with passes() as fn:
                    self._session.warm_up(fn)

        self._warm_ups.append(warm_up)

    def backward(
        self, step: Step, fn: Callable[[Any], tuple[torch.Tensor | Loss, Any]]
    ) -> Backward:
        """As `step.backward`. `fn` also returns an output, which goes to every worker."""
        latest: list[Any] = [None]

        def loss_of(batch: Any) -> torch.Tensor | Loss:
            loss, latest[0] = fn(batch)
            return loss

        result = step._open_session().backward(loss_of, "", lambda: _packing.dumps(latest[0]))
        step.skipped |= result.skipped
        return Backward(result.loss, list(map(_packing.loads, result.outputs)))

    def evaluate(
        self, dataset: Any, collate: Collate | None, batch_size: int, fn: Callable[[Any], Any]
    ) -> list[Any]:
        """As `predict`, in batches of that size."""
        recipe = self._session.evaluation_recipes.of(dataset, collate, self._caller)
        recipe.batch_size = batch_size
        return self._predict(recipe, fn)

    def from_main(self, value: Any) -> Any:
        """In a step, every worker must call it, and gets the main worker's value."""
        return _packing.loads(self._session.from_main(_packing.dumps(value)))

    def close(self) -> None:
        """For a loop that an exception has ended, or that never began."""
        self._close_if_unfinished()
