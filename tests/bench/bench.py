"""Times Ballast and PyTorch's own stack in turn on the same work. See docs/performance.md."""

import argparse
import contextlib
import importlib.util
import json
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import audits
import checkpoints
import coordinator
import figures
import hosts
import loading
import pytest
import sharding
import soak
import streaming
import throughput
import training
from support.cluster import Cluster

# Each takes the bench, and returns {name: Figure or {side: value}} for one repeat.
PAIRED = {
    "cnn": throughput.on_each_count("cnn", 1.15),
    "mlp": throughput.on_each_count("mlp", 1.4),
    "resnet18": throughput.resnet18,
    "lm": throughput.on_each_count("lm", 1.0),
    "lm-compiled": throughput.on_each_count("lm", 1.0, compiled=True),
    "replicas": throughput.replicas,
    "loop": throughput.own_loop,
    "sharding": sharding.speed_and_memory,
    "control": throughput.control,
}
MEASURES = {
    **PAIRED,
    "audits": audits.audits,
    "hosts": hosts.hosts,
    "start": training.start,
    "kill": training.kill,
    "kill-torchft": training.kill_beside_torchft,
    "sharding-kill": sharding.kill,
    "resize": training.resize,
    "faults": training.faults,
    "checkpoint": checkpoints.large,
    "checkpoint-shapes": checkpoints.shapes,
    "checkpoint-frozen": checkpoints.frozen,
    "loaders": loading.loaders,
    "streams": streaming.streams,
    "scale": coordinator.scale,
    "history": coordinator.history,
    "soak": soak.soak,
}
# They take minutes, and are an average in themselves.
ONCE = {"audits", "hosts", "faults", "scale", "history", "soak"}
# Only when named: conda-forge has no torchft, and its servers listen on every interface.
OPTIONAL = {"kill-torchft"}


class Bench:
    def __init__(self, cluster, data, smoke, cap):
        self.cluster, self.data, self.smoke, self.cap = cluster, data, smoke, cap

    def size(self, usual, token):
        """With --smoke, only enough to show that the benchmark runs."""
        return token if self.smoke else usual


def measure(bench, name, repeats):
    repeats = 1 if name in ONCE or bench.smoke else repeats or (1 if name in PAIRED else 3)
    runs = [MEASURES[name](bench) for _ in range(repeats)]
    return {each: figures.summarize(each, [run[each] for run in runs]) for each in runs[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "names",
        nargs="*",
        choices=[*MEASURES, "all"],
        help="all leaves out kill-torchft, and the default soak as well",
    )
    parser.add_argument(
        "--repeats", type=int, help="by default 3, but throughput is paired within one start"
    )
    parser.add_argument(
        "--cap", type=float, default=60, help="the most seconds for a ratio's rounds"
    )
    parser.add_argument("--json", type=Path, help="also write every timing here")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, which measure nothing")
    arguments = parser.parse_intermixed_args()
    usual = [name for name in MEASURES if name not in OPTIONAL]
    names = arguments.names or [name for name in usual if name != "soak"]
    names = usual if "all" in names else names
    if "kill-torchft" in names and not importlib.util.find_spec("torchft"):
        parser.error("kill-torchft needs torchft; see docs/performance.md")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the clusters are stopped.
    results, failed = {}, []
    figures.print_header()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Cluster(folder).up(2)) as cluster,
    ):
        bench = Bench(cluster, arguments.data, arguments.smoke, arguments.cap)
        for name in names:
            try:
                results[name] = measure(bench, name, arguments.repeats)
            except pytest.skip.Exception as reason:
                print(f"{name} did not run: {reason}", flush=True)
            except Exception:  # The other figures are still worth having.
                traceback.print_exc()
                failed.append(name)
            for figure, row in results.get(name, {}).items():
                figures.print_row(figure, row)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=2))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
