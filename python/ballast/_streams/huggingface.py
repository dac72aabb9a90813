"""A Hugging Face IterableDataset, as a reader.

Its own state_dict drops what is in a buffer. So whatever in its tree of stages keeps or orders rows
is done by Ballast's readers, and the library's stages only read a shard or transform a block. Rows
pass between stages as dicts or, where the library would pass tables, as tables of one row.
"""

import copy
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from datasets import iterable_dataset as library

from ballast import _generators
from ballast._errors import PermanentError
from ballast._streams import readers
from ballast._streams.readers import Items, Reader, Split

# Rows at a time, for a stage that has no batch of its own.
_BLOCK = 32
_SIZES = ("batch_size", "buffer_size", "n")
_REORDERING = {
    "BufferShuffledExamplesIterable",
    "CyclingMultiSourcesExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
}


class _Given(library._BaseExamplesIterable):  # type: ignore[misc]
    """Stands for the input of one of the library's stages."""

    def __init__(self, like: Any, rows: Callable[[bool], Iterable[Any]]) -> None:
        super().__init__()
        self._like, self._rows = like, rows
        self._sleep_on_threads_shutdown = False

    is_typed = property(lambda self: self._like.is_typed)
    features = property(lambda self: self._like.features)
    iter_arrow = property(lambda self: self._like.iter_arrow and self._iter_arrow)

    def __iter__(self) -> Items:
        return enumerate(self._rows(False))

    def _iter_arrow(self) -> Items:
        return enumerate(self._rows(True))

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict: dict[str, Any] = {}
        return self._state_dict


def _children(node: Any) -> list[Any]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else getattr(node, "ex_iterables", [])


def _walk(node: Any) -> Iterator[Any]:
    yield node
    for child in _children(node):
        yield from _walk(child)


def _rows_of(node: Any, arrow: bool) -> Iterator[Any]:
    if not arrow:
        return (row for _, row in node)
    return (table.slice(i, 1) for _, table in node.iter_arrow() for i in range(len(table)))


def _seed_of(node: Any) -> int:
    return int(copy.deepcopy(node.generator).integers(2**63))


@dataclasses.dataclass(frozen=True)
class _Wanted:
    """What a stage asks of its input."""

    split: Split
    arrow: bool
    # A shuffle mixes several groups of a part's shards, and each group has a reader of its own.
    group: int = 0
    groups: int = 1

    def open(self, node: Any, name: object = 0, **changes: Any) -> Reader:
        changes.setdefault("split", self.split.below(name))
        wanted = dataclasses.replace(self, **changes)
        return _STAGES.get(type(node).__name__, _unknown)(node, wanted)

    def seed(self, *more: object) -> int:
        return self.split.seed_for(self.group, *more)

    def thin(self, whole: Reader) -> Reader:
        first = self.split.index + self.split.count * self.group
        return readers.sliced(whole, first, step=self.split.count * self.groups)


def _read_segment(segment: Any, wanted: _Wanted, seed: int, skip: int) -> Iterator[Any]:
    if not segment.iter_arrow:
        wanted.split.replays.items += skip
        yield from itertools.islice(readers.seeded(_rows_of(segment, False), seed), skip, None)
        return
    arrow = wanted.arrow
    for _, table in segment.iter_arrow():
        for start in range(skip, len(table), 1 if arrow else _BLOCK):
            yield from [table.slice(start, 1)] if arrow else table.slice(start, _BLOCK).to_pylist()
        skip = max(0, skip - len(table))


def _source(node: Any, wanted: _Wanted) -> Reader:
    if not node.iter_arrow:
        wanted.split.replays.causes.add("the generator that makes its shards")
    # Once, because the library would do it for each shard.
    shards = library._split_gen_kwargs(node.kwargs, max_num_jobs=node.num_shards)

    def segments_of(shard: int) -> list[readers.Segment]:
        one = copy.copy(node)
        one.kwargs = shards[shard]
        # A Parquet file falls into its row groups.
        parts = one.reshard_data_sources()

        def read(part: int, skip: int) -> Iterator[Any]:
            seed = _generators.derive(wanted.split.seed, shard, part)
            segment = parts.shard_data_sources(parts.num_shards, part)
            return _read_segment(segment, wanted, seed, skip)

        return [functools.partial(read, part) for part in range(parts.num_shards)]

    dealt = readers.deal(node.num_shards, wanted.split)[wanted.group :: wanted.groups]
    return readers.from_shards(readers.one_by_one(dealt), segments_of, wanted.split)


