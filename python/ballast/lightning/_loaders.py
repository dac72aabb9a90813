"""The script's DataLoaders, and what Lightning's loops go through in their place.

One of Lightning's batches is a batch of the loader for each replica, as on that many GPUs.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from ballast import _data, _engine, _generators
from ballast._streams.cursor import Cursor, Position, Stream
from ballast._streams.indexed import Indexed
from ballast.lightning import _support
from ballast.lightning._support import refuse


def check(loader: Any, name: str) -> None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        refuse(f"a {type(loader).__name__} as {name}", "Give a plain DataLoader over one dataset")
    # Lightning's own only seeds.
    initializer = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    is_set = {
        "batch_sampler": loader.batch_size is None and loader.batch_sampler is not None,
        "worker_init_fn": initializer is not None
        and getattr(initializer, "__name__", "") != "pl_worker_init_function",
    }
    for argument, advice in _support.LOADER.refused.items():
        if is_set[argument]:
            refuse(f"the {argument} of {name}", advice)
    if loader.batch_size is None:
        refuse(f"batch_size=None in {name}", "Let the dataset give single samples")
    if not _data.is_stream(loader.dataset) and _data.shuffles(loader) is None:
        refuse(
            f"the sampler of {name}, a {type(loader.sampler).__name__} of this kind",
            "An epoch goes through every sample once. Use a Subset, which may repeat indices",
        )


def check_training(loader: Any, trainer: Any) -> None:
    check(loader, "train_dataloader")
    if _data.is_stream(loader.dataset):
        if loader.drop_last:
            refuse("drop_last=True over a stream", "Its last step of an epoch may be short")
        if trainer.limit_train_batches != 1.0 or isinstance(trainer.limit_train_batches, int):
            refuse("limit_train_batches over a stream", "Use max_steps and val_check_interval")
    elif not trainer._accelerator_connector.use_distributed_sampler and not isinstance(
        loader.sampler, DistributedSampler
    ):
        refuse(
            "use_distributed_sampler=False without a DistributedSampler",
            "The replicas always share the samples. Take it out",
        )


def transfer(module: Any, batch: Any, loader: int) -> Any:
    """Runs the three batch transfer hooks."""
    batch = module._on_before_batch_transfer(batch, loader)
    return module._apply_batch_transfer_handler(batch, None, loader)


class Batch:
    """What a hook gets as `batch`. The real one is spread over the workers."""

    def __init__(self, loader: "Loader", index: int, samples: int) -> None:
        self.loader, self.index, self.samples = loader, index, samples
        self._loaded: list[Any] = []

    def _value(self) -> Any:
        if not self._loaded:
            self._loaded.append(self.loader.load(self))
        return self._loaded[0]

    def __getitem__(self, key: Any) -> Any:
        return self._value()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._value())

    def __len__(self) -> int:
        return len(self._value())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._value(), name)


class Loader:
    """Has the DataLoader's attributes, and the length that it would have on one of the GPUs."""

    def __init__(self, loader: DataLoader[Any], dataset: Any, batch_samples: float) -> None:
        self._loader, self.dataset, self.batch_samples = loader, dataset, batch_samples

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        if _data.is_stream(self.dataset):
            raise TypeError("a stream has no length")
        batches = len(self.dataset) / self.batch_samples
        return math.floor(batches) if self._loader.drop_last else math.ceil(batches)

    def samples_in(self, batches: int) -> int:
        """How many the first so many batches have."""
        return min(len(self.dataset), round(batches * self.batch_samples))

    def __iter__(self) -> Iterator[Batch]:
        for i in range(0 if _data.is_stream(self.dataset) else len(self)):
            yield Batch(self, i, self.samples_in(i + 1) - self.samples_in(i))

    def load(self, batch: Batch) -> Any:
        refuse(
            "a hook that reads a training `batch`",
            "No worker has all of it. Return what the hook needs from training_step, and read "
            "that from `outputs` in on_train_batch_end",
        )


def _indexed(stream: Any, seed: int, most: int | None) -> Indexed:
    """With a limit, the stream need not end."""
    whole = Stream(lambda *_: itertools.islice(Cursor(stream, 0, 1, seed, 0, Position()), most))
    return Indexed(whole, seed)


class ValidationLoader(Loader):
    def __init__(
        self, loader: DataLoader[Any], number: int, trainer: Any, settings: "_engine.Settings"
    ) -> None:
        assert loader.batch_size is not None
        samples, limit = loader.batch_size * settings.replicas, trainer.limit_val_batches
        super().__init__(loader, loader.dataset, samples)
        self.number, self._module, self._for_hooks = number, trainer.lightning_module, self.dataset
        if _data.is_stream(self.dataset):
            most = limit * samples if isinstance(limit, int) else None
            self.dataset = _indexed(self.dataset, settings.seed, most)
            # Loader processes must not inherit its open files.
            self._for_hooks = copy.copy(self.dataset)

    def load(self, batch: Batch) -> Any:
        first = self.samples_in(batch.index)
        # Perhaps only the main worker asks.
        with _generators.borrowed():
            samples = [self._for_hooks[i] for i in range(first, first + batch.samples)]
            return transfer(self._module, self.collate_fn(samples), self.number)


def for_validation(loaders: Any, trainer: Any, settings: "_engine.Settings") -> Any:
    """Keeps the shape of `loaders`: one, a list or a dict."""
    numbers = itertools.count()

    def replace(loader: Any) -> ValidationLoader:
        check(loader, "val_dataloader")
        return ValidationLoader(loader, next(numbers), trainer, settings)

    if isinstance(loaders, Mapping):
        return {name: replace(each) for name, each in loaders.items()}
    return list(map(replace, loaders)) if isinstance(loaders, list | tuple) else replace(loaders)
