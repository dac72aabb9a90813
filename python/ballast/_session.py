"""The engine's calls, with what Python must do around each. A front end is a loop over these."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ballast import (
    _compile,
    _context,
    _engine,
    _lazy,
    _packing,
    _passes,
    _process,
    _torch_private,
    _torch_setup,
)
from ballast._data import EvaluationRecipes
from ballast._errors import PermanentError, describe
from ballast._loaders import Loaders, Source
from ballast._recipe import Recipe
from ballast._sharding.guards import Guards
from ballast._streams.recipe import FirstSamples, StreamRecipe
from ballast._streams.source import StreamSource
from ballast._trace import Trace
from ballast._tracked import Tracked

# No identifier, so nothing that a user tracks has this name.
_STREAMS = "data.streams"

_open: "Session | None" = None


class Session:
    def __init__(self, training: Mapping[str, Any], caller: str) -> None:
        """Joins the job, opens the device and seeds the generators."""
        global _open
        if _open is not None and _process.is_alone():
            _open.close()  # As when a notebook's cell is run again.
        _torch_private.check()
        self.tracked = Tracked()
        self.finished = False
        self._trace: Trace | None = None
        self._schedule_problems = {""}
        with contextlib.ExitStack() as stack:
            _torch_setup.enter(stack)
            self.worker = _process.join(self.tracked, training, caller)
            _compile.enter(stack, self.worker)
            # Undone when training ends.
            self.stack = stack.pop_all()
        _open = self
        self.sharding = Guards(self.worker, self.tracked, self.stack)
        self.settings = self.worker.settings()
        self.evaluation_recipes = EvaluationRecipes(self.settings.seed)
        self.device = torch.device(self.worker.device())
        self.dtype = torch.float64 if self.settings.float64 else torch.float32
        if self.device.type == "cuda":
            # Or seeds that the script set earlier would take effect in the middle of a step.
            torch.cuda.init()
            self.worker.seed_for_model()
        self.context = _context.current = _context.Context(self.device)
        self.context.total_steps = self.settings.steps
        self.context.is_main = self.worker.is_main()

    def set_data(self, recipe: Recipe, others: Sequence[Recipe] = ()) -> list[Source]:
        """Returns the sources of `others`, which share the training data's loaders."""
        streamed = isinstance(recipe, StreamRecipe)
        plain = (
            FirstSamples(recipe, None, streams=self.settings.replicas)
            if streamed
            else Recipe(recipe.dataset, list)
        )
        self._loaders = Loaders([recipe, *others, plain], self.settings.loader_workers)
        self.stack.callback(self._loaders.close)
        self.data: Source | StreamSource
        if streamed:
            self.data = self.tracked.objects[_STREAMS] = StreamSource(self._loaders, self.settings)
            self.stack.callback(self.data.close)
        else:
            self.data = Source(self._loaders, 0)
        self.worker.set_data(self.data)
        self.context.total_steps = self.worker.total_steps()
        self._loaders.start()
        return [Source(self._loaders, 1 + i) for i in range(len(others))]

    def is_worth_warming_up(self) -> bool:
        """Whether other workers might wait while this one compiles."""
        return self.settings.numerics >= 2 and not _process.is_alone() and _compile.is_used()

    def warm_up(self, function: Callable[[Any], Any]) -> None:
        """Before `start`, which says that the worker is ready."""
        self.tracked.modules.refresh()
        if _lazy.waiting(self.tracked.modules):
            _engine.warn("a model with lazy layers is not warmed up. Run it once when you make it")
            return
        try:
            self.worker.warm_up(_passes.as_loss(function))
        except PermanentError:
            raise
        except Exception as error:
            # It has no peers and the first step's state, which may be all that is wrong.
            _engine.warn(f"the warm-up failed, so a step will compile instead: {describe(error)}")

    def start(
        self,
        evaluations: bool = False,
        follows: bool = False,
        restartable: bool = False,
        uniform: bool = False,
    ) -> None:
        """See LoopOptions in the engine."""
        fingerprint = self._loaders.fingerprint(-1, self.data.size)
        self.tracked.start(self.device, self.settings.has_average, fingerprint)
        self._trace = Trace.open(self.tracked.modules, self.stack)
        self.worker.start(evaluations, follows, restartable, uniform)

    def next(self) -> _engine.StepInfo | None:
        context = self.context
        self.sharding.before_boundary()
        info = self.worker.next()
        self._follow_engine()
        if info is None:
            self.finished = True
            self.sharding.after_loop()
            context.step = context.total_steps = self.worker.total_steps()
            self._release()
        else:
            context.step, context.epoch = info.number, info.epoch
            context.total_steps = info.total_steps
        return info

    def backward(
        self,
        function: Callable[[Any], Any],
        name: str = "",
        take_output: Callable[[], bytes] | None = None,
    ) -> _engine.BackwardResult:
        if self._trace is not None:
            self._trace.add_variables(self.context.step + 1)
        lazy = self.materialize(self.data, function)
        result = self.worker.backward(_passes.as_loss(function), name, take_output)
        _lazy.check_still_lazy(self.tracked.modules, lazy)
        self._follow_engine()
        return result

    def predict(self, data: Source, function: Callable[[Any], Any]) -> list[Any]:
        lazy = self.materialize(data, function) if data.size else set()
        results = self.worker.predict(data, _passes.as_prediction(function))
        _lazy.check_still_lazy(self.tracked.modules, lazy)
        self._follow_engine()
        return [_packing.loads(each) for each in results]

    def from_main(self, mine: bytes) -> bytes:
        shared = self.worker.from_main(mine)
        self._follow_engine()
        return shared

    def warn_of_ended_schedules(self) -> None:
        context = self.context
        problems = {each.schedule_problem() for each in self.tracked.optimizations.values()}
        for problem in problems - self._schedule_problems:
            self._schedule_problems.add(problem)
            if context.is_main:
                _engine.warn(f"at step {context.step + 1} of {context.total_steps}, {problem}")

    def _follow_engine(self) -> None:
        self.context.is_main = self.worker.is_main()
        self.sharding.follow_engine()

    def materialize(self, data: Source | StreamSource, function: Callable[[Any], Any]) -> set[str]:
        return _lazy.materialize(self.worker, self.tracked.modules, data, function)

    def close(self) -> None:
        """Whether or not training has ended. Nothing is saved."""
        self.worker.close()
        self._release()
        if _context.current is self.context:
            _context.current = None

    def _release(self) -> None:
        global _open
        if _open is self:
            _open = None
        self.stack.close()
