import json
import os
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ballast import _engine, _module_state, _pretrained, _references, _wrappers
from ballast._modules import MAIN


def _overriding(model: nn.Module, method: str) -> dict[str, nn.Module]:
    layers = _module_state.with_extra_state(model, method)
    return {_wrappers.plain_name(model, key): layer for key, layer in layers.items()}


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
    code runs. "JOB" stands for that job's newest checkpoint, and "JOB@best" or "JOB@STEP" for
    another. The keywords are those of `init_from`; without them, a tensor that is missing, extra
    or of another shape raises `ballast.Error` before anything is written.

    In a Ballast checkpoint of several modules, `key` names the one to read, by default `model`.

    A PEFT adapter's folder fills the model's active adapter, and the base weights stay.

    A module that has `set_extra_state` is given its `_extra_state`, after the tensors are filled.
    """
    setters = _overriding(model, "set_extra_state")
    extra = setters | _overriding(model, "get_extra_state")
    targets = [
        (plain, tensor)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
        if (plain := _wrappers.plain_name(model, name)) not in extra
    ]
    path = _references.resolve(uri)
    rules = _patterns(allow_missing), _patterns(ignore), dict(rename or {})
    description = json.dumps(_pretrained.Records({MAIN: model}).save())
    notes, states = _engine.load(targets, list(setters), path, ema, key, *rules, description)
    _module_state.set_extra_states(setters, states)
    return notes
