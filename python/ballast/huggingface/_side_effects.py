"""What compute_loss and prediction_step leave on the trainer.

A worker runs only some of the micro-batches, and runs them again after a fault. So each works on a
copy of the trainer's plain attributes, and returns its changes. Every worker applies them all.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from transformers import Trainer

from ballast.huggingface import _checks, _plain
from ballast.huggingface._state import left_out_of

Path = tuple[Any, ...]


@dataclasses.dataclass
class Effects:
    """Of one micro-batch. A path is an attribute's name, and then keys of dicts."""

    weight: float = 1.0
    appended: dict[Path, list[Any]] = dataclasses.field(default_factory=dict)
    assigned: dict[Path, Any] = dataclasses.field(default_factory=dict)
    # They travel on the CPU.
    on_device: set[Path] = dataclasses.field(default_factory=set)
    logs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    trl_metrics: dict[tuple[str, str], list[float]] = dataclasses.field(default_factory=dict)
    trl_tokens: int = 0

    def compare(self, path: Path, before: Any, after: Any) -> None:
        are_dicts = isinstance(before, dict) and isinstance(after, dict)
        # An attribute is missing if it is no longer plain.
        if are_dicts and (not path or before.keys() <= after.keys()):
            for key, value in after.items():
                empty: object = [] if isinstance(value, list) else ...
                self.compare((*path, key), before.get(key, empty), value)
            return
        if _plain.is_same(before, after):
            return
        if any(not getattr(each, "is_cpu", True) for each in _plain.tensors_in(after)):
            self.on_device.add(path)
        if type(before) is type(after) is list and _plain.is_same(before, after[: len(before)]):
            self.appended[path] = after[len(before) :]
        else:
            self.assigned[path] = after


def _mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    if not all(isinstance(each, int | float) for each in values) or not sum(weights):
        return values[0]
    return sum(v * w for v, w in zip(values, weights, strict=True) if w) / sum(weights)


class _View(MutableMapping[str, Any]):
    """A dict without some of its keys."""

    def __init__(self, whole: dict[str, Any], hidden: set[str]) -> None:
        self._whole, self._hidden = whole, hidden

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._whole if key not in self._hidden)

    def __len__(self) -> int:
        return len(self._whole.keys() - self._hidden)

    def __getitem__(self, key: str) -> Any:
        return self._whole[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._whole[key] = value

    def __delitem__(self, key: str) -> None:
        del self._whole[key]


class SideEffects:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._is_trl = _checks.is_from_trl(trainer)
        self._left_out = {"_metrics", "_total_train_tokens"} if self._is_trl else set()
        own = vars(trainer)
        hidden = own.keys() - _plain.attributes(own, left_out_of(trainer)).keys()
        self.attributes = _View(own, hidden - {"log"})
        """Those that a micro-batch has its own copy of."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[Effects]:
        """The trainer is as it was afterwards."""
        trainer, effects = self._trainer, Effects()
        own = self.attributes
        original = dict(own)
        before = _plain.attributes(own, self._left_out)
        own.update(_plain.copied(before, torch.clone))
        own["log"] = lambda logs, *_, **__: effects.logs.append(dict(logs))
        if self._is_trl:
            trainer._metrics = {k: type(v)(list) for k, v in trainer._metrics.items()}
            trainer._total_train_tokens = 0
        yield effects
        if self._is_trl:
            effects.trl_tokens = trainer._total_train_tokens
            for mode, metrics in trainer._metrics.items():
                effects.trl_metrics |= {(mode, name): each for name, each in metrics.items()}
        effects.compare((), before, _plain.attributes(own, self._left_out))
        own.clear()
        own.update(original)

    def apply(self, all_effects: Sequence[Effects]) -> None:
        """As if these micro-batches had been one batch.

        A list gets all their items, and any other attribute the last one's value.
        """
        for effects in all_effects:
            for path, value in effects.assigned.items():
                holder, key = self._find(path)
                holder[key] = self._placed(value, path in effects.on_device)
            for path, items in effects.appended.items():
                holder, key = self._find(path)
                holder.setdefault(key, []).extend(self._placed(items, path in effects.on_device))
        if self._is_trl:
            self._add_trl_metrics(all_effects)
        for i in range(max(len(each.logs) for each in all_effects)):
            logged = [(each.logs[i], each.weight) for each in all_effects if i < len(each.logs)]
            self._trainer.log(_means(logged))

    def _find(self, path: Path) -> tuple[dict[Any, Any], Any]:
        holder = vars(self._trainer)
        for key in path[:-1]:
            holder = holder[key]
        return holder, path[-1]

    def _placed(self, value: Any, on_device: bool) -> Any:
        device = self._trainer.args.device if on_device else "cpu"
        return _plain.copied(value, lambda tensor: tensor.to(device))

    def _add_trl_metrics(self, all_effects: Sequence[Effects]) -> None:
        """On several GPUs, TRL would have gathered these into one value for all."""
        trainer = self._trainer
        trainer._total_train_tokens += sum(each.trl_tokens for each in all_effects)
        rows = [
            ({key: value}, each.weight)
            for each in all_effects
            for key, values in each.trl_metrics.items()
            for value in values
        ]
        for (mode, name), mean in _means(rows).items():
            if name == "num_tokens":
                trainer._metrics[mode][name] = [trainer._total_train_tokens]
            else:
                trainer._metrics[mode][name].append(mean)


def _means(rows: Sequence[tuple[dict[Any, Any], float]]) -> dict[Any, Any]:
    """Each key's weighted mean, over the rows that have it."""
    return {
        key: _mean(*zip(*((row[key], weight) for row, weight in rows if key in row), strict=True))
        for key in dict.fromkeys(key for row, _ in rows for key in row)
    }
