"""A worker's streams, as the engine's Source and Streams. python/binding calls these."""

import itertools
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ballast import _context, _engine
from ballast._errors import PermanentError
from ballast._loaders import Loaders
from ballast._recipe import Loaded
from ballast._streams.cursor import Position
from ballast._streams.recipe import Part, Progress, Result, StreamRequest
from ballast._values import Encoder

_START = pickle.dumps(Position())


def _share(total: int, parts: int, index: int) -> range:
    """As the engine's SplitRange."""
    each, extra = divmod(total, parts)
    return range(index * each + min(index, extra), (index + 1) * each + min(index + 1, extra))


class StreamSource:
    size = epoch_samples = batch_size = 0
    # It reads ahead by itself.
    aligned = shuffles = prefetches = False

    def __init__(self, loaders: Loaders, settings: _engine.Settings) -> None:
        """The streams are the loaders' first recipe."""
        self._loaders, self._settings = loaders, settings
        # One for each stream: as many as the job had replicas when it began.
        self._positions = [_START] * settings.replicas
        self._following = self._positions
        # The steps of this epoch that were short.
        self._short_steps = 0
        self._is_short = self._ends_epoch = self._has_merged = False
        # A thread for each loader, which keeps its replicas' streams open.
        self._threads = [ThreadPoolExecutor(1, "ballast-stream") for _ in range(loaders.count)]
        self._started: dict[tuple[Any, ...], Callable[[], Loaded]] = {}
        self._done: dict[tuple[Any, ...], tuple[Result, Loaded]] = {}
        self._latest = 0, 0, range(0), 1, 1

    def close(self) -> None:
        for each in self._threads:
            each.shutdown(wait=False, cancel_futures=True)

    def state_dict(self) -> Any:
        positions = [pickle.loads(each)._asdict() for each in self._positions]
        return {"positions": positions, "short_steps": self._short_steps}

    def load_state_dict(self, state: Any, /) -> None:
        self._positions = [pickle.dumps(Position(**each)) for each in state["positions"]]
        self._short_steps = state["short_steps"]
        self._started.clear()
        self._done.clear()

    def _start(
        self,
        positions: list[bytes],
        step: int,
        epoch: int,
        replica: int,
        replicas: int,
        passes: int,
    ) -> tuple[Any, ...]:
        key = step, replica, replicas, passes
        if key in self._started or key in self._done:
            return key
        batch, streams = self._settings.global_batch, len(positions)
        own = _share(batch, replicas, replica)
        # Just its own stream, unless the job has been cut into other replicas since it began.
        shares = [_share(batch, streams, stream) for stream in range(streams)]
        parts = tuple(
            Part(
                i,
                positions[i],
                len(its),
                slice(max(0, own.start - its.start), own.stop - its.start),
            )
            for i, its in enumerate(shares)
            if max(its.start, own.start) < min(its.stop, own.stop)
        )
        request = StreamRequest(self._settings.steps, step, epoch, replica, passes, streams, parts)

        def load() -> Loaded:
            return self._loaders.make(0, request, loader=replica)

        threads = self._threads
        self._started[key] = (
            threads[replica % len(threads)].submit(load).result if threads else load
        )
        return key

    def _finish(self, key: tuple[Any, ...]) -> tuple[Result, Loaded]:
        if key not in self._done:
            loaded = self._started.pop(key)()
            self._done[key] = pickle.loads(loaded.structure), loaded
            _tell_of_replay(key[0], key[1], self._done[key][0])
        return self._done[key]

    def read(
        self, step: int, epoch: int, first: int, end: int, replicas: int, passes: int
    ) -> bytes:
        if self._settings.global_batch < len(self._positions):
            raise PermanentError(
                f"the job has {len(self._positions)} streams, so it needs a global_batch of at "
                "least that"
            )
        self._latest = step, epoch, range(first, end), replicas, passes
        keys = [
            self._start(self._positions, step, epoch, replica, replicas, passes)
            for replica in range(first, end)
        ]
        self._started = {key: self._started[key] for key in keys if key in self._started}
        self._done = {key: self._done[key] for key in keys if key in self._done}
        return pickle.dumps([self._finish(key)[0].progress for key in keys])

    def merge(self, reports: list[bytes]) -> tuple[int, bool]:
        step, epoch, hosted, replicas, passes = self._latest
        progress: dict[int, Progress] = {}
        for each in itertools.chain.from_iterable(map(pickle.loads, reports)):
            progress |= each
        samples = sum(each.samples for each in progress.values())
        if samples == 0:
            raise PermanentError(
                f"the streams have no samples for epoch {epoch + 1}. A Stream's function must "
                "return a new iterable each time"
            )
        if not self._has_merged:
            # Or a state that cannot be saved would be named only at the first save.
            state = pickle.loads(progress[0].position).state
            Encoder(_context.context().device).encode(state, "the stream's state")
        self._has_merged, self._is_short = True, samples < self._settings.global_batch
        self._ends_epoch = all(each.ended for each in progress.values())
        self._following = [
            _START if self._ends_epoch else progress[i].position for i in range(len(progress))
        ]
        epoch += self._ends_epoch
        if step + 1 != self._settings.steps and not 0 < self._settings.epochs <= epoch:
            for replica in hosted:
                self._start(self._following, step + 1, epoch, replica, replicas, passes)
        return samples, self._ends_epoch

    def advance(self) -> None:
        self._positions = self._following
        self._short_steps += self._is_short
        step, epoch, hosted, *_ = self._latest
        if self._short_steps == 3 and self._is_short and epoch == 0 and 0 in hosted:
            _engine.warn(
                f"by step {step + 1} some streams have ended, so batches are short until the "
                "others do. Nothing is lost. More shards, of a like size, even them out"
            )
        if self._ends_epoch:
            self._short_steps = 0

    def make(
        self,
        step: int,
        epoch: int,
        replica: int,
        replicas: int,
        pass_: int,
        passes: int,
        *_: object,
    ) -> Loaded:
        key = self._start(self._positions, step, epoch, replica, replicas, passes)
        result, loaded = self._finish(key)
        structure, count, samples = result.passes[pass_]
        first = sum(each for _, each, _ in result.passes[:pass_])
        return Loaded(structure, loaded.tensors[first : first + count], samples)


def _tell_of_replay(step: int, replica: int, result: Result) -> None:
    cause = " and ".join(sorted(result.replay_causes))
    if result.replayed:
        _engine.warn(
            f"replica {replica} read {result.replayed} samples again to reach step {step + 1}, "
            f"which took {result.seconds:.1f} s. Its stream cannot seek, because of {cause}"
        )
    elif cause and (step, replica) == (0, 0):
        _engine.warn(
            f"the stream cannot seek, because of {cause}. After a fault, a resize or a resume it "
            "is read again up to its position"
        )
