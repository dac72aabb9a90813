"""A WebDataset, as a reader.

It has no state, and its shuffles are seeded by the clock. So Ballast deals out its shards and does
its shuffling, and the library's stages only read a shard or transform a block of samples.
"""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ballast._errors import PermanentError
from ballast._streams import readers
from ballast._streams.readers import Reader, Split

# Samples at a time, for the stages that transform them.
_BLOCK = 8
_SPLITTERS = {"single_node_only", "split_by_node", "split_by_worker"}
_OPENERS = {"FileCache", "StreamingOpen", "tarfile_samples", "url_opener"}
_GROUPERS = {"group_by_keys", "tarfile_samples"}
_SHUFFLES = {"detshuffle", "shuffle"}
_UNBATCHING = {"unbatched", "unlisted"}
_KEEPING_NOTHING = _UNBATCHING | {
    "associate", "decode", "extract_keys", "map", "map_dict", "map_tuple", "rename", "rename_keys",
    "rsample", "select", "to_tuple", "xdecode",
}  # fmt: skip


def _name_of(stage: Any) -> str:
    """Only the library's own have a bare name."""
    inner = stage.f if type(stage).__name__ == "FilterFunction" else stage
    named = inner if hasattr(inner, "__name__") else type(inner)
    if named.__module__.startswith("webdataset."):
        return str(named.__name__).lstrip("_")
    return f"{named.__module__}.{named.__name__}"


def _buffer_of(shuffle: Any) -> int:
    if hasattr(shuffle, "bufsize"):
        return int(shuffle.bufsize)
    return int(shuffle.args[0] if shuffle.args else shuffle.kw.get("bufsize", 1000))


def _refuse(what: str, remedy: str = "Read the shards in a ballast.Stream") -> PermanentError:
    return PermanentError(f"Ballast cannot take a WebDataset with {what}. {remedy}")


class _Pipeline:
    def __init__(self, dataset: Any) -> None:
        self._invoke = dataset.invoke
        self._shards, *stages = dataset.pipeline
        names = [_name_of(each) for each in stages]
        if _name_of(self._shards) not in ("ResampledShards", "SimpleShardList"):
            raise _refuse(f"a {_name_of(self._shards)} as its source")
        if _OPENERS.isdisjoint(names) or _GROUPERS.isdisjoint(names):
            raise _refuse("no stage that reads tar files")
        first = next(i for i, name in enumerate(names) if name in _OPENERS)
        end = next(i for i, name in enumerate(names) if name in _GROUPERS) + 1
        if others := set(names[:first]) - _SPLITTERS - _SHUFFLES:
            raise _refuse(f"{min(others)} over its shards", "Leave it out: Ballast deals them out")
        batching = [name for name in names if name in {"batched", *_UNBATCHING}]
        if batching[-1:] == ["batched"]:
            raise _refuse("`batched`", "Leave it out: Ballast makes the batches")
        if caches := {"Cached", "LMDBCached"}.intersection(names):
            raise _refuse(f"a {min(caches)} stage", "A replica's shards change, so leave it out")
        self.splits_by_node = "split_by_node" in names
        self._shuffles_shards = getattr(self._shards, "seed", None) is not None or any(
            _buffer_of(each) > 1 for each in stages[:first] if _name_of(each) in _SHUFFLES
        )
        self._reading = stages[first:end]
        self._rest = [each for each in stages[end:] if _name_of(each) != "check_empty"]

    def _through(self, stages: list[Any], items: Iterable[Any]) -> Iterator[Any]:
        return functools.reduce(lambda got, stage: self._invoke(stage, got), stages, iter(items))

    def _samples(self, split: Split) -> Reader:
        urls = self._shards.urls

        def read_shard(shard: int, skip: int) -> Iterator[Any]:
            samples = self._through(self._reading, [{"url": urls[shard]}])
            return itertools.islice(samples, skip, None)

        def resample(turn: int) -> tuple[int, bool] | None:
            return (
                (split.seed_for(turn) % len(urls), False) if turn < self._shards.nshards else None
            )

        split = dataclasses.replace(split, shuffles_shards=self._shuffles_shards)
        resampled = _name_of(self._shards) == "ResampledShards"
        shard_at = resample if resampled else readers.one_by_one(readers.deal(len(urls), split))
        return readers.from_shards(shard_at, lambda i: [functools.partial(read_shard, i)], split)

    def _add(self, reader: Reader, stage: Any, seed: int, split: Split) -> Reader:
        name = _name_of(stage)
        if name in _SHUFFLES:
            return readers.shuffled(reader, max(1, _buffer_of(stage)), seed)
        if name in _KEEPING_NOTHING:
            return readers.transformed(
                reader, _BLOCK, lambda block, _: self._through([stage], block), seed
            )

        def run() -> Iterator[Any]:
            return self._through([stage], (item for item, _ in reader(None)))

        return readers.replayed(run, seed, f"its stage {name}", split.replays)

    def one_pass(self, split: Split) -> Reader:
        reader = self._samples(split)
        for i, stage in enumerate(self._rest):
            reader = self._add(reader, stage, split.seed_for("stage", i), split)
        return reader


def outline(dataset: Any) -> str:
    """What a position depends on."""
    shards, *stages = dataset.pipeline
    names = [
        f"shuffle({_buffer_of(each)})" if _name_of(each) in _SHUFFLES else _name_of(each)
        for each in stages
    ]
    return " ".join([f"{len(shards.urls)} shards", *names])


def reader_of(dataset: Any, split: Split, is_own: bool) -> Reader:
    """With `is_own`, the dataset was made for this one replica."""
    pipeline = _Pipeline(dataset)
    if is_own and not pipeline.splits_by_node:
        split = split.whole(own_seed=True)
    if dataset.repetitions == 1:
        return pipeline.one_pass(split)
    passes = None if dataset.repetitions == sys.maxsize else dataset.repetitions
    reader = readers.chained(lambda turn: pipeline.one_pass(split.below(turn)), passes)
    return readers.sliced(reader, 0, dataset.nsamples) if dataset.nsamples > 0 else reader
