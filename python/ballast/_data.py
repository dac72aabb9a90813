"""Makes micro-batches that depend only on the job's seed and their place in the run."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from ballast import _context, _generators, _packing
from ballast._errors import PermanentError

Collate = Callable[[list[Any]], Any]
Batches = Callable[[int, int], Iterable[Any]]


class Request(NamedTuple):
    """The engine's MicroBatch, with its samples from the stream."""

    total_steps: int
    step: int
    epoch: int
    replica: int
    replicas: int
    pass_: int
    passes: int
    indices: list[Any]
    seeds: list[int]


class Loaded(NamedTuple):
    structure: bytes
    tensors: list[torch.Tensor]
    samples: int


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, IterableDataset) or not indexable


def check_dataset(dataset: Any, name: str) -> None:
    if isinstance(dataset, DataLoader):
        raise PermanentError(
            f"`{name}` is a DataLoader. Give its dataset, and its collate_fn as `collate`"
        )
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise PermanentError(
            f"`{name}` needs __len__ and __getitem__: an iterable dataset cannot be dealt out the "
            "same way to any number of workers. Index it, or run the script with `launch: torchrun`"
        )


def _seed(value: int) -> None:
    torch.default_generator.manual_seed(value)
    _generators.seed(value)


@dataclasses.dataclass
class Sampler:
    """The user's `batches`, dealt out as the engine deals out its own."""

    batches: Batches
    seed: int

    def replace(self, request: Request) -> Request:
        entropy = np.random.SeedSequence([self.seed % 2**64, request.step])
        _seed(int(entropy.generate_state(1, np.uint64)[0]))
        chosen = self.batches(request.step, self.seed)
        indices = chosen.tolist() if hasattr(chosen, "tolist") else list(chosen)
        if len(indices) < request.replicas * request.passes:
            raise PermanentError(
                f"`batches` gave {len(indices)} samples for step {request.step}, and a step needs "
                f"replicas x accumulation, which is {request.replicas * request.passes}"
            )
        seeds = entropy.generate_state(1 + len(indices), np.uint64)[1:]
        share = np.array_split(np.arange(len(indices)), request.replicas)[request.replica]
        part = np.array_split(share, request.passes)[request.pass_]
        return request._replace(indices=[indices[i] for i in part], seeds=seeds[part].tolist())


@dataclasses.dataclass
class Recipe:
    """How one dataset's batches are made."""

    dataset: Any
    collate: Collate | None
    sampler: Sampler | None = None
    evaluating: bool = False
    shuffles: bool = True
    # See Epochs and Source in the engine.
    aligned: bool = False
    epoch_samples: int | None = None
    batch_size: int = 0

    def make(self, request: Request) -> Loaded:
        """It reseeds the global generators."""
        context = _context.context()
        context.step, context.epoch = request.step, request.epoch
        context.total_steps, context.evaluating = request.total_steps, self.evaluating
        if self.sampler:
            request = self.sampler.replace(request)
        samples = []
        for index, seed in zip(request.indices, request.seeds, strict=True):
            _seed(seed)
            samples.append(self.dataset[index])
        _seed(request.seeds[0] ^ (2**64 - 1))
        return Loaded(*_packing.split((self.collate or default_collate)(samples)), len(samples))

    def make_here(self, request: Request) -> Loaded:
        """Gives the bits that a loader process would, and leaves the generators as they were."""
        restore, state = _generators.save(), torch.get_rng_state()
        threads = torch.get_num_threads()
        context = vars(_context.context()).copy()
        try:
            if threads > 1:
                torch.set_num_threads(1)
            with torch.enable_grad():
                return self.make(request)
        finally:
            vars(_context.context()).update(context)
            restore()
            torch.set_rng_state(state)
            if threads > 1:
                torch.set_num_threads(threads)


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


def recipe_for(data: Any, collate: Collate | None, caller: str) -> Recipe:
    """Takes a DataLoader's dataset, collation and order, where those say all that it does."""
    if not isinstance(data, DataLoader):
        check_dataset(data, "data")
        return Recipe(data, collate)
    check_dataset(data.dataset, "data")
    shuffled = shuffles(data)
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


def evaluation_recipe(data: Any, collate: Collate | None, caller: str) -> Recipe:
    recipe = recipe_for(data, collate, caller)
    recipe.evaluating = True
    return recipe