def _in_blocks(node: Any, wanted: _Wanted, size: int | None, takes_arrow: bool) -> Reader:
    def transform(block: list[Any], before: int) -> Iterator[Any]:
        if takes_arrow:
            block = [pa.concat_tables(block, promote_options="permissive").combine_chunks()]
        stage = copy.copy(node)
        stage.ex_iterable, stage._state_dict = _Given(node.ex_iterable, lambda _: block), None
        if getattr(stage, "with_indices", False):
            stage._init_state_dict()["previous_state_example_idx"] = before
        return _rows_of(stage, wanted.arrow)

    source = wanted.open(node.ex_iterable, arrow=takes_arrow)
    return readers.transformed(source, size, transform, wanted.seed())


def _batch_of(node: Any) -> int | None:
    return node.batch_size if (node.batch_size or 0) > 0 else None


def _map(node: Any, wanted: _Wanted) -> Reader:
    if inspect.iscoroutinefunction(node.function) or node.is_batch_accumulate_arrow_table_function:
        return _unknown(node, wanted)
    if node.with_indices:
        return _over_all_rows(node, wanted, _map_blocks, "`with_indices` or `add_column`")
    return _map_blocks(node, wanted)


def _map_blocks(node: Any, wanted: _Wanted) -> Reader:
    on_tables = bool(node.formatting and node.formatting.is_table)
    alone = 1 if on_tables else _BLOCK
    return _in_blocks(node, wanted, _batch_of(node) if node.batched else alone, on_tables)


def _rebatch(node: Any, wanted: _Wanted) -> Reader:
    has_arrow = bool(node.ex_iterable.iter_arrow)
    if not wanted.arrow or (has_arrow and not node.drop_last_batch):
        return wanted.open(node.ex_iterable)
    return _in_blocks(node, wanted, _batch_of(node), has_arrow)


def _format(node: Any, wanted: _Wanted) -> Reader:
    return _in_blocks(node, wanted, _BLOCK, bool(node.ex_iterable.iter_arrow))


def _select(node: Any, wanted: _Wanted) -> Reader:
    return _in_blocks(node, wanted, _BLOCK, wanted.arrow)


def _shuffle(node: Any, wanted: _Wanted) -> Reader:
    split = dataclasses.replace(wanted.split.below(_seed_of(node)), shuffles_shards=True)
    source = wanted.open(node.ex_iterable, split=split)
    return readers.shuffled(source, node.buffer_size, wanted.seed(_seed_of(node)))


