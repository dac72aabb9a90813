"""The global generators. In a step the engine sees to Torch's, and calls `seed` and `save`."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch


def seed(value: int) -> None:
    """Python's and NumPy's."""
    random.seed(value)
    # Torch's CPU generator is the same algorithm, and takes the low half.
    np.random.seed(value >> 32)


def save() -> Callable[[], None]:
    """Returns what puts those two back as they are now."""
    python, numpy = random.getstate(), np.random.get_state()

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)

    return restore


def seed_all(value: int) -> None:
    """All that are on the CPU."""
    torch.default_generator.manual_seed(value)
    seed(value)


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Puts back all that are on the CPU."""
    restore, state = save(), torch.get_rng_state()
    try:
        yield
    finally:
        restore()
        torch.set_rng_state(state)


def derive(*parts: object) -> int:
    """A 64-bit seed. Changing this changes the order of every stream."""
    text = " ".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
