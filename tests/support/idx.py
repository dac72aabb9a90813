"""Writes a small image set in MNIST's layout, which a model can learn but not perfectly."""

import gzip
import struct

import numpy as np


def make(count, seed):
    random = np.random.default_rng(seed)
    labels = (np.arange(count) % 10).astype(np.uint8)
    random.shuffle(labels)
    patterns = np.random.default_rng(0).integers(0, 2, (10, 7, 7)).repeat(4, 1).repeat(4, 2) * 127
    shown = np.where(random.random(count) < 0.8, labels, random.integers(0, 10, count))
    return (patterns[shown] + random.integers(0, 128, (count, 28, 28))).astype(np.uint8), labels


def encode(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write(folder, train=250, test=101):
    """The training files are gzipped and the test files are not. Returns both sets."""
    folder.mkdir()
    sets = {"train": make(train, 1), "t10k": make(test, 2)}
    for split, (images, labels) in sets.items():
        for name, array in ((f"{split}-images-idx3", images), (f"{split}-labels-idx1", labels)):
            if split == "train":
                (folder / f"{name}-ubyte.gz").write_bytes(gzip.compress(encode(array)))
            else:
                (folder / f"{name}-ubyte").write_bytes(encode(array))
    return sets
