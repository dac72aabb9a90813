"""torch.compile can silently do nothing, and such a run must not be timed as compiled."""

from ballast._errors import PermanentError


def require_compiled() -> None:
    """To be called after the model has been."""
    from torch._dynamo.utils import counters

    if not counters["stats"]["unique_graphs"]:
        raise PermanentError("torch.compile compiled nothing, and the model ran eagerly")
