"""What self.log has gathered so far, as plain values."""

from typing import Any

import torch

from ballast.lightning._metrics import Metrics

_OPTIONS = (
    "add_dataloader_idx",
    "enable_graph",
    "logger",
    "metric_attribute",
    "on_epoch",
    "on_step",
    "prog_bar",
)
_FIELDS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")
_TABLES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_FLAGS = ("_first_loop_iter", "_current_fx")


def save_results(results: Any, metrics: Metrics) -> list[dict[str, Any]]:
    names = {id(metric): name for name, metric in metrics.named.items()}
    saved = []
    for each in results.values():
        meta, fields = each.meta, {k: v for k, v in vars(each).items() if k in _FIELDS}
        saved.append(
            {
                "hook": meta.fx.partition(".")[0],
                "name": meta.name,
                "loader": meta.dataloader_idx,
                "metric": None if each.is_tensor else names[id(fields.pop("value"))],
                "options": {key: getattr(meta, key) for key in _OPTIONS}
                | {"reduce_fx": meta.reduce_fx.__name__}
                | {"rank_zero_only": meta.sync.rank_zero_only},
                "fields": fields,
            }
        )
    return saved


def load_results(
    results: Any, saved: list[dict[str, Any]], metrics: Metrics, strategy: Any
) -> None:
    """Lets Lightning make each entry, so that it accepts the module's next call as the same."""
    results.clear()
    loader = results.dataloader_idx
    for each in saved:
        results.dataloader_idx = each["loader"]
        value = metrics.named.get(each["metric"], torch.zeros((), device=strategy.root_device))
        options = each["options"] | {"batch_size": 1, "sync_dist_fn": strategy.reduce}
        results.log(each["hook"], each["name"], value, **options)
        vars(next(reversed(results.values()))).update(each["fields"])
    results.dataloader_idx = loader


def save_latest(connector: Any) -> dict[str, Any]:
    tables = {name: dict(getattr(connector, name)) for name in _TABLES}
    return tables | {name: getattr(connector, name) for name in _FLAGS}


def load_latest(connector: Any, saved: dict[str, Any]) -> None:
    for name in _TABLES:
        getattr(connector, name).clear()
        getattr(connector, name).update(saved[name])
    for name in _FLAGS:
        setattr(connector, name, saved[name])
