"""Passes what a trainer logs on to the job's metrics."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from ballast._run import Step

# Ballast records these itself, at every step.
_OWN = {"loss", "learning_rate", "lr", "grad_norm", "loss_scale", "step", "time", "workers"}
# Left out so that two runs of a job have equal metrics.
_TIMINGS = ("_runtime", "_per_second")


def record(step: Step, logs: Iterable[Mapping[str, Any]]) -> None:
    for entry in logs:
        # What is logged before the first update, as by eval_on_start, is of no step's weights.
        if entry.get("step") == step.number + 1:
            step.log(
                {
                    name: value
                    for name, value in entry.items()
                    if isinstance(value, numbers.Real)
                    if name not in _OWN and not name.endswith(_TIMINGS)
                }
            )
