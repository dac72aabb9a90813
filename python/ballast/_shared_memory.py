"""Carries batches from a loader process to its worker, which reads them where they were written.

The memory is an anonymous file, which a small /dev/shm does not limit. Each batch has a slot in it.
Slots are reused, because new pages cost more than the copy into them.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

_ALIGNMENT = 64
# More are kept only while as many are in use.
_SPARE_SLOTS = 2


class Slot(NamedTuple):
    start: int
    size: int


class Layout(NamedTuple):
    """Of a dense tensor in a slot."""

    start: int
    size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def tensor_in(self, memory: np.ndarray) -> torch.Tensor:
        if self.size == 0:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)
        flat = torch.frombuffer(
            memory, dtype=self.dtype, offset=self.start, count=self.size // self.dtype.itemsize
        )
        return flat.as_strided(self.shape, self.strides)


def _lay_out(tensors: Sequence[torch.Tensor]) -> tuple[list[Layout], int]:
    """With the strides that a copy has, so that a batch is the same with no loader process."""
    layouts, end = [], 0
    for each in tensors:
        strides = (each if each.is_contiguous() else torch.empty_like(each)).stride()
        layouts.append(Layout(end, each.nbytes, tuple(each.shape), strides, each.dtype))
        end += -(-each.nbytes // _ALIGNMENT) * _ALIGNMENT
    return layouts, end


def _pop_fitting(slots: list[Slot], size: int) -> Slot | None:
    slot = min(
        (each for each in slots if each.size >= size), key=lambda each: each.size, default=None
    )
    if slot is not None:
        slots.remove(slot)
    return slot


class SharedFile:
    """Make it before the fork. It only grows, and a page takes memory once it is written."""

    def __init__(self) -> None:
        # conda's Python is built without os.memfd_create. The flag is MFD_CLOEXEC.
        libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = libc.memfd_create(b"ballast-batch", 1)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._mapping: mmap.mmap | None = None

    def mapping_with(self, slot: Slot) -> mmap.mmap:
        # An earlier one lasts as long as the tensors in it.
        if self._mapping is None or len(self._mapping) < slot.start + slot.size:
            self._mapping = mmap.mmap(self.descriptor, 0)
        return self._mapping

    def bytes_of(self, slot: Slot) -> np.ndarray:
        return np.frombuffer(self.mapping_with(slot), np.uint8, slot.size, slot.start)

    def close(self) -> None:
        """Tensors stay valid."""
        self._mapping = None
        os.close(self.descriptor)


class Writer:
    """The loader's side."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._free: list[Slot] = []
        # Free too, and their pages have been given back.
        self._emptied: list[Slot] = []
        self._in_use = self._end = 0

    def release(self, slots: Iterable[Slot]) -> None:
        for each in slots:
            self._free.append(each)
            self._in_use -= 1

    def write(self, tensors: Sequence[torch.Tensor]) -> tuple[Slot, list[Layout]]:
        layouts, size = _lay_out(tensors)
        slot = self._take(size)
        try:
            memory = self._file.bytes_of(slot)
            for layout, tensor in zip(layouts, tensors, strict=True):
                layout.tensor_in(memory).copy_(tensor)
        except Exception:
            self.release([slot])
            raise
        return slot, layouts

    def _take(self, size: int) -> Slot:
        slot = (
            _pop_fitting(self._free, size)
            or _pop_fitting(self._emptied, size)
            or self._append(size)
        )
        self._in_use += 1
        while len(self._free) > max(_SPARE_SLOTS, self._in_use):
            spare = min(self._free, key=lambda each: each.size)
            self._free.remove(spare)
            self._emptied.append(spare)
            with contextlib.suppress(OSError):  # Some sandboxes cannot take memory back.
                self._file.mapping_with(spare).madvise(mmap.MADV_REMOVE, *spare)
        return slot

    def _append(self, size: int) -> Slot:
        # Powers of two, so that batches of varying sizes fit the same slots.
        slot = Slot(self._end, max(mmap.PAGESIZE, 1 << (size - 1).bit_length()))
        end = slot.start + slot.size
        if end > os.fstat(self._file.descriptor).st_size:
            os.ftruncate(self._file.descriptor, 2 * end)
        self._end = end
        return slot


class Reader:
    """The worker's side."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        # Any thread may append.
        self._released: list[Slot] = []

    def read(self, slot: Slot, layouts: Sequence[Layout]) -> list[torch.Tensor]:
        """The slot is in use until all of these tensors have been freed."""
        memory = self._file.bytes_of(slot)
        weakref.finalize(memory, self._released.append, slot)
        return [each.tensor_in(memory) for each in layouts]

    def take_released(self) -> list[Slot]:
        """For Writer.release."""
        return [self._released.pop() for _ in range(len(self._released))]
