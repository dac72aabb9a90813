import os
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ballast import _engine, _modules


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
    """
    targets = [
        (_modules.plain_name(model, name), tensor)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
    ]
    path = os.path.expanduser(uri)
    rules = _patterns(allow_missing), _patterns(ignore), dict(rename or {})
    return _engine.load(targets, path, ema, key, *rules)
