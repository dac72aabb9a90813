"""What a benchmark measures, and how its repeats are summed up and printed."""

import dataclasses
import statistics

from ballast._speed import pairing


@dataclasses.dataclass
class Figure:
    """One repeat's result. A benchmark with no target may give only the dict of `sides`."""

    sides: dict[str, float]
    target: float | None = None
    # The ratio is Ballast's cost over the peer's, and the target its upper limit.
    is_cost: bool = False
    rounds: pairing.Comparison | None = None


def paired(rounds, target):
    return Figure(dict(zip(("ballast", "peer"), rounds.rates, strict=True)), target, rounds=rounds)


def summarize(name, repeats):
    figures = [each if isinstance(each, Figure) else Figure(each) for each in repeats]
    first = figures[0]
    values = {side: [each.sides[side] for each in figures] for side in first.sides}
    row = {side: {"median": statistics.median(v), "values": v} for side, v in values.items()}
    if "peer" not in row:
        return row
    ours, theirs = row["ballast"]["median"], row["peer"]["median"]
    # Above 1, Ballast is ahead, unless it is a cost.
    above, below = (theirs, ours) if name.endswith(", s") else (ours, theirs)
    row["ratio"] = above / below if below > 0 else None
    if first.rounds:
        # One start's rounds share its luck, such as where its memory lies. Several starts do not.
        whole = pairing.Comparison(*values.values()) if figures[1:] else first.rounds
        row["ratio"], row["interval"] = whole.ratio, whole.interval
        row["capped"] = not all(each.rounds.is_settled for each in figures)
        row["rounds"] = [dataclasses.asdict(each.rounds) for each in figures]
    if first.target and row["ratio"]:
        row["target"], row["at_most"] = first.target, first.is_cost
        row["met"] = row["ratio"] <= first.target if first.is_cost else row["ratio"] >= first.target
    return row


def cell(side):
    if side is None:
        return ""
    values = side["values"]
    spread = f" ({min(values):.5g} to {max(values):.5g})" if len(values) > 1 else ""
    return f"{side['median']:.5g}{spread}"


def print_columns(name, ours, theirs, ratio, notes):
    print(f"{name:66} {ours:26} {theirs:26} {ratio:23} {notes}".rstrip(), flush=True)


def print_header():
    print_columns("", "Ballast", "Peer", "Ratio (95% interval)", "Target")


def print_row(name, row):
    ratio, notes = f"{row['ratio']:.3f}" if row.get("ratio") else "", []
    if "target" in row:
        verdict = pairing.verdict(row["met"], row["target"], row.get("interval"))
        notes.append(f"{'at most ' * row['at_most']}{row['target']:g}: {verdict}")
    if "interval" in row:
        ratio += " ({:.3f} to {:.3f})".format(*row["interval"])
        notes.append(f"{sum(len(each['ours']) for each in row['rounds'])} rounds")
        notes += ["the time cap was hit"] * row["capped"]
    print_columns(name, cell(row["ballast"]), cell(row.get("peer")), ratio, "; ".join(notes))
