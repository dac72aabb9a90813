"""A stream as an evaluation set, whose batches the workers share out by index."""

import itertools
from collections.abc import Iterator
from typing import Any

from ballast import _generators
from ballast._errors import PermanentError
from ballast._streams.cursor import Cursor, Position
from ballast._streams.recipe import reading

MOST_SAMPLES = 1_000_000


class Indexed:
    """Quick for indices that rise. It keeps no samples, so each worker reads through them all."""

    def __init__(self, data: Any, seed: int) -> None:
        self.data, self._seed = data, seed
        self._samples: Iterator[Any] = iter(())
        self._next = MOST_SAMPLES
        self._size = 0
        with _generators.borrowed(), reading(0):
            for _ in self._open():
                self._size += 1
                if self._size > MOST_SAMPLES:
                    raise PermanentError(
                        f"a stream to evaluate on may have {MOST_SAMPLES:,} samples, and this one "
                        "has more or never ends. Cut it short, as with `take`"
                    )

    def _open(self) -> Iterator[Any]:
        return iter(Cursor(self.data, 0, 1, self._seed, 0, Position()))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        with reading(0):
            if index < self._next:
                self._samples, self._next = self._open(), 0
            for sample in self._samples:
                self._next += 1
                if self._next > index:
                    return self._checked_at_end(sample)
        raise self._changed()

    def _checked_at_end(self, sample: Any) -> Any:
        if self._next == self._size and list(itertools.islice(self._samples, 1)):
            raise self._changed()
        return sample

    def _changed(self) -> PermanentError:
        return PermanentError(
            f"the stream to evaluate on had {self._size} samples, and now has another number"
        )
