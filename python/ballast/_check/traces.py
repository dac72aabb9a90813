"""Reads and compares what the workers of a run have traced. See worker/engine/audit/trace.h."""

import collections
from pathlib import Path
from typing import NamedTuple

# In the order in which one follows from another.
_KINDS = ["samples", "output", "loss", "gradient", "state"]
# A sample or an output may differ in a part that nothing reads.
_RESULTS = {"loss", "gradient", "state"}


class Place(NamedTuple):
    step: int
    call: int | None
    replica: int | None
    kind: str
    name: str
    # A layer may run several times, and a replica has several passes.
    occurrence: int


class Trace:
    def __init__(self, folder: Path) -> None:
        # Several workers may have a value for one place, and they should agree.
        self.values: dict[Place, set[str]] = collections.defaultdict(set)
        for file in sorted(folder.glob("*.tsv")):
            self._read(file)

    def _read(self, file: Path) -> None:
        seen: collections.Counter[Place] = collections.Counter()
        # The last line may have been cut short.
        for line in file.read_text(errors="replace").split("\n")[:-1]:
            step, call, replica, kind, name, value = line.split("\t")
            numbers = [int(each) if each else None for each in (call, replica)]
            place = Place(int(step), numbers[0], numbers[1], kind, name, 0)
            self.values[place._replace(occurrence=seen[place])].add(value)
            seen[place] += 1

    def differences(self, other: "Trace") -> list[Place]:
        """In this trace's order. What only one has counts if both have that replica's loss."""
        both = {p[:3] for p in self.values if p.kind == "loss" and p in other.values}
        return [
            place
            for place in {**self.values, **other.values}
            if (place in self.values and place in other.values) or place[:3] in both
            if self.values.get(place) != other.values.get(place)
        ]


def first_difference(reference: Trace, other: Trace) -> Place | None:
    """The first thing that differs, in the first step whose result does."""
    found = [each for each in reference.differences(other) if each.kind in _KINDS]
    step = min((each.step for each in found if each.kind in _RESULTS), default=None)
    # BatchNorm spreads a difference to all replicas, so a layer comes before a replica.
    order: dict[tuple[str, str, int], int] = {}
    for each in reference.values:
        order.setdefault(each[3:], len(order))

    def rank(place: Place) -> tuple[float, int, bool, int]:
        call = float("inf") if place.call is None else place.call
        is_derived = not place.name.startswith("model/")
        return call, _KINDS.index(place.kind), is_derived, order.get(place[3:], len(order))

    return min((each for each in found if each.step == step), key=rank, default=None)


def suspects(reference: Trace, other: Trace, step: int, noise: set[str]) -> list[str]:
    """The program's variables that differ as that step begins, or else as the next does."""
    found = [p for p in reference.differences(other) if p.kind == "variable"]
    for each in (step, step + 1):
        if names := [p.name for p in found if p.step == each and p.name not in noise]:
            return names
    return []
