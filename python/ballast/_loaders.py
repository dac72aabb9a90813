"""Processes that make batches ahead. The engine's loader threads each borrow one at a time."""

import gc
import hashlib
import numbers
import os
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from ballast import _context, _generators
from ballast._errors import Error, PermanentError, describe
from ballast._recipe import Loaded, Recipe, Request
from ballast._shared_memory import Reader, SharedFile, Writer


class LoaderError(Error):
    """Its text is already a whole report, from the other process."""


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy())


class _Loader:
    def __init__(self, recipes: Sequence[Recipe], siblings: Sequence["_Loader"]) -> None:
        self.file = SharedFile()
        self._reader = Reader(self.file)
        self.connection, theirs = Pipe()
        self._lock = threading.Lock()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()  # The child touches nothing of the engine's threads.
        if self.pid == 0:
            for each in (*siblings, self):
                each.connection.close()
            for each in siblings:
                each.file.close()
            self._serve(recipes, theirs)
        theirs.close()

    def _serve(self, recipes: Sequence[Recipe], connection: "Connection[Any, Any]") -> NoReturn:
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            gc.freeze()  # It must not free what it has inherited, such as tensors on a GPU.
            torch.set_num_threads(1)
            writer = Writer(self.file)
            while True:
                recipe, request, released = connection.recv()
                writer.release(released)
                try:
                    structure, tensors, samples = recipes[recipe].make(request, copy=False)
                    connection.send((structure, writer.write(tensors), samples))
                    del tensors
                except Exception as error:
                    permanent = isinstance(error, PermanentError)
                    connection.send((PermanentError if permanent else LoaderError)(describe(error)))
        finally:
            os._exit(0)

    def make(self, recipe: int, request: object) -> Loaded:
        with self._lock:
            return self._ask(recipe, request)

    def _ask(self, recipe: int, request: object) -> Loaded:
        try:
            self.connection.send((recipe, request, self._reader.take_released()))
            answer = self.connection.recv()
        except (EOFError, OSError):
            raise LoaderError(
                f"the loader process {self.pid} died. If memory ran out, lower loader_workers"
            ) from None
        if isinstance(answer, Error):
            raise answer
        structure, written, samples = answer
        return Loaded(structure, self._reader.read(*written), samples)

    def close(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        with self._lock:
            self.connection.close()
            self.file.close()


class Loaders:
    """Start the training data's before the worker meets its peers, or the children would hold its
    connections to them open.
    """

    def __init__(self, recipes: Sequence[Recipe], count: int) -> None:
        self.recipes, self.count = recipes, count
        self._all: list[_Loader] = []
        self._idle: queue.SimpleQueue[_Loader] = queue.SimpleQueue()

    def start(self) -> None:
        sys.stdout.flush()
        for _ in range(self.count):
            self._all.append(_Loader(self.recipes, self._all))
            self._idle.put(self._all[-1])

    def make(self, recipe: int, request: object, loader: int | None = None) -> Loaded:
        """Requests with the same `loader` go to the same process. Only read the tensors."""
        if not self._all or self.recipes[recipe].in_order:
            return self.recipes[recipe].make_here(request)
        if loader is not None:
            return self._all[loader % self.count].make(recipe, request)
        idle = self._idle.get()
        try:
            return idle.make(recipe, request)
        finally:
            self._idle.put(idle)

    def fingerprint(self, recipe: int, size: int) -> str:
        """Of a few samples. Processes that differ in it do not have the same data."""
        indices = sorted({size * i // 8 for i in range(8)})
        try:
            loaded = self.make(recipe, Request(1, 0, 0, 0, 1, 0, 1, indices, indices))
        except Exception:  # Training will report it, unless `collate` or `batches` copes.
            return ""
        digest = hashlib.blake2b(loaded.structure, digest_size=16)
        for tensor in loaded.tensors:
            digest.update(_bytes_of(tensor))
        return digest.hexdigest()

    def close(self) -> None:
        """A thread that still asks gets a LoaderError."""
        for each in self._all:
            each.close()


class Source:
    """One recipe, as the engine's Source."""

    def __init__(self, loaders: Loaders, recipe: int) -> None:
        self._loaders, self._recipe = loaders, recipe
        own = loaders.recipes[recipe]
        self.size = len(own.dataset)
        self.epoch_samples = self.size if own.epoch_samples is None else own.epoch_samples
        self.shuffles, self.aligned, self.batch_size = own.shuffles, own.aligned, own.batch_size
        # In this process a batch borrows the global generators.
        self.prefetches = loaders.count > 0 and not own.in_order

    def indices(self, *fields: Any) -> list[int]:
        request = Request(_context.context().total_steps, *fields)
        if sampler := self._loaders.recipes[self._recipe].sampler:
            with _generators.borrowed():
                request = sampler.replace(request)
        return [int(each) for each in request.indices if isinstance(each, numbers.Integral)]

    def make(self, *fields: Any) -> Loaded:
        return self._loaders.make(self._recipe, Request(_context.context().total_steps, *fields))
