import dataclasses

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
    model: torch.nn.Module = dataclasses.field(default_factory=torch.nn.Module)
    """For callbacks: a model in evaluation mode whose parameters are the job's."""
    stopping: bool = False

    def stop(self) -> None:
        """In `on_step` or `on_eval`, on any worker: ends the run at this step."""
        self.stopping = True


current: Context | None = None


def context() -> Context:
    """The run that the calling function is part of."""
    if current is None:
        raise Error("ballast.context() is for the functions that ballast.fit calls")
    return current