def _mix_shards(node: Any, wanted: _Wanted) -> Reader:
    if wanted.groups > 1:
        return wanted.open(node.ex_iterable)
    groups = max(1, min(node.max_input_shards, node.num_shards // wanted.split.count))
    return readers.interleaved(
        lambda i, _: wanted.open(node.ex_iterable, group=i, groups=groups),
        groups,
        "all_exhausted_without_replacement",
    )


def _interleave(node: Any, wanted: _Wanted) -> Reader:
    count, weights, seed = len(node.ex_iterables), None, 0
    if hasattr(node, "generator"):
        weights = [1] * count if node.probabilities is None else list(node.probabilities)
        seed = wanted.seed(_seed_of(node) if _has_seed(node) else 0)

    def reader_at(i: int, lap: int) -> Reader:
        return wanted.open(node.ex_iterables[i], (i, lap))

    return readers.interleaved(reader_at, count, node.stopping_strategy, weights, seed)


def _concatenate(node: Any, wanted: _Wanted) -> Reader:
    sources = [wanted.open(each, i) for i, each in enumerate(node.ex_iterables)]
    return readers.chained(sources.__getitem__, len(sources))


def _repeat(node: Any, wanted: _Wanted) -> Reader:
    return readers.chained(lambda turn: wanted.open(node.ex_iterable, turn), node.num_times)


def _over_all_rows(
    node: Any, wanted: _Wanted, stage: Callable[[Any, _Wanted], Reader], name: str
) -> Reader:
    """For a stage that goes by the rows' numbers. It must count the very rows that the library
    would, or a label would meet another row, and a held-out set would be trained on.
    """
    if any(type(each).__name__ in _REORDERING for each in _walk(node)):
        return _unknown(node, wanted, f"{name} after a shuffle or an interleave")
    return wanted.thin(stage(node, _Wanted(wanted.split.whole(), wanted.arrow)))


def _cut(node: Any, wanted: _Wanted) -> Reader:
    def cut(node: Any, whole: _Wanted) -> Reader:
        bounds = (0, node.n) if type(node).__name__ == "TakeExamplesIterable" else (node.n, None)
        return readers.sliced(whole.open(node.ex_iterable), *bounds)

    return _over_all_rows(node, wanted, cut, "`take` or `skip`")


def _unknown(node: Any, wanted: _Wanted, cause: str = "") -> Reader:
    """The library reads all of it, in each part."""
    for each in _walk(node):
        _require_seed(each, "shuffle or interleave_datasets")

    cause = cause or f"its stage {type(node).__name__}"
    rows = functools.partial(_rows_of, node, wanted.arrow)
    return wanted.thin(readers.replayed(rows, wanted.split.seed, cause, wanted.split.replays))


def _copy_tree(node: Any) -> Any:
    """With no state, which would carry over from one reading to the next."""
    own = copy.copy(node)
    own._state_dict = None
    # Or an interleave that the library reads would sleep for seconds whenever it is dropped.
    own._sleep_on_threads_shutdown = False
    if hasattr(own, "ex_iterable"):
        own.ex_iterable = _copy_tree(own.ex_iterable)
    if hasattr(own, "ex_iterables"):
        own.ex_iterables = [_copy_tree(each) for each in own.ex_iterables]
    return own


def _has_seed(node: Any) -> bool:
    """Without one, NumPy takes 128 bits from the system."""
    entropy = getattr(node.generator.bit_generator.seed_seq, "entropy", 0)
    return not isinstance(entropy, int) or entropy < 2**64


def _require_seed(node: Any, method: str) -> None:
    if hasattr(node, "generator") and not _has_seed(node):
        raise PermanentError(
            f"the IterableDataset's {method} has no seed, so each worker would read it in another "
            "order, and samples would be lost and repeated. Give it one, as in seed=0"
        )


_STAGES: dict[str, Callable[[Any, _Wanted], Reader]] = {
    "ArrowExamplesIterable": _source,
    "BufferShuffledExamplesIterable": _shuffle,
    "CyclingMultiSourcesExamplesIterable": _interleave,
    "ExamplesIterable": _source,
    "FilteredExamplesIterable": _map,
    "FormattedExamplesIterable": _format,
    "InterleavedShardsExamplesIterable": _mix_shards,
    "MappedExamplesIterable": _map,
    "RandomlyCyclingMultiSourcesExamplesIterable": _interleave,
    "RebatchedArrowExamplesIterable": _rebatch,
    "RepeatExamplesIterable": _repeat,
    "SelectColumnsIterable": _select,
    "SkipExamplesIterable": _cut,
    "TakeExamplesIterable": _cut,
    "VerticallyConcatenatedMultiSourcesExamplesIterable": _concatenate,
}


def outline(dataset: Any) -> str:
    """What a position depends on."""
    return " ".join(
        type(each).__name__.removesuffix("Iterable").removesuffix("Examples")
        + "".join(f"({getattr(each, key)})" for key in _SIZES if hasattr(each, key))
        + ("" if _children(each) else f"({each.num_shards} shards)")
        for each in _walk(dataset._ex_iterable)
    )


def reader_of(dataset: Any, split: Split, is_own: bool) -> Reader:
    """With `is_own`, the dataset was made for this one replica."""
    root = _copy_tree(dataset._ex_iterable)
    for each in _walk(root):
        if type(each).__name__ == "BufferShuffledExamplesIterable":
            _require_seed(each, "shuffle")
    if (by_node := dataset._distributed) and by_node.world_size > 1:
        if not is_own:
            raise PermanentError(
                "the IterableDataset is already split by node. Leave out split_dataset_by_node: "
                "Ballast gives each replica its part"
            )
        split = dataclasses.replace(split, index=by_node.rank, count=by_node.world_size)
    elif is_own:
        split = split.whole(own_seed=True)

    def read(position: Any) -> Items:
        def rows(arrow: bool) -> Iterator[Any]:
            nonlocal position
            for row, position in _Wanted(split, arrow).open(root)(position):  # noqa: B007, B020
                yield row

        # The library formats and decodes the rows, one by one.
        last = library.IterableDataset(
            _Given(root, rows),
            dataset.info,
            formatting=dataset._formatting,
            token_per_repo_id=dataset._token_per_repo_id,
        )
        for sample in last:
            yield sample, position

    return read
