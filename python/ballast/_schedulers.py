"""Continues another tool's run with a scheduler whose interval only the program knows."""

import contextlib
import copy
import math
from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, ReduceLROnPlateau

from ballast._errors import PermanentError


def _rates_after(scheduler: Any, counts: set[int]) -> dict[int, float]:
    """The first group's rate after so many calls of `step`. The scheduler stays as it is."""
    groups = scheduler.optimizer.param_groups
    settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
    settings, state = copy.deepcopy((settings, scheduler.state_dict()))
    rates = {}
    # Past its end a schedule may fail in any way: it refuses, runs off a table or turns complex.
    with contextlib.suppress(Exception):
        for count in range(max(counts) + 1):
            if count in counts:
                rates[count] = float(groups[0]["lr"])
            scheduler.step()
    scheduler.load_state_dict(state)
    for group, before in zip(groups, settings, strict=True):
        group.update(before)
    return rates


def catch_up(scheduler: Any, steps: int, epochs: int, rate: float | None) -> None:
    """The run's last rate shows whether its scheduler stepped with each step or each epoch."""
    groups = scheduler.optimizer.param_groups
    counter = scheduler._schedulers[0] if isinstance(scheduler, ChainedScheduler) else scheduler
    if counter.last_epoch > 0 or steps == 0:
        return  # The program has seen to it.
    if isinstance(scheduler, ReduceLROnPlateau):
        if rate is None or not groups[0]["lr"]:
            raise PermanentError("continue_training found no learning rate for ReduceLROnPlateau")
        factor = rate / float(groups[0]["lr"])
        for group in groups:
            group["lr"] = group["lr"] * factor
        return
    # A script may save before it steps the scheduler, and a dropped last batch shifts the epochs.
    near = {steps: {steps - 1, steps}, epochs: {epochs - 1, epochs, epochs + 1}}
    rates = _rates_after(scheduler, set().union(*near.values()))
    fitting = [
        count
        for count, others in near.items()
        if rate is not None
        if any(math.isclose(rates[each], rate, rel_tol=1e-6) for each in others & rates.keys())
    ]
    if len(fitting) != 1:
        raise PermanentError(
            f"continue_training cannot tell from the file's learning rate how often the "
            f"{type(scheduler).__name__} had stepped. Before the loop, call its step() that often: "
            f"{epochs} times if it steps with each epoch, or {steps} times if with each step"
        )
    for _ in range(fitting[0]):
        scheduler.step()
