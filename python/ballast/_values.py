"""State dicts as JSON and named tensors, with their types kept. See docs/checkpoints.md."""

import base64
import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from ballast._errors import PermanentError

_MAPPINGS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": dict,
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
} | {
    f"defaultdict({factory.__name__})": functools.partial(collections.defaultdict, factory)
    for factory in (bool, int, float, str, list, set, dict)
}
_NUMPY_SCALARS = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_NUMPY_ARRAYS = _NUMPY_SCALARS | {"complex64", "complex128"}


def _kind_of(value: object) -> str:
    if isinstance(value, collections.defaultdict):
        return f"defaultdict({getattr(value.default_factory, '__name__', None)})"
    return type(value).__name__


def _spell(key: object) -> str:
    """A key as part of a tensor's name. A set's own order follows how it was made."""
    if isinstance(key, frozenset):
        return "{" + ", ".join(sorted(map(_spell, key))) + "}"
    if isinstance(key, tuple) and "frozenset(" in repr(key):
        return "(" + ", ".join(map(_spell, key)) + ")"
    return str(key).encode(errors="backslashreplace").decode()


def _refuse(name: str, what: str) -> NoReturn:
    raise PermanentError(
        f"{name} is a {what}, which cannot be saved without pickle. A state dict "
        "may hold tensors, arrays, numbers and text, in lists, tuples, sets and dicts"
    )


class Encoder:
    """What it accepts, Decoder restores. It refuses the rest, so that no save is of no use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tensors: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return self._numpy(value, name)
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.Tensor) and value.is_sparse:
            # As it is, because coalescing would round.
            parts = self.encode((value._indices(), value._values()), name)
            return {"value": parts, "sparse": list(value.shape), "coalesced": value.is_coalesced()}
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), name)
        kind = _kind_of(value)
        if isinstance(value, dict) and kind in _MAPPINGS:
            entries = [
                [self._key(k, name), self.encode(v, f"{name}/{_spell(k)}")]
                for k, v in value.items()
            ]
            return {"dict": entries} | ({} if kind == "dict" else {"type": kind})
        if isinstance(value, set | frozenset):
            members = sorted((self._key(each, name) for each in value), key=repr)
            return {"set": members} | ({} if isinstance(value, set) else {"type": "frozenset"})
        if isinstance(value, list | tuple | collections.deque) and not hasattr(value, "_fields"):
            items = [self.encode(item, f"{name}/{i}") for i, item in enumerate(value)]
            if isinstance(value, collections.deque):
                return {"value": items, "deque": value.maxlen}
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, torch.dtype):
            return {"value": str(value).removeprefix("torch."), "torch": "dtype"}
        _refuse(name, kind)

    def _key(self, key: Any, name: str) -> Any:
        count = len(self.tensors)
        encoded = self.encode(key, name)
        if len(self.tensors) > count:
            # Tensors are keys by identity, so nothing would find the restored one.
            _refuse(name, "dict or set keyed by a tensor")
        return encoded

    def _numpy(self, value: Any, name: str) -> Any:
        if isinstance(value, np.str_):
            return str(value)
        scalar = isinstance(value, np.generic)
        dtype = value.dtype.name
        if dtype not in (_NUMPY_SCALARS if scalar else _NUMPY_ARRAYS) or np.ma.isMA(value):
            _refuse(name, f"NumPy {_kind_of(value)}" + ("" if scalar else f" of {dtype}"))
        if scalar:
            return {"numpy": dtype, "value": self.encode(value.item(), name)}
        # A copy, in this machine's byte order.
        tensor = torch.from_numpy(np.array(value, dtype, order="C"))
        return self._tensor(tensor, name) | {"numpy": dtype}

    def _tensor(self, tensor: torch.Tensor, name: str) -> dict[str, Any]:
        if (
            tensor.layout != torch.strided
            or tensor.is_quantized
            or tensor.is_nested
            or tensor.is_meta
        ):
            _refuse(name, "compressed sparse, quantized, nested or meta tensor")
        while name in self.tensors:  # The keys 1 and "1" are spelt alike.
            name += "'"
        self.tensors[name] = tensor
        dtype = str(tensor.dtype).removeprefix("torch.")
        fields: dict[str, Any] = {"tensor": name, "dtype": dtype, "shape": list(tensor.shape)}
        # Of the restored tensor, which is dense, so that it is described alike when it is saved.
        if not tensor.is_contiguous():
            restored = torch.empty_like(tensor, device="meta")
            if not restored.is_contiguous():
                fields["strides"] = restored.stride()
        if self._device.type != "cpu":
            fields["host"] = tensor.is_cpu
        return fields


class Decoder:
    """Makes tensors without values, and keeps them by name for the engine to fill."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tensors: dict[str, torch.Tensor] = {}
        # Those that may be filled where they are, which takes no more memory.
        self.reusable: dict[str, torch.Tensor] = {}

    def decode(self, value: Any, scalars_on_device: bool = False) -> Any:
        def inner(item: Any) -> Any:
            return self.decode(item, scalars_on_device)

        match value:
            case list():
                return [inner(item) for item in value]
            case {"tensor": _}:
                return self._tensor(value, scalars_on_device)
            case {"dict": entries}:
                kind = _MAPPINGS[value.get("type", "dict")]
                return kind({_frozen(inner(key)): inner(item) for key, item in entries})
            case {"tuple": items}:
                return tuple(inner(items))
            case {"set": items}:
                members = map(_frozen, inner(items))
                return frozenset(members) if "type" in value else set(members)
            case {"deque": limit, "value": items}:
                return collections.deque(inner(items), limit)
            case {"sparse": shape, "coalesced": coalesced, "value": parts}:
                # It shares their memory, so it is filled when they are.
                indices, values = inner(parts)
                return torch.sparse_coo_tensor(
                    indices, values, shape, check_invariants=False, is_coalesced=coalesced
                )
            case {"bytes": text}:
                return base64.b64decode(text)
            case {"float": text}:
                return float(text)
            case {"numpy": dtype, "value": item}:
                return np.dtype(dtype).type(inner(item))
            case {"torch": "dtype", "value": name}:
                return _dtype(name)
        return value

    def _tensor(self, fields: dict[str, Any], scalars_on_device: bool) -> Any:
        name, shape, dtype = fields["tensor"], fields["shape"], _dtype(fields["dtype"])
        tensor = self.reusable.get(name)
        if tensor is None or (list(tensor.shape), tensor.dtype) != (shape, dtype):
            # What was saved on a CPU does not say. PyTorch keeps counters on the host.
            host = "numpy" in fields or fields.get("host", not shape and not scalars_on_device)
            device = "cpu" if host else self._device
            if "strides" in fields:
                tensor = torch.empty_strided(shape, fields["strides"], dtype=dtype, device=device)
            else:
                tensor = torch.empty(shape, dtype=dtype, device=device)
        self.tensors[name] = tensor
        return tensor.numpy() if "numpy" in fields else tensor


class FilledDecoder(Decoder):
    """For a value whose tensors have been read already."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__(torch.device("cpu"))
        self.tensors = tensors

    def _tensor(self, fields: dict[str, Any], scalars_on_device: bool) -> Any:
        tensor = self.tensors[fields["tensor"]]
        return tensor.numpy() if "numpy" in fields else tensor


def stand_ins(value: Any) -> dict[str, torch.Tensor]:
    """The tensors of an encoded value, on the meta device."""
    match value:
        case {"tensor": name, "shape": shape, "dtype": dtype}:
            return {name: torch.empty(shape, dtype=_dtype(dtype), device="meta")}
        case dict():
            return stand_ins(list(value.values()))
        case list():
            return {name: each for item in value for name, each in stand_ins(item).items()}
    return {}


def _frozen(key: Any) -> Any:
    """Checkpoints of 0.2 do not tell a frozenset from a set."""
    if isinstance(key, tuple):
        return tuple(map(_frozen, key))
    return frozenset(key) if isinstance(key, set) else key


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise PermanentError(f"the saved state has the unknown dtype {name}")
    return dtype
