"""Flat files of token ids, as a dataset."""

import bisect
import functools
import glob
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ballast import _context
from ballast._errors import PermanentError

Pattern = str | os.PathLike[str]
Files = Pattern | Sequence[Pattern]

_NOT_FLAT = {".arrow", ".gz", ".json", ".jsonl", ".npz", ".parquet", ".pt", ".txt", ".zip", ".zst"}


class _File(NamedTuple):
    path: Path
    dtype: np.dtype[Any]
    offset: int
    tokens: int


# Each map holds a descriptor open.
@functools.lru_cache(256)
def _mapped(file: _File, modified: int) -> np.ndarray[Any, Any]:
    return np.memmap(file.path, file.dtype, "r", file.offset, file.tokens)


def _paths(files: Files) -> list[Path]:
    found = []
    for pattern in [files] if isinstance(files, str | os.PathLike) else files:
        path = Path(pattern).expanduser().absolute()
        if path.is_dir():
            raise PermanentError(f"{pattern} is a folder. Name its files, as in {path / '*.bin'}")
        matches = (
            [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        )
        if not matches:
            raise PermanentError(f"there is no token file at {pattern}")
        found += matches
    return found


def _integer_type(dtype: Any) -> np.dtype[Any]:
    try:
        own = np.dtype(
            str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
        )
    except TypeError:
        own = np.dtype(object)
    if own.kind not in "iu":
        raise PermanentError(f"tokens need an integer dtype, such as uint16 or uint32, not {dtype}")
    return own


def _describe(path: Path, dtype: Any) -> _File:
    if path.suffix.lower() in _NOT_FLAT:
        raise PermanentError(f"{path} is no flat file of token ids. Write one with NumPy's tofile")
    with path.open("rb") as file:
        has_header = file.read(6) == b"\x93NUMPY"
    if has_header:
        array = np.load(path, mmap_mode="r")
        if dtype is not None and _integer_type(dtype) != array.dtype:
            raise PermanentError(f"{path} holds {array.dtype}, not {_integer_type(dtype)}")
        if not array.flags.c_contiguous:
            raise PermanentError(f"{path} is in column order. Save it from a contiguous copy")
        return _File(path, _integer_type(array.dtype), array.offset, array.size)
    own = _integer_type("uint16" if dtype is None else dtype)
    tokens, rest = divmod(path.stat().st_size, own.itemsize)
    if rest:
        raise PermanentError(f"{path} is cut short or is not {own}: its size does not divide")
    return _File(path, own, 0, tokens)


def _even_step(size: int) -> int:
    """Its multiples go through all remainders of `size`, and any run of them is spread evenly."""
    golden = max(1, (math.isqrt(5 * size * size) - size) // 2)
    return next(each for each in itertools.count(golden) if math.gcd(each, size) == 1)


class _Corpus:
    """Some files, end to end. No sample spans two."""

    def __init__(self, files: Files, length: int, stride: int, dtype: Any) -> None:
        self._files = [_describe(path, dtype) for path in _paths(files)]
        self._modified = [each.path.stat().st_mtime_ns for each in self._files]
        self._length, self._stride = length, stride
        counts = [max(0, (each.tokens - length) // stride + 1) for each in self._files]
        self._starts = list(itertools.accumulate(counts, initial=0))
        self.size = self._starts[-1]
        if self.size == 0:
            raise PermanentError(f"no file of {files} has the {length} tokens of one sample")
        self.step = _even_step(self.size)

    def sample(self, index: int) -> torch.Tensor:
        i = bisect.bisect_right(self._starts, index) - 1
        first = (index - self._starts[i]) * self._stride
        tokens = _mapped(self._files[i], self._modified[i])[first : first + self._length]
        return torch.from_numpy(np.array(tokens, np.int64))


class TokenDataset(torch.utils.data.Dataset[torch.Tensor]):
    """Flat files of token ids, memory-mapped. A sample is `sequence_length` of them, as int64.

    Args:
        files: A path or a shell pattern, or a list of them. Or a dict from those to weights.
        dtype: Of the ids. By default a .npy file's own, and otherwise uint16.
        weights: One for each of `files`. Each then has that share of the samples, and is repeated
            or thinned to fill it. One that is thinned goes on in the next epoch where it left off.
        stride: From one sample's start to the next. By default they do not overlap.
    """

    def __init__(
        self,
        files: Files | Mapping[Any, float],
        sequence_length: int,
        dtype: Any = None,
        *,
        weights: Sequence[float] | None = None,
        stride: int | None = None,
    ) -> None:
        stride = sequence_length if stride is None else stride
        if not all(
            isinstance(each, int | np.integer) and each > 0 for each in (sequence_length, stride)
        ):
            raise PermanentError("`sequence_length` and `stride` must be whole numbers above 0")
        sequence_length, stride = int(sequence_length), int(stride)
        if isinstance(files, Mapping):
            if weights is not None:
                raise PermanentError("give the weights in `files` or in `weights`, not in both")
            weights = list(files.values())
            files = list(files)
        if weights is None:
            self._corpora = [_Corpus(files, sequence_length, stride, dtype)]
            self._size, self._starts = self._corpora[0].size, []
            return
        groups = [files] if isinstance(files, str | os.PathLike) else files
        usable = all(math.isfinite(each) and each >= 0 for each in weights) and any(weights)
        if len(weights) != len(groups) or not usable:
            raise PermanentError(
                f"`weights` needs a number for each of {len(groups)} entries of `files`, none "
                f"below 0 and not all 0, but is {list(weights)}"
            )
        kept = [(each, weight) for each, weight in zip(groups, weights, strict=True) if weight]
        self._corpora = [_Corpus(each, sequence_length, stride, dtype) for each, _ in kept]
        self._size = sum(each.size for each in self._corpora)
        sums = list(itertools.accumulate((weight for _, weight in kept), initial=0.0))
        self._starts = [round(self._size * each / sums[-1]) for each in sums]
        for (each, weight), (start, end) in zip(
            kept, itertools.pairwise(self._starts), strict=True
        ):
            if start == end:
                raise PermanentError(
                    f"the weight {weight} gives {each} none of the {self._size} samples"
                )
        self._step = _even_step(self._size)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> torch.Tensor:
        index = range(self._size)[index]
        if not self._starts:
            return self._corpora[0].sample(index)
        # So that they are mixed even when they are read in order.
        index = index * self._step % self._size
        i = bisect.bisect_right(self._starts, index) - 1
        corpus, share = self._corpora[i], self._starts[i + 1] - self._starts[i]
        context = _context.current
        epoch = context.epoch if context and not context.evaluating else 0
        return corpus.sample((epoch * share + index - self._starts[i]) * corpus.step % corpus.size)
