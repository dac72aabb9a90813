"""The module's torchmetrics. A pass records its updates, and every worker then makes them all."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ballast import _compile
from ballast.lightning._support import refuse

_MERGES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
}
_CACHES = ("_computed", "_forward_cache")


class Update(NamedTuple):
    metric: str
    is_forward: bool
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    state: dict[str, Any] | None = None
    """What the arguments make of a fresh metric, if that is smaller and can be merged."""


def _bytes_of(values: Any) -> int:
    return sum(each.nbytes for each in values if isinstance(each, torch.Tensor))


def _merge_for(metric: Any, name: str) -> Any:
    default = metric._defaults[name]
    merge = _MERGES.get(getattr(metric._reductions[name], "__name__", ""))
    if not isinstance(default, torch.Tensor) or (merge is torch.add and default.any()):
        return None
    return merge


class Metrics:
    def __init__(self, module: nn.Module) -> None:
        import torchmetrics  # Lightning requires it.

        self.metric_class = torchmetrics.Metric
        layers: dict[str, Any] = dict(module.named_modules())
        self.named = {k: v for k, v in layers.items() if isinstance(v, torchmetrics.Metric)}
        self._collections = [
            each for each in layers.values() if isinstance(each, torchmetrics.MetricCollection)
        ]
        for collection in self._collections:
            # Compute groups only save time, and each worker would find them from its own samples.
            for metric in collection.values(copy_state=True):
                vars(metric).update(self._state_of(metric))
            vars(collection).update(_enable_compute_groups=False, _groups_checked=False, _groups={})
        self._parts = {
            name: [each for each in metric.modules() if isinstance(each, torchmetrics.Metric)]
            for name, metric in self.named.items()
        }
        self._mergeable = {
            name
            for name, metric in self.named.items()
            if len(self._parts[name]) == 1
            if all(_merge_for(metric, each) for each in metric._defaults)
        }
        self._is_inside = False

    @staticmethod
    def _state_of(metric: Any) -> dict[str, Any]:
        return {
            key: list(value) if isinstance(value, list) else value.clone()
            for key, value in metric.metric_state.items()
        }

    @contextlib.contextmanager
    def _fresh(self, name: str) -> Iterator[None]:
        saved = [(each, dict(vars(each))) for each in self._parts[name]]
        for metric, _ in saved:
            vars(metric).update(dict.fromkeys(_CACHES), _update_count=0)
            for key, default in metric._defaults.items():
                vars(metric)[key] = [] if isinstance(default, list) else default.clone()
        try:
            yield
        finally:
            for metric, attributes in saved:
                vars(metric).clear()
                vars(metric).update(attributes)

    @contextlib.contextmanager
    def recording(self, record: Callable[[Update], None]) -> Iterator[None]:
        """Meanwhile a metric gives a micro-batch's value as usual, and keeps its state."""
        saved = [(each, dict(vars(each))) for each in (*self.named.values(), *self._collections)]
        for name, metric in self.named.items():
            for method in ("forward", "update", "compute", "reset"):
                real = getattr(metric, method)
                vars(metric)[method] = functools.partial(self._call, record, name, method, real)
        try:
            yield
        finally:
            for each, attributes in saved:
                vars(each).clear()
                vars(each).update(attributes)

    @_compile.untraced
    def _call(
        self,
        record: Callable[[Update], None],
        name: str,
        method: str,
        real: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._is_inside:
            return real(*args, **kwargs)
        if method in ("compute", "reset"):
            refuse(
                f"self.{name}.{method}() in a step",
                "Call the metric for a batch's value, log the metric itself, or use a hook",
            )
        metric, update = self.named[name], Update(name, method == "forward", args, kwargs)
        self._is_inside = True
        try:
            with self._fresh(name):
                known = set(vars(metric))
                result = real(*args, **kwargs)
                state = metric.metric_state
                is_smaller = _bytes_of(state.values()) < _bytes_of([*args, *kwargs.values()])
                # An update that makes an attribute must run on every worker.
                if name in self._mergeable and is_smaller and known == set(vars(metric)):
                    update = Update(name, update.is_forward, state=state)
        finally:
            self._is_inside = False
        record(update)
        return result

    def apply(self, updates: Sequence[Update]) -> None:
        """Makes the updates of one of Lightning's batches."""
        for update in updates:
            self._apply(update)
        for name in dict.fromkeys(each.metric for each in updates if each.is_forward):
            with self._fresh(name):
                for update in updates:
                    if update.metric == name:
                        self._apply(update)
                value = self.named[name].compute()
            self.named[name]._forward_cache = value

    def _apply(self, update: Update) -> None:
        metric = self.named[update.metric]
        if update.state is None:
            metric.update(*update.args, **(update.kwargs or {}))
            return
        for key, value in update.state.items():
            setattr(metric, key, _merge_for(metric, key)(getattr(metric, key), value))
        metric._update_count += 1
        metric._computed = None

    def drop_caches(self) -> None:
        """Between steps, so that a new worker's metrics look the same to the engine."""
        for metric in self.named.values():
            vars(metric).update(dict.fromkeys(_CACHES))
            # The engine saves a layer's numbers only until one of its tensors is replaced.
            states = metric.metric_state.items()
            vars(metric).update({k: v.detach() for k, v in states if torch.is_tensor(v)})
        for collection in self._collections:
            collection._state_is_copy = False

    def state_dict(self) -> dict[str, Any]:
        return {
            name: metric.metric_state | {"_update_count": metric._update_count}
            for name, metric in self.named.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, metric in self.named.items():
            vars(metric).update(state.get(name, {}))
