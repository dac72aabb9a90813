"""Whether a program's optimizers can be sharded."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

from ballast import _torch_private
from ballast._errors import PermanentError
from ballast._optimization import Optimization
from ballast._sharding import trial

if TYPE_CHECKING:
    from ballast._tracked import Tracked


def problem(tracked: "Tracked") -> str:
    """Why they cannot, or "". It changes no state and no random generator."""
    try:
        _torch_private.check_sharding()
    except PermanentError as error:
        return str(error)
    for name, optimization in tracked.optimizations.items():
        if reason := _reason_against(optimization):
            return f"{name} ({type(optimization.optimizer).__name__}) {reason}"
    known = {id(each.optimizer) for each in tracked.optimizations.values()}
    names = tracked.modules.parameter_names
    for name, value in tracked.objects.items():
        for each in [value] if isinstance(value, Optimizer) else _optimizers_in(value):
            stepped = (parameter for group in each.param_groups for parameter in group["params"])
            if id(each) not in known and any(id(parameter) in names for parameter in stepped):
                return (
                    f"{name} ({type(value).__name__}) saves an optimizer by a state dict of its "
                    "own, which cannot be divided among workers"
                )
    return ""


def _optimizers_in(owner: object) -> Iterator[Optimizer]:
    for value in getattr(owner, "__dict__", {}).values():
        members = value.values() if isinstance(value, dict) else value
        if not isinstance(value, dict | list | tuple):
            members = [value]
        yield from (each for each in members if isinstance(each, Optimizer))


def _reason_against(optimization: Optimization) -> str:
    optimizer = optimization.optimizer
    if isinstance(optimizer, torch.optim.LBFGS):
        return "updates each parameter from the gradients of all"
    if inner := next(_optimizers_in(optimizer), None):
        return f"is a wrapper around another optimizer ({type(inner).__name__})"
    if not _torch_private.step_hooks(optimizer):
        return "does not call Optimizer.__init__, so its step takes no hooks"
    if optimization.needs_closure:
        return "needs a closure, and may change the parameters between its calls"
    if callable(getattr(optimizer, "eval", None)):
        return "changes the parameters outside its step, in train() and eval()"
    if type(optimizer) is getattr(torch.optim, type(optimizer).__name__, None):
        return ""
    return trial.reason_against(optimizer)
