import base64
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ballast import _engine, _modules, _values

_EXTRA_STATE = "_extra_state"


class _ExtraStateDecoder(_values.Decoder):
    """For a value whose tensors have been read already."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__(torch.device("cpu"))
        self._read = tensors

    def decode(self, value: Any, scalars_on_device: bool = False) -> Any:
        match value:
            case {"tensor": name}:
                return self._read[name]
            case {"bytes": text}:
                return base64.b64decode(text)
        return super().decode(value, scalars_on_device)


def _overriding(model: nn.Module, method: str) -> dict[str, nn.Module]:
    """The modules that have their own `method`, by the key of their extra state."""
    return {
        _modules.plain_name(model, f"{name}.{_EXTRA_STATE}".lstrip(".")): module
        for name, module in model.named_modules(remove_duplicate=False)
        if getattr(type(module), method) is not getattr(nn.Module, method)
    }


def _patterns(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def load(
    model: nn.Module,
    uri: str | os.PathLike[str],
    ema: bool = False,
    *,
    allow_missing: Iterable[str] = (),
    ignore: Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    key: str = "",
) -> list[str]:
    """Fills a model's tensors where they are, and returns notes on what was found and done.

    `uri` is a Ballast checkpoint, or anything that `ballast checkpoint import` reads. No pickled
    code runs. The keywords are those of `init_from`; without them, a tensor that is missing, extra
    or of another shape raises `ballast.Error` before anything is written.

    In a Ballast checkpoint of several modules, `key` names the one to read, by default `model`.

    A module that has `set_extra_state` is given its `_extra_state`, after the tensors are filled.
    """
    setters = _overriding(model, "set_extra_state")
    extra = setters | _overriding(model, "get_extra_state")
    targets = [
        (plain, tensor)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
        if (plain := _modules.plain_name(model, name)) not in extra
    ]
    path = os.path.expanduser(uri)
    rules = _patterns(allow_missing), _patterns(ignore), dict(rename or {})
    notes, states = _engine.load(targets, list(setters), path, ema, key, *rules)
    for name, module in setters.items():
        if name in states:
            text, tensors = states[name]
            module.set_extra_state(_ExtraStateDecoder(tensors).decode(json.loads(text)))
    return notes
