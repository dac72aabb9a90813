"""A training loop of your own."""

import atexit
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsFloat

import torch

from ballast import _break, _data, _engine, _modes, _process, _torch_setup
from ballast._errors import Error, PermanentError
from ballast._loaders import Loaders, Source
from ballast._passes import Loss
from ballast._recipe import Batches, Collate, Recipe
from ballast._session import Session
from ballast._sharding import average
from ballast._tracking import Tracking

_UNFINISHED = (
    "the script ended before its loop did. To end the job early, use `break`; if the loop's "
    "iterator outlives that, as one in a variable does, call run.finish() after it"
)


class Step:
    """One global batch. Its fields are the same on every worker."""

    def __init__(self, session: Session, info: _engine.StepInfo) -> None:
        self._session: Session | None = session
        self.number = info.number
        """How many steps came before it."""
        self.epoch = info.epoch
        """How many epochs were complete when it began."""
        self.ends_epoch = info.next_epoch > info.epoch
        self.index = info.index
        """How many steps of its epoch came before it."""
        self.samples = info.samples
        """`global_batch`, or fewer where streams end."""
        self.should_evaluate = info.evaluation_is_due
        """Whether the job's `eval_every_steps` or `eval_every_epochs` falls on it."""
        self.skipped = False
        """Whether it was left out, as not finite or for a loss spike. Each `.grad` is None."""

    def _open_session(self) -> Session:
        if self._session is None:
            raise PermanentError(f"step {self.number} is over. Use it inside its turn of the loop")
        return self._session

    def backward(self, fn: Callable[[Any], torch.Tensor | Loss], *, name: str = "") -> torch.Tensor:
        """Adds the gradient of the whole batch's mean loss to `.grad`, and returns that loss.

        Args:
            fn: Given one micro-batch, which is on the device. Returns the mean over its samples,
                or a `Loss`. It runs for each of this worker's micro-batches, and again after a
                fault or in an audit.
            name: Goes before this call's metrics, as in `NAME_loss`. Without one, only the step's
                first call is recorded.
        """
        if not callable(fn):
            raise PermanentError(
                f"step.backward takes a function from a batch to its loss, not {type(fn).__name__}"
            )
        result = self._open_session().backward(fn, name)
        self.skipped |= result.skipped
        return torch.tensor(result.loss, dtype=torch.float64, device="cpu")

    def clip_grad_norm(
        self, max_norm: float, parameters: Iterable[torch.Tensor] | None = None
    ) -> torch.Tensor:
        """Clips the gradients of `parameters`, or of all that are tracked. Returns their norm."""
        if isinstance(parameters, torch.Tensor):
            parameters = [parameters]
        some = None if parameters is None else list(parameters)
        norm = self._open_session().worker.clip(float(max_norm), some)
        return torch.tensor(norm, dtype=torch.float64, device="cpu")

    def log(
        self, metrics: Mapping[str, SupportsFloat] | None = None, /, **more: SupportsFloat
    ) -> None:
        """Records numbers as this step's metrics. One worker's call is enough."""
        for name, value in {**(metrics or {}), **more}.items():
            try:
                number = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise PermanentError(f"the metric {name} must be one number") from None
            self._open_session().worker.log(name, number)


class Steps:
    """The steps that the job has left, for one `for` loop."""

    def __init__(self, run: "Run") -> None:
        self._run = run

    def __len__(self) -> int:
        """For a progress bar. Until the loop has begun, it counts from the job's start."""
        if not (total := self._run._session.context.total_steps):
            raise TypeError("the number of steps in so many epochs of a stream is not known")
        return total

    def __iter__(self) -> Iterator[Step]:
        return _engine.watch_iterator(self._generate())

    def _generate(self) -> Iterator[Step]:
        run = self._run
        run._start()
        try:
            while (step := run._next()) is not None:
                yield step
        except GeneratorExit:
            if _break.is_leaving_on_purpose(sys._getframe().f_back):
                with _process.failing_at_exit():
                    run.finish()
            raise
        finally:
            run._close_if_unfinished()


