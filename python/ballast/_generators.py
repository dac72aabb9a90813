"""Python's and NumPy's global generators. The engine sees to Torch's."""

import random
from collections.abc import Callable

import numpy as np


def seed(value: int) -> None:
    random.seed(value)
    # Torch's CPU generator is the same algorithm, and takes the low half.
    np.random.seed(value >> 32)


def save() -> Callable[[], None]:
    """Returns what puts them back as they are now."""
    python, numpy = random.getstate(), np.random.get_state()

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)

    return restore
