"""Has an optimizer update only the parameters that this worker holds, and fetches the rest.

Only the optimizer's own code sees None for a gradient that is elsewhere. The script's hooks and its
closure see the placeholder, or what they compute from the gradients would be silently partial.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ballast import _compile, _engine, _torch_private
from ballast._errors import PermanentError


class StepHooks:
    def __init__(
        self, name: str, optimizer: Optimizer, worker: _engine.Worker, stack: contextlib.ExitStack
    ) -> None:
        """The stack removes them."""
        self._name, self._optimizer, self._worker = name, optimizer, worker
        hooks = _torch_private.step_hooks(optimizer)
        assert hooks is not None
        self._pre_hooks, self._post_hooks = hooks
        # More than 1 inside a subclass's call of super().step().
        self._depth = 0
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._unshared: list[torch.Tensor] = []
        self._first = stack.enter_context(register_optimizer_step_pre_hook(self._before_hooks))
        self._before = stack.enter_context(optimizer.register_step_pre_hook(self._before_update))
        self._after = stack.enter_context(optimizer.register_step_post_hook(self._after_update))
        stack.callback(self._reveal)

    def check_finished(self) -> None:
        """Between steps. PyTorch runs no hook after an exception, which the script may catch."""
        self._depth = 0
        if self._unshared:
            raise PermanentError(
                f"{self._name}.step raised an exception and the loop went on, but the job is "
                "sharded, so the workers may now have different parameters. Let the exception "
                "end the worker, or set `training.sharding: none`"
            )

    def forget_step(self) -> None:
        """For one that raised, if the engine has since given up this worker's state."""
        self._depth, self._hidden, self._unshared = 0, [], []

    @_compile.untraced
    def _before_hooks(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is self._optimizer and self._worker.is_sharded():
            self._reveal()
            self._pre_hooks.move_to_end(self._before.id)

    @_compile.untraced
    def _before_update(self, _: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._depth += 1
        self._hide()
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._wrap(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._wrap(args[1]), *args[2:]), kwargs
        return args, kwargs

    def _wrap(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Even while the job is not sharded, since a `backward` in the closure may change that."""

        @_compile.untraced
        @functools.wraps(closure)
        def revealing(*args: Any, **kwargs: Any) -> Any:
            self._reveal()
            # An optimizer calls it before it changes anything, so an exception here does no harm.
            depth, self._depth, self._unshared = self._depth, 0, []
            loss = closure(*args, **kwargs)
            self._depth = depth
            self._hide()
            return loss

        return revealing

    @_compile.untraced
    def _after_update(self, *_: object) -> None:
        self._depth -= 1
        if not self._unshared or (self._depth > 0 and not self._has_scripts_post_hook()):
            return
        self._reveal()
        parameters = self._unshared
        if self._depth == 0:
            self._unshared = []
        self._worker.share_parameters(parameters)

    def _has_scripts_post_hook(self) -> bool:
        _, of_all = _torch_private.global_step_hooks()
        hooks = [*self._post_hooks.values(), *of_all.values()]
        return not all(getattr(each, "__module__", "").startswith("ballast.") for each in hooks)

    def _hide(self) -> None:
        if not self._worker.is_sharded():
            return
        self._reveal()
        before_all, _ = _torch_private.global_step_hooks()
        before_all.move_to_end(self._first.id, last=False)
        self._post_hooks.move_to_end(self._after.id, last=False)
        gradients = {
            parameter: parameter.grad
            for group in self._optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        }
        self._unshared = list(gradients)
        self._hidden = [each for each in gradients.items() if not self._worker.holds(each[0])]
        for parameter, _ in self._hidden:
            parameter.grad = None

    def _reveal(self) -> None:
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []
