"""Times Ballast and torchrun in turn on the same work. See docs/performance.md."""

import argparse
import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import checkpoints
from support.cluster import Cluster, members, probe, until

WARM_STEPS = 10
# Without these, glibc hands activations back to the kernel after every step.
PEER_TUNING = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "THP_MEM_ALLOC_ENABLE": "1",
    "OMP_NUM_THREADS": "1",
}


def gap_at_shrink(steps):
    """From the last step on 2 workers to the first on 1. `steps` are (time, workers)."""
    return min(t for t, n in steps if n == 1) - max(t for t, n in steps if n == 2)


class Ours:
    def __init__(self, cluster, data):
        self.cluster, self.data = cluster, data

    @contextlib.contextmanager
    def training(self):
        spec = {"command": ["ballast-train", "--model=cnn", f"--data={self.data}"]}
        fields = {"workers": "1:2", "replicas": 2, "global_batch": 128, "steps": 10**6}
        optimizer = {"kind": "sgd", "lr": 0.01, "momentum": 0.9}
        self.job = self.cluster.submit(
            probe(spec=spec, checkpoint={"every_steps": 100}, optimizer=optimizer, **fields)
        )
        yield self.cluster.await_job(self.job, lambda s: s["step"] >= WARM_STEPS, "the first steps")
        self.cluster.cli("cancel", self.job)

    def steps_until(self, done):
        # Asking takes a core from the workers, so it starts only once the measured part is over.
        time.sleep(1)

        def read():
            points = self.cluster.points(self.job)
            steps = [(datetime.fromisoformat(p["time"]).timestamp(), p["workers"]) for p in points]
            return steps if any(map(done, steps)) else None

        return until(read, "a step")

    def start(self):
        with self.training() as status:
            submitted = datetime.fromisoformat(status["create_time"]).timestamp()
            return self.steps_until(bool)[0][0] - submitted

    def kill(self):
        with self.training() as status:
            killed = time.time()
            os.kill(members(status)[1]["pid"], signal.SIGKILL)
            return min(t for t, n in self.steps_until(lambda step: step[1] == 1) if n == 1) - killed

    def resize(self):
        with self.training():
            self.cluster.cli("resize", self.job, 1)
            return gap_at_shrink(self.steps_until(lambda step: step[1] == 1))


class Peer:
    def __init__(self, data):
        self.data = data

    def launch(self, workers):
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            port = unused.getsockname()[1]
        flags = [
            f"--nproc-per-node={workers}",
            "--max-restarts=3",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        script = [Path(__file__).with_name("peer.py"), self.data, self.folder]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *flags, *script],
            env=os.environ | PEER_TUNING | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def steps(self):
        lines = (self.folder / "log").read_text().split("\n")[:-1]
        return [(float(t), int(workers)) for t, _, workers in map(str.split, lines)]

    @contextlib.contextmanager
    def training(self):
        with tempfile.TemporaryDirectory() as folder:
            self.folder = Path(folder)
            (self.folder / "log").touch()
            self.launch(2)
            try:
                until(lambda: len(self.steps()) >= WARM_STEPS, "the first steps")
                yield
            finally:
                self.stop()

    def start(self):
        launched = time.time()
        with self.training():
            return self.steps()[0][0] - launched

    def kill(self):
        with self.training():
            first = (self.folder / "pid0").read_text()
            killed = time.time()
            os.kill(int((self.folder / "pid1").read_text()), signal.SIGKILL)
            until(lambda: (self.folder / "pid0").read_text() != first, "the restart")
            restarted = time.time()
            return (
                until(lambda: [t for t, _ in self.steps() if t > restarted], "a step")[0] - killed
            )

    def resize(self):
        with self.training():
            self.stop()
            self.launch(1)
            until(lambda: self.steps()[-1][1] == 1, "a step")
            return gap_at_shrink(self.steps())


MEASURES = {
    "start": "submission to the first step",
    "kill": "kill -9 to the next step",
    "resize": "last step on 2 workers to the first on 1",
}


def summary(seconds):
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


def measure_checkpoints(cluster, repeats):
    cases = checkpoints.cases(cluster, PEER_TUNING | {"GLOO_SOCKET_IFNAME": "lo"})
    runs = [{name: case() for name, case in cases.items()} for _ in range(repeats)]
    for name in cases:
        print(name)
        for figure in runs[0][name]:
            text = summary([run[name][figure] for run in runs])
            print(
                f"  {figure:10}{text.replace(' s ', ' ') if 'MiB' in figure else text}", flush=True
            )
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", choices=[*MEASURES, "checkpoint"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write every timing here")
    arguments = parser.parse_intermixed_args()
    results = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Cluster(folder).up(2)) as cluster,
    ):
        sides = {"ballast": Ours(cluster, arguments.data), "torchrun": Peer(arguments.data)}
        for name in arguments.names or [*MEASURES, "checkpoint"]:
            if name == "checkpoint":
                results[name] = measure_checkpoints(cluster, arguments.repeats)
                continue
            times = results[name] = {side: [] for side in sides}
            for _ in range(arguments.repeats):
                for side, runner in sides.items():
                    times[side].append(getattr(runner, name)())
            ours, theirs = times.values()
            ratio = statistics.median(theirs) / statistics.median(ours)
            print(f"{MEASURES[name]}: {ratio:.1f} times shorter")
            print(f"  ballast  {summary(ours)}\n  torchrun {summary(theirs)}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
