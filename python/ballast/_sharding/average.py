"""The moving average after the loop, when the workers that hold its parts cannot be asked."""

import contextlib
import warnings
from collections.abc import Iterator

from torch import nn

from ballast._load import load
from ballast._modules import MAIN, Modules


@contextlib.contextmanager
def from_checkpoint(modules: Modules, checkpoint: str) -> Iterator[None]:
    """Gives `model` the average that the checkpoint has. Its own values wait in host memory."""
    model = modules.named[MAIN]
    assert isinstance(model, nn.Module)
    entries = [each for each in modules.parameters + modules.buffers if each.module == MAIN]
    if unsaved := [x.name for x in entries if x.transient and x.tensor.is_floating_point()]:
        warnings.warn(
            f"after the loop of a sharded job, the buffer {unsaved[0]} keeps its last value in "
            "place of its average, because it is not in the model's state dict",
            stacklevel=1,
        )
    own = {each.tensor: each.tensor.detach().to("cpu", copy=True) for each in entries}
    try:
        load(model, checkpoint, ema=True)
        yield
    finally:
        for tensor, values in own.items():
            tensor.detach().copy_(values)
