"""Stages of a pipeline that can start again after any item, without reading all before it.

A reader is given a position, or None for the start. It yields each later item with the position
that follows that item. A position is a few numbers: a buffer is never in it, but is filled again.
"""

import bisect
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Protocol

from ballast import _generators

Items = Iterator[tuple[Any, Any]]
Reader = Callable[[Any], Items]
Stop = Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]


@dataclasses.dataclass
class Replays:
    """What a stream has that cannot seek, and how many items it has read again for that."""

    causes: set[str] = dataclasses.field(default_factory=set)
    items: int = 0


@dataclasses.dataclass(frozen=True)
class Split:
    """The part of a dataset that one reader has."""

    index: int
    count: int
    # The same for all parts of one dataset. It follows the job's seed and the epoch.
    seed: int
    replays: Replays
    shuffles_shards: bool = False

    def seed_for(self, *purpose: object) -> int:
        return _generators.derive(self.seed, self.index, *purpose)

    def whole(self, own_seed: bool = False) -> "Split":
        """All of the dataset, in order. With `own_seed`, it is one that no other part reads."""
        return Split(0, 1, self.seed_for("own") if own_seed else self.seed, self.replays)

    def below(self, *name: object) -> "Split":
        """For a stage's input, which must not draw the stage's numbers."""
        return dataclasses.replace(self, seed=_generators.derive(self.seed, *name))


class Segment(Protocol):
    def __call__(self, skip: int, /) -> Iterable[Any]:
        """The items after the first `skip`."""


def seeded(items: Iterable[Any], seed: int) -> Iterator[Any]:
    """What is drawn for an item then depends only on its place."""
    _generators.seed_all(seed)
    for number, item in enumerate(items):
        yield item
        _generators.seed_all(_generators.derive(seed, number))


def deal(shards: int, split: Split) -> list[tuple[int, bool]]:
    """A part's shards, and whether each is shared. Those that do not go round are, by all parts."""
    order = list(range(shards))
    if split.shuffles_shards:
        random.Random(split.seed).shuffle(order)
    whole = shards - shards % split.count
    own = order[split.index : whole : split.count]
    return [(each, False) for each in own] + [(each, True) for each in order[whole:]]


def from_shards(
    shard_at: Callable[[int], tuple[int, bool] | None],
    segments_of: Callable[[int], Sequence[Segment]],
    split: Split,
) -> Reader:
    """`shard_at` gives what `deal` does, one by one. A segment is the most that is skipped."""

    def read(position: Any) -> Items:
        turn, segment, skip, row = position or (0, 0, 0, 0)
        while (dealt := shard_at(turn)) is not None:
            shard, shared = dealt
            for each in segments_of(shard)[segment:]:
                for item in each(skip):
                    skip += 1
                    row += shared
                    if not shared or (row - 1) % split.count == split.index:
                        yield item, (turn, segment, skip, row)
                segment, skip = segment + 1, 0
            turn, segment = turn + 1, 0

    return read


def one_by_one(dealt: Sequence[tuple[int, bool]]) -> Callable[[int], tuple[int, bool] | None]:
    return lambda turn: dealt[turn] if turn < len(dealt) else None


def replayed(make: Callable[[], Iterable[Any]], seed: int, cause: str, replays: Replays) -> Reader:
    """For what cannot seek: it is read again from its start."""
    replays.causes.add(cause)

    def read(position: Any) -> Items:
        replays.items += position or 0
        _generators.seed_all(seed)
        yield from itertools.islice(zip(seeded(make(), seed), itertools.count(1)), position, None)

    return read


def transformed(
    reader: Reader,
    size: int | None,
    transform: Callable[[list[Any], int], Iterable[Any]],
    seed: int,
) -> Reader:
    """`transform` is given `size` items at a time and the count of those before, and keeps none."""

    def read(position: Any) -> Items:
        before, done, skip = position or (None, 0, 0)
        source = reader(before)
        while block := list(itertools.islice(source, size)):
            _generators.seed_all(_generators.derive(seed, done))
            results = list(transform([item for item, _ in block], done))
            for i in range(skip, len(results)):
                yield results[i], (before, done, i + 1)
            before, done, skip = block[-1][1], done + len(block), 0

    return read


def shuffled(reader: Reader, size: int, seed: int) -> Reader:
    """Permutes each run of `size` items."""

    def read(position: Any) -> Items:
        before, number, skip = position or (None, 0, 0)
        source = reader(before)
        block = list(itertools.islice(source, size))
        while block:
            after = block[-1][1]
            random.Random(_generators.derive(seed, number)).shuffle(block)
            following: list[Any] = []
            for i in range(skip, len(block)):
                yield block[i][0], (before, number, i + 1)
                # Bit by bit, so that no one step waits for a whole buffer.
                following += itertools.islice(source, 1)
            block = following + list(itertools.islice(source, size - len(following)))
            before, number, skip = after, number + 1, 0

    return read


def sliced(reader: Reader, start: int, stop: int | None = None, step: int = 1) -> Reader:
    def read(position: Any) -> Items:
        inner, done = position or (None, 0)
        left = None if stop is None else max(0, stop - done)
        for number, (item, after) in enumerate(itertools.islice(reader(inner), left), done):
            if number >= start and (number - start) % step == 0:
                yield item, (after, number + 1)

    return read


def chained(reader_at: Callable[[int], Reader], count: int | None) -> Reader:
    """With no `count` it goes on until a reader is empty."""

    def read(position: Any) -> Items:
        turn, inner = position or (0, None)
        while count is None or turn < count:
            empty = inner is None
            for item, after in reader_at(turn)(inner):
                empty = False
                yield item, (turn, after)
            if empty and count is None:
                return
            turn, inner = turn + 1, None

    return read


def interleaved(
    reader_at: Callable[[int, int], Reader],
    count: int,
    stop: Stop,
    weights: Sequence[float] | None = None,
    seed: int = 0,
) -> Reader:
    """Takes from each source in turn, or with `weights` from one at random.

    `reader_at` is given a source's number, and how often that has been read through.
    """
    used = [i for i in range(count) if weights is None or weights[i] > 0]
    bounds = list(itertools.accumulate(each for each in weights or () if each > 0))
    is_over = any if stop == "first_exhausted" else all
    repeats = stop == "all_exhausted"

    def choose(draw: int) -> int:
        if weights is None:
            return draw % count
        return bisect.bisect_left(bounds, _generators.derive(seed, draw) / 2**64 * bounds[-1])

    def read(position: Any) -> Items:
        draws, positions, laps = position or (0, [None] * len(used), [0] * len(used))
        positions, laps = list(positions), list(laps)

        def open_source(i: int) -> Items:
            return reader_at(used[i], laps[i])(positions[i]) if repeats or not laps[i] else iter(())

        sources = [open_source(i) for i in range(len(used))]
        ahead = [next(each, None) for each in sources]
        laps = [lap or int(each is None) for lap, each in zip(laps, ahead, strict=True)]
        while not is_over(laps):
            i, draws = choose(draws), draws + 1
            if (taken := ahead[i]) is None:
                continue
            item, positions[i] = taken
            ahead[i] = next(sources[i], None)
            if ahead[i] is None:
                positions[i], laps[i] = None, laps[i] + 1
                sources[i] = open_source(i)
                ahead[i] = next(sources[i], None)
            yield item, (draws, tuple(positions), tuple(laps))

    return read
