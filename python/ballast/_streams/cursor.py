"""One stream of any kind, open at a position."""

import copy
import dataclasses
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ballast import _generators
from ballast._errors import PermanentError
from ballast._streams.readers import Reader, Replays, Split

_END = object()
_COMPARED = 16
_ADAPTERS = [
    ("datasets", "IterableDataset", "huggingface"),
    ("webdataset", "DataPipeline", "webdataset"),
]


@dataclasses.dataclass(frozen=True)
class Stream:
    """Data that each replica reads in order.

    `make(replica, replicas)` returns a new iterable of that replica's samples, for one epoch. If
    that has `state_dict` and `load_state_dict` it resumes at once, and otherwise it is read again
    up to its position.
    """

    make: Callable[[int, int], Iterable[Any]]

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise PermanentError(
                "ballast.Stream takes a function of `replica` and `replicas`, not "
                + type(self.make).__name__
            )


class Position(NamedTuple):
    """Where a stream stands in its epoch."""

    read: int = 0
    """How many samples it has given, with any that were other replicas'."""
    ended: bool = False
    state: Any = None
    outline: str = ""
    """Of the library's dataset that `state` is for."""


def _adapter_for(data: Any) -> Any:
    """The module that makes a reader of it, or None."""
    for library, kind, adapter in _ADAPTERS:
        # Without importing a library that the script does not use.
        if library in sys.modules and isinstance(data, getattr(sys.modules[library], kind)):
            return importlib.import_module(f"ballast._streams.{adapter}")
    return None


def check(data: Any, name: str) -> None:
    """Raises what opening it would, as far as that takes no reading."""
    if isinstance(data, Stream):
        return
    if adapter := _adapter_for(data):
        adapter.reader_of(data, Split(0, 1, 0, Replays()), is_own=False)
        return
    if isinstance(data, Iterator) and not hasattr(data, "state_dict"):
        raise PermanentError(
            f"`{name}` is a {type(data).__name__}, which can be read only once. Give "
            "ballast.Stream a function that makes it for one replica"
        )
    _own_copy(data)


def _own_copy(data: Any) -> Any:
    try:
        return copy.deepcopy(data)
    except (TypeError, copy.Error) as error:
        raise PermanentError(
            f"each replica needs a {type(data).__name__} of its own, and it cannot be copied "
            f"({error}). Give ballast.Stream a function that makes it for one replica"
        ) from None


class _Reading:
    """A reader, as an iterable with state."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._position = reader, None

    def __iter__(self) -> Iterator[Any]:
        for sample, self._position in self._reader(self._position):  # noqa: B020
            yield sample

    def state_dict(self) -> Any:
        return self._position

    def load_state_dict(self, state: Any) -> None:
        self._position = state


class Cursor:
    """It reads one sample ahead, to know whether the stream has ended."""

    def __init__(
        self, data: Any, stream: int, streams: int, seed: int, epoch: int, position: Position
    ) -> None:
        """It reseeds the global generators."""
        self.replays = Replays()
        self._seed = _generators.derive(seed, "stream", epoch)
        self._stream, self._stride = stream, 1
        _generators.seed_all(self._seed)
        is_own = isinstance(data, Stream)
        self.made: Any = data.make(stream, streams) if is_own else data
        if not isinstance(self.made, Iterable):
            raise PermanentError(
                f"a Stream's function must return an iterable, not {type(self.made).__name__}"
            )
        reader, self._outline = None, ""
        if adapter := _adapter_for(self.made):
            split = Split(stream, streams, self._seed, self.replays)
            reader = adapter.reader_of(self.made, split, is_own)
            self._outline = adapter.outline(self.made)
        elif not is_own:
            self.made, self._stride = _own_copy(data), streams
        self._source: Any = _Reading(reader) if reader else self.made
        self.has_own_state = not reader and all(
            hasattr(self._source, each) for each in ("state_dict", "load_state_dict")
        )
        self._seek(epoch, position)

    def _seek(self, epoch: int, position: Position) -> None:
        if position.read and position.outline != self._outline:
            raise PermanentError(
                f"the stream has changed from [{position.outline}] to [{self._outline}], so its "
                "saved position means nothing. Change it back, or submit a new job with this "
                "checkpoint as training.init_from"
            )
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)
        self._can_seek = self.has_own_state or isinstance(self._source, _Reading)
        self._read = 0
        if not self._can_seek:
            self.replays.causes.add(f"a {type(self._source).__name__} with no state_dict")
            self.replays.items += position.read
        elif position.read:
            self._source.load_state_dict(copy.deepcopy(position.state))
            self._read = position.read
        self._samples = iter(self._source)
        while self._read < position.read:
            if self._next() is _END:
                raise PermanentError(
                    f"stream {self._stream} had reached sample {position.read}, and now ends after "
                    f"{self._read}. The data has changed"
                )
        self._ahead = self._next_own()

    def _next(self) -> Any:
        # A reader seeds its own stages.
        if self._source is self.made:
            # The first is seeded alike in all streams, because a generator may shuffle its files
            # there. So is all of a source that every replica reads through.
            own = self._stream if self._read and self._stride == 1 else 0
            _generators.seed_all(_generators.derive(self._seed, own, self._read))
        sample = next(self._samples, _END)
        self._read += sample is not _END
        return sample

    def _next_own(self) -> Any:
        while (sample := self._next()) is not _END:
            if (self._read - 1 - self._stream) % self._stride == 0:
                break
        return sample

    def take(self, count: int) -> tuple[list[Any], Position]:
        """Up to `count` samples, and the position after them."""
        samples = []
        while self._ahead is not _END:
            samples.append(self._ahead)
            if len(samples) == count:
                state = copy.deepcopy(self._source.state_dict()) if self._can_seek else None
                position = Position(self._read, False, state, self._outline)
            self._ahead = self._next_own()
            if len(samples) == count and self._ahead is not _END:
                return samples, position
        return samples, Position(self._read, True)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(iter(lambda: self.take(1)[0], []))

    def goes_on_like(self, other: "Cursor") -> bool:
        """It reads from both."""
        return _seem_equal(self.take(_COMPARED)[0], other.take(_COMPARED)[0])


def _seem_equal(a: Any, b: Any) -> bool:
    """True also where it cannot tell."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_seem_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_seem_equal, a, b))
    if isinstance(a, torch.Tensor | np.ndarray) and getattr(a, "dtype", None) != object:  # noqa: E721
        return a.shape == b.shape and bool(((a == b) | (a != a)).all())
    return not isinstance(a, int | float | str | bytes | np.generic) or bool(a == b or a != a)
