"""What a user may give as data, and the recipe for each kind."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
)

from ballast._errors import PermanentError
from ballast._recipe import Batches, Collate, Recipe, Sampler
from ballast._streams import cursor
from ballast._streams.indexed import Indexed
from ballast._streams.recipe import StreamRecipe


def _is_indexable(dataset: Any) -> bool:
    has_both = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return has_both and not isinstance(dataset, IterableDataset)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, cursor.Stream | Iterable) and not _is_indexable(dataset)


def check_dataset(dataset: Any, name: str) -> None:
    if isinstance(dataset, DataLoader):
        raise PermanentError(
            f"`{name}` is a DataLoader. Give its dataset, and its collate_fn as `collate`"
        )
    if type(dataset).__name__ in ("DatasetDict", "IterableDatasetDict"):
        raise PermanentError(f"`{name}` has the splits {', '.join(dataset)}. Give one of them")
    if isinstance(dataset, set | frozenset) or not (is_stream(dataset) or _is_indexable(dataset)):
        raise PermanentError(
            f"`{name}` is a {type(dataset).__name__}. It needs __len__ and __getitem__, or must be "
            "a stream: an iterable with an order, or a ballast.Stream"
        )
    if is_stream(dataset):
        cursor.check(dataset, name)


class DatasetWatch:
    """Notices an assignment to one of a dataset's attributes."""

    def __init__(self, dataset: Any) -> None:
        self._attributes = getattr(dataset, "__dict__", {})
        self._first = dict(self._attributes)

    def first_change(self) -> str:
        """Its name, once."""
        for name, value in self._attributes.items():
            if name not in self._first or self._first[name] is not value:
                self._attributes = {}
                return str(name)
        return ""


def is_in_memory(dataset: Any) -> bool:
    """Such a set is not worth a process, which could not read it if it is on a GPU."""
    return type(dataset) in (torch.Tensor, TensorDataset, np.ndarray, list, tuple, range)


def shuffles(loader: DataLoader[Any]) -> bool | None:
    """None if its sampler does more than go through every sample once."""
    sampler: Any = loader.sampler
    if type(sampler) is DistributedSampler:
        return sampler.shuffle
    if type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
        return None if getattr(sampler, "replacement", False) else type(sampler) is RandomSampler
    return None


def _unwrap(data: Any, collate: Collate | None, caller: str) -> Recipe:
    """Takes a DataLoader's dataset, collation and order, where those say all that it does."""
    if not isinstance(data, DataLoader):
        check_dataset(data, "data")
        return Recipe(data, collate)
    check_dataset(data.dataset, "data")
    shuffled = False if is_stream(data.dataset) else shuffles(data)
    for wrong, what in [
        (shuffled is None, f"a {type(data.sampler).__name__} of this kind"),
        (data.batch_size is None, "a batch_sampler, or no batch_size"),
        (data.worker_init_fn is not None, "a worker_init_fn"),
    ]:
        if wrong:
            raise PermanentError(
                f"{caller} cannot take a DataLoader with {what}. Give its dataset, or a Subset of "
                "that, and its collate_fn as `collate`. For another order of training samples, "
                "give run.steps `batches=lambda step, seed: indices`"
            )
    return Recipe(data.dataset, collate or data.collate_fn, shuffles=bool(shuffled))


def training_recipe(
    data: Any, collate: Collate | None, batches: Batches | None, seed: int, caller: str
) -> Recipe:
    recipe = _unwrap(data, collate, caller)
    if not is_stream(recipe.dataset):
        recipe.sampler = Sampler(batches, seed) if batches else None
        return recipe
    if batches:
        raise PermanentError("`batches` chooses samples by index, which a stream does not have")
    return StreamRecipe(recipe.dataset, recipe.collate, seed)


class EvaluationRecipes:
    """It remembers the last few streams that it has counted."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._counted = collections.deque[Indexed](maxlen=32)

    def of(self, data: Any, collate: Collate | None, caller: str) -> Recipe:
        recipe = _unwrap(data, collate, caller)
        recipe.evaluating = True
        if is_stream(recipe.dataset):
            known = [each for each in self._counted if each.data is recipe.dataset]
            if not known:
                known.append(Indexed(recipe.dataset, self._seed))
                self._counted += known
            # A copy, so that its open files go with the recipe.
            recipe.dataset, recipe.in_order = copy.copy(known[0]), True
        return recipe
