import pytest


def long_except(values, *kept):
    """Parameters of which CI runs only those `kept`."""
    assert set(kept) <= set(values)
    return [pytest.param(each, marks=[] if each in kept else [pytest.mark.long]) for each in values]
