"""Takes a nested value apart into its tensors and the rest, and puts it together again.

The rest is a pickle. It passes only between one job's processes, and is never stored.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO, copy: bool = True) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._copy = copy
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        self.tensors.append(value.as_subclass(torch.Tensor).detach().to("cpu", copy=self._copy))
        return len(self.tensors) - 1, type(value), vars(value)


class _Joiner(pickle.Unpickler):
    def __init__(self, structure: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(structure))
        self.tensors = tensors

    def persistent_load(self, reference: Any) -> torch.Tensor:
        index, kind, attributes = reference
        tensor: torch.Tensor = self.tensors[index]
        if kind is not torch.Tensor:
            tensor = tensor.as_subclass(kind)
        vars(tensor).update(attributes)
        return tensor


def split(value: Any, copy: bool = True) -> tuple[bytes, list[torch.Tensor]]:
    """The tensors are on the CPU. A copy is dense, and no view into something larger."""
    structure = io.BytesIO()
    splitter = _Splitter(structure, copy)
    splitter.dump(value)
    return structure.getvalue(), splitter.tensors


def join(structure: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    return _Joiner(structure, tensors).load()


def dumps(value: Any) -> bytes:
    return pickle.dumps(split(value))


def loads(data: bytes) -> Any:
    return join(*pickle.loads(data))
