import dataclasses
from collections.abc import Callable

import torch

from ballast._errors import Error


@dataclasses.dataclass
class Context:
    """Where the run stands. All but `is_main` and `device` is the same on every worker."""

    device: torch.device
    step: int = 0
    """Completed steps. In a dataset or a loss, that is the index of the step being taken."""
    epoch: int = 0
    """Completed epochs."""
    total_steps: int = 0
    evaluating: bool = False
    """For a dataset or `collate`: whether the batch is for evaluation."""
    is_main: bool = False
    """True on one worker, for logging. Which one may change as workers come and go."""
    get_model: Callable[[], torch.nn.Module] = dataclasses.field(
        default=torch.nn.Module, repr=False
    )
    stopping: bool = False

    @property
    def model(self) -> torch.nn.Module:
        """For fit's callbacks: the model, in evaluation mode until the callback returns."""
        return self.get_model()

    def stop(self) -> None:
        """In `on_step`, `on_eval` or your own loop, on any worker: ends the run at this step."""
        self.stopping = True


current: Context | None = None


def context() -> Context:
    """The run that the calling function is part of."""
    if current is None:
        raise Error("ballast.context() needs ballast.init, or a function that ballast.fit calls")
    return current
