"""The `.grad` of a parameter whose gradient is on other workers.

Every worker runs the same code on its `.grad`s. So a change to a placeholder can be left out,
because the holders make it. Whatever needs the values is refused.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ballast._errors import PermanentError

# These take only the shape, the strides, the dtype and the device of their first argument.
_FACTORIES = {
    getattr(torch.ops.aten, name)
    for fill in ("empty", "full", "ones", "zeros")
    for name in (f"{fill}_like", f"new_{fill}")
} | {torch.ops.aten.rand_like, torch.ops.aten.randn_like}
# The first would leave the workers' generators apart, and the second change the layout.
_NOT_TO_SKIP = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}

_cache = WeakTensorKeyDictionary()


class Placeholder(torch.Tensor):
    parameter_name: str

    @staticmethod
    def __new__(cls, like: torch.Tensor, device: torch.device, name: str) -> "Placeholder":
        made: Placeholder = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
        )
        made.parameter_name = name
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise PermanentError(
            f"the gradient of {self.parameter_name} is on other workers, because the job is "
            "sharded (training.sharding: optimizer), so the script cannot read it here. Use "
            "step.clip_grad_norm or the grad_norm metric, or set `training.sharding: none`"
        )

    # These reach for the memory without an operator.
    tolist = numpy = data_ptr = untyped_storage = refuse
    __array__ = __dlpack__ = __reduce_ex__ = __deepcopy__ = refuse

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<the gradient of {self.parameter_name}, which other workers hold>"


def make(parameter: torch.Tensor, name: str) -> torch.Tensor:
    made: Placeholder | None = _cache.get(parameter)
    if made is None or made.parameter_name != name or _layout(made) != _layout(parameter):
        made = _cache[parameter] = Placeholder(parameter, parameter.device, name)
    return made


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _flatten(each)
    else:
        yield value


def _find(*values: Any) -> list[Placeholder]:
    return [each for each in _flatten(values) if isinstance(each, Placeholder)]


def _empty_like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = _find(args, *kwargs.values())[0]
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    written = [given[x.name] for x in arguments if x.alias_info and x.alias_info.is_write]
    if op.overloadpacket in _FACTORIES and first is args[0]:
        return op(_empty_like(first, first.device), *args[1:], **kwargs)
    if not written and op.is_view and first is args[0]:
        return _view(op, first, args[1:], kwargs)
    if len(written) == 1 and _NOT_TO_SKIP.isdisjoint(op.tags):
        if isinstance(written[0], Placeholder):
            return written[0]
        if op.name().startswith("aten::_foreach_") and written[0] is args[0]:
            return _change_the_rest(op, args, kwargs)
    first.refuse()


def _view(op: Any, base: Placeholder, args: Any, kwargs: dict[str, Any]) -> Any:
    views = op(_empty_like(base, "meta"), *args, **kwargs)
    made = [Placeholder(each, base.device, base.parameter_name) for each in _flatten(views)]
    return made[0] if isinstance(views, torch.Tensor) else made


def _change_the_rest(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Runs an in-place `_foreach_` operator at the positions that have a real tensor."""
    real = [i for i, each in enumerate(args[0]) if not isinstance(each, Placeholder)]

    def select(value: Any, argument: Any) -> Any:
        if isinstance(value, list | tuple):
            return [value[i] for i in real]
        return value[real] if argument.name == "scalars" else value

    if real:
        rest = list(map(select, args, op._schema.arguments))
        if sources := _find(rest):
            sources[0].refuse()
        op(*rest, **kwargs)
