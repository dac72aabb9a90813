"""Makes one replica's micro-batches for a step, from the streams. It runs in a loader."""

import contextlib
import dataclasses
import functools
import pickle
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from ballast import _context, _generators, _packing
from ballast._errors import Location, PermanentError
from ballast._recipe import Collate, Loaded, Recipe
from ballast._streams.cursor import Cursor, Position, Stream


class Part(NamedTuple):
    """What one stream gives to a step, and which of that is the replica's."""

    stream: int
    position: bytes
    samples: int
    own: slice


class StreamRequest(NamedTuple):
    total_steps: int
    step: int
    epoch: int
    replica: int
    passes: int
    streams: int
    parts: tuple[Part, ...]


class Progress(NamedTuple):
    """Of one stream, by a step. Positions pass between a job's processes as pickles."""

    samples: int
    ended: bool
    position: bytes


class Result(NamedTuple):
    progress: dict[int, Progress]
    # For each pass, its structure and its numbers of tensors and of samples.
    passes: list[tuple[bytes, int, int]]
    # Why it cannot seek, and how many samples it has just read again in how many seconds.
    replay_causes: set[str]
    replayed: int
    seconds: float


class _WithoutStep(_context.Context):
    def __getattribute__(self, name: str) -> Any:
        if name == "step":
            raise PermanentError(
                "a stream is read ahead and again, so it cannot follow context().step. It can "
                "follow context().epoch, and `collate` can follow the step"
            )
        return super().__getattribute__(name)


@contextlib.contextmanager
def reading(epoch: int) -> Iterator[None]:
    context = _context.context()
    _context.current = _WithoutStep(**vars(context))
    _context.current.epoch = epoch
    try:
        yield
    finally:
        _context.current = context


@contextlib.contextmanager
def _located(request: StreamRequest, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(Location(f"in step {request.step + 1}, while {what}"))
        raise


class StreamRecipe(Recipe):
    def __init__(self, data: Any, collate: Collate | None, seed: int) -> None:
        super().__init__(data, collate)
        self.seed = seed
        # By replica and stream, each with the step that it can read next.
        self._cursors: dict[tuple[int, int], tuple[int, Cursor]] = {}
        self._padding: list[Any] = []

    def make(self, request: Any, copy: bool = True) -> Loaded:
        """The structure is a pickled Result, and the tensors are those of all passes."""
        context = _context.context()
        context.step, context.epoch = request.step, request.epoch
        context.total_steps, context.evaluating = request.total_steps, False
        start, samples, progress = time.monotonic(), [], {}
        causes: set[str] = set()
        replayed = 0
        for part in request.parts:
            before = pickle.loads(part.position)
            what = f"reading stream {part.stream} after its first {before.read} samples"
            with _located(request, what), reading(request.epoch):
                read, position, cursor = self._read(request, part, before)
            samples += read[part.own]
            progress[part.stream] = Progress(len(read), position.ended, pickle.dumps(position))
            if cursor:
                causes |= cursor.replays.causes
                replayed += cursor.replays.items
                cursor.replays.items = 0
        seconds = time.monotonic() - start
        passes, tensors = [], []
        for i, own in enumerate(np.array_split(np.arange(len(samples)), request.passes)):
            batch = [samples[each] for each in own] or self._padding_for(request.streams)
            _generators.seed_all(
                _generators.derive(self.seed, "collate", request.step, request.replica, i)
            )
            # `collate` may use the same memory for the next pass.
            with _located(request, f"collating the samples of replica {request.replica}"):
                collated = (self.collate or default_collate)(batch)
            structure, made = _packing.split(collated, copy or i + 1 < request.passes)
            passes.append((structure, len(made), len(own)))
            tensors += made
        result = Result(progress, passes, causes, replayed, seconds)
        return Loaded(pickle.dumps(result), tensors, len(samples))

    def _read(
        self, request: StreamRequest, part: Part, position: Position
    ) -> tuple[list[Any], Position, Cursor | None]:
        key = request.replica, part.stream
        next_step, cursor = self._cursors.pop(key, (None, None))
        # Those of replicas that have moved to another worker.
        self._cursors = {k: v for k, v in self._cursors.items() if v[0] >= request.step}
        if position.ended:
            return [], position, None
        open_at = functools.partial(
            Cursor, self.dataset, part.stream, request.streams, self.seed, request.epoch
        )
        if cursor is None or next_step != request.step:
            cursor = open_at(position)
        samples, after = cursor.take(part.samples)
        if (request.epoch, position.read) == (0, 0) and not after.ended:
            cursor = _checked(cursor, open_at, after)
        if not after.ended:
            self._cursors[key] = request.step + 1, cursor
        return samples, after, cursor

    def _padding_for(self, streams: int) -> list[Any]:
        """The same on every worker. A copy, because `collate` may change it."""
        for stream in range(streams):
            self._padding = self._padding or self.first_samples(stream, streams, 1)
        if not self._padding:
            raise PermanentError("the training data is empty")
        return [pickle.loads(pickle.dumps(self._padding[0]))]

    def first_samples(self, stream: int, streams: int, count: int) -> list[Any]:
        with reading(0):
            return Cursor(self.dataset, stream, streams, self.seed, 0, Position()).take(count)[0]


def _checked(cursor: Cursor, open_at: Any, position: Position) -> Cursor:
    """Tries a resume at once, and not first when a worker is lost."""
    if not cursor.has_own_state and not cursor.replays.causes:
        return cursor
    resumed: Cursor = open_at(position)
    name = type(cursor.made).__name__
    if resumed.made is cursor.made and (cursor.has_own_state or isinstance(cursor.made, Iterator)):
        raise PermanentError(f"a Stream's function must return a new {name} each time")
    if resumed.goes_on_like(cursor):
        fresh: Cursor = open_at(position)
        fresh.replays.items = 0
        return fresh
    if cursor.has_own_state:
        raise PermanentError(
            f"after load_state_dict, the {name} does not go on with the samples that it would have "
            "given next. Its state must be up to date before each `yield`, and cover its buffers "
            "and its order. With no state_dict it would be replayed"
        )
    raise PermanentError(
        f"the {name} gives other samples each time that it is read, so some would be lost and "
        "others repeated. Seed its own generators and the shuffles of any dataset inside it, or "
        "let it draw from the global generators"
    )


@dataclasses.dataclass
class FirstSamples(Recipe):
    """A few of them as they are, for a fingerprint."""

    streams: int = 1

    def make(self, request: Any, copy: bool = True) -> Loaded:
        # Where it can, it does not depend on the replicas.
        streams = self.streams if isinstance(self.dataset.dataset, Stream) else 1
        samples = self.dataset.first_samples(0, streams, 4)
        return Loaded(*_packing.split(samples, copy), len(samples))
