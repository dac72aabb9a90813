"""The ratio of two rates on a machine whose speed drifts.

The sides run short slices in the order ABBA, so a steady drift slows both alike. Each such round
gives one ratio, and rounds are repeated until the interval of their geometric mean is narrow.
"""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence

# The width of the interval to reach, as a fraction of the ratio.
WIDTH = 0.05
# Fewer could agree by chance, and the first narrow interval ends the run.
FEWEST_ROUNDS = 8

# Runs one side for a moment, and returns its rate.
Slice = Callable[[], float]


def _student_t(freedom: int) -> float:
    """The 97.5th percentile. Past the table, a series in 1 / freedom is right to 0.2%."""
    table = (12.706, 4.303, 3.182, 2.776, 2.571)
    if freedom <= len(table):
        return table[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3


@dataclasses.dataclass
class Comparison:
    """Each side's rate in each round."""

    ours: Sequence[float]
    theirs: Sequence[float]

    @property
    def rates(self) -> tuple[float, float]:
        return statistics.geometric_mean(self.ours), statistics.geometric_mean(self.theirs)

    @property
    def ratio(self) -> float:
        ours, theirs = self.rates
        return ours / theirs

    @property
    def interval(self) -> tuple[float, float]:
        """The ratio's 95% confidence interval. It needs two rounds."""
        logs = [math.log(a / b) for a, b in zip(self.ours, self.theirs, strict=True)]
        margin = _student_t(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
        return self.ratio / math.exp(margin), self.ratio * math.exp(margin)

    @property
    def is_narrow(self) -> bool:
        low, high = self.interval
        return high - low < WIDTH * self.ratio

    @property
    def is_settled(self) -> bool:
        return len(self.ours) >= FEWEST_ROUNDS and self.is_narrow


def compare_pairs(
    sides: Sequence[Slice], pairs: Sequence[tuple[int, int]], cap_seconds: float
) -> list[Comparison]:
    """Compares the sides at each pair of indices. A round takes all of them, as in ABCCBA.

    Runs until every result is settled or the cap has passed, and for two rounds at least.
    """
    deadline = time.monotonic() + cap_seconds
    rates: list[list[float]] = [[] for _ in sides]
    results = [Comparison(rates[ours], rates[theirs]) for ours, theirs in pairs]
    while len(rates[0]) < 2 or not (
        all(each.is_settled for each in results) or time.monotonic() >= deadline
    ):
        forward = [side() for side in sides]
        backward = [side() for side in reversed(sides)]
        for own, first, second in zip(rates, forward, reversed(backward), strict=True):
            own.append(math.sqrt(first * second))
    return results


def compare(ours: Slice, theirs: Slice, cap_seconds: float) -> Comparison:
    return compare_pairs([ours, theirs], [(0, 1)], cap_seconds)[0]


def verdict(met: bool, target: float, interval: Sequence[float] | None) -> str:
    unsure = interval is not None and interval[0] < target < interval[1]
    return ("met" if met else "missed") + (", within the noise" if unsure else "")
