"""Makes micro-batches that depend only on the job's seed and their place in the run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from ballast import _context, _generators, _packing
from ballast._errors import Location, PermanentError

Collate = Callable[[list[Any]], Any]
Batches = Callable[[int, int], Iterable[Any]]

_MOST_NAMED = 64


def _listed(indices: list[Any]) -> str:
    more = f" and {len(indices) - _MOST_NAMED} more" if len(indices) > _MOST_NAMED else ""
    return ", ".join(map(str, indices[:_MOST_NAMED])) + more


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


@dataclasses.dataclass
class Sampler:
    """The user's `batches`, dealt out as the engine deals out its own."""

    batches: Batches
    seed: int

    def replace(self, request: Request) -> Request:
        entropy = np.random.SeedSequence([self.seed % 2**64, request.step])
        _generators.seed_all(int(entropy.generate_state(1, np.uint64)[0]))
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
    # Its batches must be made one after another, in the worker's own process.
    in_order: bool = False
    # See Epochs and Source in the engine.
    aligned: bool = False
    epoch_samples: int | None = None
    batch_size: int = 0

    def make(self, request: Request, copy: bool = True) -> Loaded:
        """It reseeds the global generators. Without `copy`, the tensors may be the dataset's own,
        and good only until the next call.
        """
        context = _context.context()
        context.step, context.epoch = request.step, request.epoch
        context.total_steps, context.evaluating = request.total_steps, self.evaluating
        if self.sampler:
            request = self.sampler.replace(request)
        samples: list[Any] = []
        try:
            for index, seed in zip(request.indices, request.seeds, strict=True):
                _generators.seed_all(seed)
                samples.append(self.dataset[index])
            _generators.seed_all(request.seeds[0] ^ (2**64 - 1))
            batch = (self.collate or default_collate)(samples)
        except Exception as error:
            error.add_note(self._locate(request, len(samples)))
            raise
        return Loaded(*_packing.split(batch, copy), len(samples))

    def _locate(self, request: Request, read: int) -> Location:
        when = f"in step {request.step + 1}"
        if self.evaluating:
            when = f"in an evaluation after {request.step} steps"
        if read < len(request.indices):
            what, indices = "reading dataset index", [request.indices[read]]
        else:
            what, indices = "collating dataset indices", request.indices
        text = f"{when}, while {what} {_listed(indices)}"
        inner, dataset = indices, self.dataset
        with contextlib.suppress(LookupError, TypeError):
            while isinstance(dataset, Subset):
                inner, dataset = [int(dataset.indices[i]) for i in inner], dataset.dataset
            if inner is not indices:
                text += f" of the Subset, which is {_listed(inner)} of the whole dataset"
        return Location(text)

    def make_here(self, request: Any) -> Loaded:
        """Gives the bits that a loader process would, and leaves the generators as they were."""
        threads = torch.get_num_threads()
        context = vars(_context.context()).copy()
        try:
            if threads > 1:
                torch.set_num_threads(1)
            with torch.enable_grad(), _generators.borrowed():
                return self.make(request)
        finally:
            vars(_context.context()).update(context)
            if threads > 1:
                torch.set_num_threads(threads)
