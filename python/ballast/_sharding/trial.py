"""Tries whether an optimizer of an unknown class treats each parameter by itself.

A copy of it takes a few steps on tiny parameters with all the gradients. More copies then play
workers that hold some of them, and must get the same bits.
"""

import collections
import contextlib
import copy
import inspect
import random
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ballast import _compile, _generators, _torch_private

# One for each step. They span any threshold at which an optimizer may clip.
_GRADIENT_SCALES = (1.0, 1e3, 1e-3, 1.0, 30.0, 1.0)
# At this step no parameter has a gradient.
_IDLE_STEP = 3
_LONGEST_SIDE = 4


class _Unfit(Exception):
    """Its text goes on from the optimizer's name."""


class _Outcome(NamedTuple):
    """Of one step."""

    parameters: list[torch.Tensor]
    states: list[object]
    shared: object
    """All that belongs to no one parameter."""


def reason_against(optimizer: Optimizer) -> str:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    everything = range(len(parameters))
    try:
        with _leaving_no_trace(parameters):
            whole = list(_take_steps(optimizer, parameters, everything, []))
            for held in _subsets(len(parameters)):
                parts = _take_steps(optimizer, parameters, held, whole)
                for expected, found in zip(whole, parts, strict=True):
                    _compare(expected, found, held)
    except _Unfit as reason:
        return str(reason)
    except Exception as error:
        return f"failed in a trial on tiny parameters, with {type(error).__name__}: {error}"
    return ""


def _subsets(count: int) -> Iterator[list[int]]:
    """For any two indices, some subset has the first without the second."""
    for bit in range((count - 1).bit_length()):
        for side in (0, 1):
            yield [i for i in range(count) if (i >> bit) & 1 == side]
    yield []


def _compare(expected: _Outcome, found: _Outcome, held: Collection[int]) -> None:
    for i in held:
        same = _bits(found.parameters[i]) == _bits(expected.parameters[i])
        if not same or found.states[i] != expected.states[i]:
            raise _Unfit("updates a parameter differently when the others have no gradient")
    if found.shared != expected.shared:
        raise _Unfit("keeps a value that depends on the gradients of several parameters")


def _gpus_of(parameters: list[torch.Tensor]) -> list[torch.device]:
    return list({each.device for each in parameters if each.is_cuda})


@contextlib.contextmanager
def _leaving_no_trace(parameters: list[torch.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_generators.borrowed())
        stack.enter_context(torch.random.fork_rng(_gpus_of(parameters)))
        stack.enter_context(_compile.running_eagerly())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for hooks in _torch_private.global_step_hooks():
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _take_steps(
    optimizer: Optimizer, real: list[torch.Tensor], held: Collection[int], whole: list[_Outcome]
) -> Iterator[_Outcome]:
    """After each step the parameters become those of `whole`, as if their holders had sent them."""
    generator = torch.Generator().manual_seed(0)

    def draw(like: torch.Tensor, scale: float) -> torch.Tensor:
        shape = [min(side, _LONGEST_SIDE) for side in like.shape]
        return (torch.randn(shape, generator=generator, device="cpu") * scale).to(like.detach())

    tiny = [nn.Parameter(draw(each, 1), each.requires_grad) for each in real]
    trial = _copy_onto(optimizer, real, tiny)
    for step, scale in enumerate(_GRADIENT_SCALES):
        gradients = [draw(each, scale) for each in tiny]
        if isinstance(optimizer, torch.optim.SparseAdam):
            gradients = [each.to_sparse() for each in gradients]
        for i in () if step == _IDLE_STEP else held:
            tiny[i].grad = gradients[i]
        _step(trial, tiny)
        yield _outcome(trial, tiny)
        for each in tiny:
            each.grad = None
        for each, value in zip(tiny, whole[step].parameters if whole else [], strict=False):
            each.detach().copy_(value)


def _step(trial: Optimizer, tiny: list[nn.Parameter]) -> None:
    before, generators = list(map(_bits, tiny)), _generator_states(tiny)
    had_gradient = [each.grad is not None for each in tiny]

    def closure() -> torch.Tensor:
        if list(map(_bits, tiny)) != before:
            raise _Unfit("calls its closure after it has changed the parameters")
        return torch.ones(())

    step: Callable[..., object] = trial.step
    step(**{"closure": closure} if "closure" in inspect.signature(step).parameters else {})
    if _generator_states(tiny) != generators:
        raise _Unfit("draws random numbers, which would depend on the parameters that a worker has")
    if [each.grad is not None for each in tiny] != had_gradient:
        raise _Unfit("sets or clears `.grad` in its step")
    for each, bits, had in zip(tiny, before, had_gradient, strict=True):
        if not had and _bits(each) != bits:
            raise _Unfit("changes parameters that have no gradient")


def _generator_states(parameters: list[Any]) -> object:
    of_torch = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus_of(parameters))]
    return _bits([of_torch, np.random.get_state()]), random.getstate()


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """A scheduler puts a `step` on the object, which is bound to it."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("state", "step") and not name.startswith("_optimizer_")
    }


def _copy_onto(
    optimizer: Optimizer, real: list[torch.Tensor], tiny: list[nn.Parameter]
) -> Optimizer:
    """With its settings and attributes, but with no hooks and the state of a new one."""
    trial = object.__new__(type(optimizer))
    memo: dict[int, Any] = dict(zip(map(id, real), tiny, strict=True)) | {id(optimizer): trial}
    vars(trial).update(copy.deepcopy(_own_attributes(optimizer), memo))
    for name, value in vars(optimizer).items():
        if name.startswith("_optimizer_"):
            vars(trial)[name] = type(value)()
    for group in trial.param_groups:
        # As a warm-up begins with. Nothing would move.
        if group.get("lr") == 0:
            group["lr"] += 0.01
    trial.state = collections.defaultdict(dict)
    # Some make their state in the constructor, as Adagrad does.
    with contextlib.suppress(Exception):
        taken = inspect.signature(type(optimizer)).parameters
        settings = {name: value for name, value in trial.defaults.items() if name in taken}
        trial.state = type(optimizer)(list(map(dict, trial.param_groups)), **settings).state
    return trial


def _outcome(trial: Optimizer, tiny: list[nn.Parameter]) -> _Outcome:
    others = {key: value for key, value in trial.state.items() if not torch.is_tensor(key)}
    # A flag may only note that a first gradient was checked, as one of fused SGD does.
    attributes = [each for each in _own_attributes(trial).values() if not isinstance(each, bool)]
    return _Outcome(
        [each.detach().clone() for each in tiny],
        [_bits(trial.state.get(each, {})) for each in tiny],
        _bits([others, attributes], set(map(id, tiny))),
    )


def _bits(value: Any, left_out: Collection[int] = ()) -> object:
    """What `==` can compare exactly, with NaN equal to itself."""
    if id(value) in left_out:
        return None
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().cpu().contiguous().flatten()
        return flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, torch.Generator):
        return _bits(value.get_state())
    if isinstance(value, dict):
        return [_bits(each, left_out) for each in value.values()]
    if isinstance(value, list | tuple | collections.deque):
        return [_bits(each, left_out) for each in value]
    return repr(value) if isinstance(value, int | float | str | np.generic) else None
