"""What a micro-batch's step has done, and how several of those make one batch's."""

import dataclasses
import io
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ballast import _packing
from ballast.lightning._attributes import Appended
from ballast.lightning._metrics import Update


class Logged(NamedTuple):
    """A call of self.log."""

    name: str
    value: Any
    metric: str | None
    """In place of `value`: the name of one of the module's metrics."""
    weight: int
    options: dict[str, Any]


@dataclasses.dataclass
class Record:
    samples: int
    loss: torch.Tensor | None = None
    output: Any = None
    logged: list[Logged] = dataclasses.field(default_factory=list)
    updates: list[Update] = dataclasses.field(default_factory=list)
    appended: list[Appended] = dataclasses.field(default_factory=list)


class _Packed(NamedTuple):
    structure: bytes
    tensors: list[torch.Tensor]
    on_device: list[bool]


class _Splitter(_packing._Splitter):
    on_device: list[bool]

    def persistent_id(self, value: Any) -> Any:
        reference = super().persistent_id(value)
        if reference is not None:
            self.on_device.append(not value.is_cpu)
        return reference


def pack(record: Record) -> _Packed:
    """Records travel on the CPU, and a hook expects each tensor where the step left it."""
    structure = io.BytesIO()
    splitter = _Splitter(structure)
    splitter.on_device = []
    splitter.dump(record)
    return _Packed(structure.getvalue(), splitter.tensors, splitter.on_device)


def unpack(packed: _Packed, device: torch.device) -> Record:
    places = zip(packed.tensors, packed.on_device, strict=True)
    record: Record = _packing.join(
        packed.structure, [t.to(device) if on else t for t, on in places]
    )
    return record


def mean(values: Sequence[torch.Tensor], weights: Sequence[int]) -> torch.Tensor:
    stacked = torch.stack([each.reshape(()) for each in values])
    factors = torch.tensor(weights, dtype=torch.float64, device=stacked.device)
    dtype = torch.promote_types(stacked.dtype, torch.get_default_dtype())
    return ((stacked * factors).sum() / factors.sum()).to(dtype)


def merge_logged(records: Sequence[Record]) -> list[Logged]:
    groups: dict[tuple[str, str], list[Logged]] = {}
    for record in records:
        for each in record.logged:
            groups.setdefault((each.name, repr(each.options)), []).append(each)
    return list(map(_merge_calls, groups.values()))


def _merge_calls(calls: list[Logged]) -> Logged:
    first, weights = calls[0], [each.weight for each in calls]
    if first.metric is not None:
        return first
    values, reduction = [each.value for each in calls], first.options["reduce_fx"]
    if reduction in ("sum", "min", "max"):
        value = getattr(torch, reduction)(torch.stack([each.reshape(()) for each in values]))
    else:
        value = mean(values, weights)
    return first._replace(value=value, weight=sum(weights))


def merge_outputs(values: Sequence[Any], weights: Sequence[int]) -> Any:
    """Rows are joined, whole numbers are summed, and other numbers are averaged."""
    first = values[0]
    if len(values) == 1 or any(type(each) is not type(first) for each in values):
        return next((each for each in values if each is not None), None)
    if isinstance(first, Mapping):
        merged = {}
        for key in dict.fromkeys(key for each in values for key in each):
            having = [i for i, each in enumerate(values) if key in each]
            members = [values[i][key] for i in having]
            merged[key] = merge_outputs(members, [weights[i] for i in having])
        return merged
    if isinstance(first, tuple):
        parts = [merge_outputs(each, weights) for each in zip(*values, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    if isinstance(first, list):
        return [item for each in values for item in each]
    if isinstance(first, torch.Tensor) and first.dim() > 0:
        fits = all(each.shape[1:] == first.shape[1:] for each in values)
        return torch.cat(list(values)) if fits else list(values)
    if isinstance(first, torch.Tensor):
        return mean(values, weights) if first.is_floating_point() else torch.stack([*values]).sum()
    if isinstance(first, float):
        return sum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)
    return sum(values) if isinstance(first, numbers.Integral) else first
