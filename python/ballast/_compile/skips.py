"""Makes it depend on the call, and not on earlier ones, whether a function is compiled.

Dynamo gives up on a function that has a graph break in a loop, and then never looks at it again.
After a training pass through BatchNorm layers it would run a model's evaluation uncompiled, where a
worker that joins just before the evaluation compiles it, to other bits. So here giving up holds
only for calls of the same kind.
"""

import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

_DEEPEST = 2
_MOST_ITEMS = 16


def _flags(layer: nn.Module) -> Hashable:
    """Its mode is one of them."""
    return type(layer), *[each for each in vars(layer).values() if type(each) is bool]


def _kind_of(value: Any, depth: int = 0) -> Hashable:
    if isinstance(value, types.MethodType):
        return value.__func__, _kind_of(value.__self__)
    if isinstance(value, nn.Module):
        return tuple(map(_flags, value.modules()))
    if isinstance(value, torch.Tensor):
        return value.dim(), value.requires_grad
    if isinstance(value, types.FunctionType):
        return value.__code__
    if type(value) in (list, tuple, dict) and depth < _DEEPEST and len(value) <= _MOST_ITEMS:
        items = value.values() if type(value) is dict else value
        return tuple(_kind_of(each, depth + 1) for each in items)
    return value if type(value) is bool else id(type(value))


def kind_of_call(frame: Any) -> Hashable:
    """What commonly decides a function's path. It is found at each call that is not compiled."""
    named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    modules = [each for each in named if isinstance(each, nn.Module)]
    return (
        frame.f_code,
        torch.is_grad_enabled(),
        torch._C._len_torch_dispatch_stack(),
        *map(_kind_of, [*frame.f_locals.values(), *modules]),
    )
