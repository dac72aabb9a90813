"""Times Ballast and PyTorch's own stack in turn on the same work. See docs/performance.md."""

import argparse
import contextlib
import importlib.util
import json
import signal
import statistics
import tempfile
from pathlib import Path

import checkpoints
import coordinator
import soak
import streaming
import training
from support.cluster import Cluster

# Each takes the bench, and returns {figure: {side: value}} for one repeat.
MEASURES = {
    "cnn": training.throughput("cnn"),
    "mlp": training.throughput("mlp"),
    "resnet18": training.throughput("resnet18"),
    "lm": training.throughput("lm"),
    "replicas": training.replicas,
    "loop": training.own_loop,
    "start": training.start,
    "kill": training.kill,
    "kill-torchft": training.kill_beside_torchft,
    "resize": training.resize,
    "faults": training.faults,
    "checkpoint": checkpoints.large,
    "checkpoint-shapes": checkpoints.shapes,
    "checkpoint-frozen": checkpoints.frozen,
    "streams": streaming.streams,
    "scale": coordinator.scale,
    "history": coordinator.history,
    "soak": soak.soak,
}
# They take minutes, and are an average in themselves.
ONCE = {"faults", "scale", "history", "soak"}
# Only when named: conda-forge has no torchft, and its servers listen on every interface.
OPTIONAL = {"kill-torchft"}


class Bench:
    def __init__(self, cluster, data, smoke):
        self.cluster, self.data, self.smoke = cluster, data, smoke

    def size(self, usual, token):
        """With --smoke, only enough to show that the benchmark runs."""
        return token if self.smoke else usual


def summarize(runs):
    summary = {}
    for figure in runs[0]:
        sides = {side: [run[figure][side] for run in runs] for side in runs[0][figure]}
        summary[figure] = {
            side: {"median": statistics.median(values), "values": values}
            for side, values in sides.items()
        }
        if "peer" in sides:
            ours, theirs = (summary[figure][side]["median"] for side in ("ballast", "peer"))
            # Above 1, Ballast is ahead.
            better, worse = (theirs, ours) if figure.endswith(", s") else (ours, theirs)
            summary[figure]["ratio"] = better / worse if worse > 0 else None
    return summary


def cell(side):
    if side is None:
        return ""
    values = side["values"]
    spread = f" ({min(values):.5g} to {max(values):.5g})" if len(values) > 1 else ""
    return f"{side['median']:.5g}{spread}"


def show(figure, ours, theirs, ratio):
    print(f"{figure:63} {ours:31} {theirs:31} {ratio}".rstrip(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "names",
        nargs="*",
        choices=[*MEASURES, "all"],
        help="all leaves out kill-torchft, and the default soak as well",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every timing here")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, which measure nothing")
    arguments = parser.parse_intermixed_args()
    usual = [name for name in MEASURES if name not in OPTIONAL]
    names = arguments.names or [name for name in usual if name != "soak"]
    names = usual if "all" in names else names
    if "kill-torchft" in names and not importlib.util.find_spec("torchft"):
        parser.error("kill-torchft needs torchft; see docs/performance.md")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the clusters are stopped.
    results = {}
    show("", "Ballast", "Peer", "Ratio")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Cluster(folder).up(2)) as cluster,
    ):
        bench = Bench(cluster, arguments.data, arguments.smoke)
        for name in names:
            repeats = 1 if name in ONCE or arguments.smoke else arguments.repeats
            results[name] = summarize([MEASURES[name](bench) for _ in range(repeats)])
            for figure, row in results[name].items():
                ratio = f"{row['ratio']:.2f}" if row.get("ratio") else ""
                show(figure, cell(row["ballast"]), cell(row.get("peer")), ratio)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