class Run:
    """This worker's part in a job. `ballast.init` makes it."""

    def __init__(self, training: Mapping[str, Any], caller: str = "ballast.init") -> None:
        if "optimizer" in training:
            raise PermanentError(f"{caller} takes no `optimizer`. The program makes its own")
        self._caller = caller
        self._session = Session({**training, "optimizer": {"kind": "program"}}, caller)
        self._tracking = Tracking(self._session.tracked, self._session.dtype)
        self._has_data = self._started = False
        self._step: Step | None = None
        self._warm_ups: list[Callable[[], None]] = []
        self._dataset_watch = _data.DatasetWatch(None)
        self.device = self._session.device
        """This worker's. Put the modules there."""

        stack = self._session.stack
        atexit.register(self._at_exit)
        stack.callback(atexit.unregister, self._at_exit)
        if not _process.is_alone():
            stack.enter_context(
                _torch_setup.replacing(
                    sys, "excepthook", lambda _, error, __: _process.give_up(error)
                )
            )

    @property
    def is_main(self) -> bool:
        """True on one worker, for side effects. Another takes over if that one leaves."""
        return self._session.context.is_main

    @property
    def total_steps(self) -> int:
        """For a job in epochs, it is known once `steps` has been given the data."""
        if not self._has_data and self._session.settings.steps == 0:
            raise PermanentError(
                "total_steps depends on the data. Write `steps = run.steps(data)` before you ask, "
                "and loop over `steps` later"
            )
        if not self._session.context.total_steps and not self._session.finished:
            raise PermanentError(
                "total_steps is not known, because a stream's length is not. Give the job `steps` "
                "in place of `epochs`"
            )
        return self._session.context.total_steps

    def track(self, **objects: Any) -> None:
        """Makes these part of the job's state, which is saved, restored and sent to new workers.

        They may be modules, optimizers, tensors, plain dicts and lists, and anything with
        `state_dict` and `load_state_dict`. They get the job's values when the loop begins.
        """
        if self._started:
            raise PermanentError("track everything before the loop, where a new worker does too")
        self._tracking.add(objects)

    def warm_up(self, fn: Callable[[Any], torch.Tensor | Loss]) -> None:
        """Has a new worker compile `fn` before it joins, so that the others need not wait.

        Call it before the loop, with each function that `step.backward` will get. As the loop
        begins, `fn` runs forward and backward on a few micro-batches, and what it did is undone.
        """
        if not callable(fn):
            raise PermanentError(
                f"run.warm_up takes a function from a batch to its loss, not {type(fn).__name__}"
            )
        if self._started:
            raise PermanentError("call run.warm_up before the loop, where a new worker does too")
        self._warm_ups.append(lambda: self._session.warm_up(fn))

    def steps(
        self, data: Any, *, collate: Collate | None = None, batches: Batches | None = None
    ) -> Steps:
        """The job's steps, from where it stands. `break` finishes the job.

        Between two steps the workers save, pause, join and leave. One that is not needed exits
        there. With no cluster, Ctrl-C saves there and then raises KeyboardInterrupt.

        Args:
            data: A map-style dataset or a stream, whose random draws are seeded for each sample,
                or a plain DataLoader over one.
            collate: Makes a micro-batch of a list of samples. Its random draws are seeded.
            batches: Given the step, from 0, and the seed, returns all of that step's indices.
        """
        settings = self._session.settings
        recipe = _data.training_recipe(data, collate, batches, settings.seed, "run.steps")
        if (
            isinstance(data, torch.utils.data.DataLoader)
            and data.batch_size != settings.global_batch
        ):
            _engine.warn(
                f"the DataLoader's batch_size of {data.batch_size} is not used: a step has "
                f"global_batch samples, which is {settings.global_batch}"
            )
        return self._steps_of(recipe)

    def _steps_of(self, recipe: Recipe) -> Steps:
        if self._has_data:
            raise PermanentError(
                "a job has one loop, over all its epochs. Tell its phases apart by `step.epoch` "
                "or `step.number`"
            )
        self._session.set_data(recipe)
        if self._session.settings.loader_workers > 0 or _data.is_stream(recipe.dataset):
            self._dataset_watch = _data.DatasetWatch(recipe.dataset)
        self._has_data = True
        return Steps(self)

    def predict(
        self,
        data: Any,
        fn: Callable[[Any], Any],
        *,
        collate: Collate | None = None,
        ema: bool = False,
    ) -> list[Any]:
        """Returns `fn(batch)` for each batch of `data`, in order and on the CPU, on every worker.

        The workers share the batches, and no sample is repeated or left out. The tracked modules
        are in evaluation mode meanwhile, and there are no gradients. Before the loop and after it,
        each worker computes all batches.

        Args:
            ema: Gives `model` its moving average meanwhile. The job needs `ema_decay`.
        """
        if ema and not (self._session.settings.has_average and self._started):
            raise PermanentError("`ema` needs training.ema_decay, and a loop that has begun")
        recipe = self._session.evaluation_recipes.of(data, collate, "run.predict")
        return self._predict(recipe, fn, ema)

    def _predict(self, recipe: Recipe, fn: Callable[[Any], Any], ema: bool = False) -> list[Any]:
        session = self._session
        here = recipe.in_order or _data.is_in_memory(recipe.dataset)
        processes = 0 if here else session.settings.loader_workers
        with contextlib.ExitStack() as stack:
            loaders = stack.enter_context(contextlib.closing(Loaders([recipe], processes)))
            loaders.start()
            if ema and session.sharding.ended_with_part:
                checkpoint = session.worker.outcome().checkpoint
                stack.enter_context(average.from_checkpoint(session.tracked.modules, checkpoint))
            elif ema:
                session.worker.update_average()
                session.worker.swap_average()
                stack.callback(session.worker.swap_average)
            stack.enter_context(_modes.evaluating(session.tracked.modules.whole()))
            return session.predict(Source(loaders, 0), fn)

    def finish(self) -> None:
        """Ends the job at the step in hand, and saves it. `break` does this by itself."""
        if self._session.finished:
            return
        if not self._started:
            raise PermanentError("run.finish() is for a loop that has begun")
        # It may be running for a `break`, from where no exception can be raised.
        with _process.giving_up():
            self._session.context.stopping = True
            self._next()

    def _start(self) -> None:
        if self._started:
            raise PermanentError("a job's steps can be looped over once")
        self._started = True
        try:
            self._tracking.start(self._session.worker, self._session.stack)
            self._session.sharding.watch_steps()
            for warm_up in self._warm_ups:
                warm_up()
            if not self._warm_ups and self._session.is_worth_warming_up():
                _engine.warn(
                    "a worker that joins will compile in its first step, while the others wait. "
                    "Before the loop, give run.warm_up the function that step.backward gets"
                )
            self._session.start()
        except BaseException:
            self._close_if_unfinished()
            raise

    def _next(self) -> Step | None:
        if self._step is not None:
            self._step._session = None
        if changed := self._dataset_watch.first_change():
            _engine.warn(
                f"the script has changed the dataset's `{changed}`, but the loaders have copies "
                "of it, which do not see that. In the dataset, derive it from "
                "ballast.context().step or .epoch"
            )
        if self._session.context.stopping:
            self._session.worker.stop()
        info = None if self._session.finished else self._session.next()
        self._step = Step(self._session, info) if info else None
        if info:
            self._session.warn_of_ended_schedules()
        return self._step

    def _close_if_unfinished(self) -> None:
        """In a cluster the worker lives on, to report the exception that is on its way."""
        if not self._session.finished and _process.is_alone():
            self._session.close()

    def _at_exit(self) -> None:
        if not _process.is_alone():
            problem = _UNFINISHED if self._started else "the script ended before its loop began"
            _process.give_up(Error(problem))
        if self._started:
            print(f"ballast: nothing more was saved, because {_UNFINISHED}", file=sys.stderr)
        self._session.close()


def init(**training: Any) -> Run:
    """Joins the job that this process was started for, or with no cluster starts one of its own.

    It seeds Torch's, Python's and NumPy's generators, so make the model after it.

    Args:
        **training: Any field of the job spec's `training` but `optimizer`, and `checkpoint`, a
            dict of the spec's fields of that name. The spec's win.
    """
    with _process.giving_up():
        return Run(training)
