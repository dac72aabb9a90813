"""Times saving and restoring, beside torch.distributed.checkpoint. See docs/performance.md."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from sides import PEER_ENVIRONMENT
from support.scripts import python_job

SCRIPT = Path(__file__).with_name("state.py")
GIB = 1 << 30
SAVE_EVERY = 5


def read(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def ours(cluster, workers, size, count=256):
    with tempfile.TemporaryDirectory() as name:
        log = Path(name) / "log"
        policy = {"every_steps": SAVE_EVERY, "store": name, "keep": 9}
        fields = {
            "workers": workers,
            "replicas": workers,
            "steps": 3 * SAVE_EVERY,
            "loader_workers": 0,
        }
        job = cluster.train(
            python_job(SCRIPT, "ballast", log, size, count, checkpoint=policy, **fields)
        )
        steps = {each["step"]: each for each in read(log)}
        # What a step takes beyond its computing. The first save also makes the buffer.
        rest = {
            s: each["end"] - steps[s - 1]["end"] - each["compute"]
            for s, each in steps.items()
            if s > 1
        }
        usual = statistics.median(rest[step] for step in range(2, SAVE_EVERY + 1))
        after = range(2 * SAVE_EVERY + 1, 3 * SAVE_EVERY + 1)
        quiet = (steps[SAVE_EVERY]["end"] - steps[1]["end"]) / (SAVE_EVERY - 1)
        times = {
            "stall": rest[after[0]] - usual,
            "lost": steps[after[-1]]["end"] - steps[after[0] - 1]["end"] - len(after) * quiet,
            "durable": seconds(job["latest_checkpoint"]["time"]) - steps[after[-1]]["end"],
        }
        if workers == 2:
            cluster.resume(job, workers, f"training.steps={after[-1] + 1}")
            events = cluster.json("events", job["id"])["events"]
            formed = [each["time"] for each in events if each["kind"] == "EVENT_KIND_GENERATION"][
                -1
            ]
            (restore,) = [each for each in read(log) if "restored" in each]
            times["restore"] = restore["restored"] - seconds(formed)
            times["extra MiB"] = restore["extra_memory"] / (1 << 20)
        return times


def peer(workers, size):
    folder = Path(tempfile.mkdtemp())
    flags = [f"--nproc-per-node={workers}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    words = [*flags, "--local-addr=127.0.0.1", SCRIPT, "peer", folder / "log", size, 256, folder]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *map(str, words)],
        env=os.environ | PEER_ENVIRONMENT,
        check=True,
        capture_output=True,
    )
    times = {}
    for name, value in (entry for each in read(folder / "log") for entry in each.items()):
        times[name] = min(value, times.get(name, value))
    shutil.rmtree(folder)
    return times


def unit(name):
    return name if "MiB" in name else f"{name}, s"


def large(bench):
    size, figures = bench.size(GIB, 1 << 20), {}
    for workers in bench.size((2, 1), (2,)):
        theirs = peer(workers, size)
        for name, value in ours(bench.cluster, workers, size).items():
            sides = {"ballast": value} | ({"peer": theirs[name]} if name in theirs else {})
            figures[f"1 GiB on {workers} of 2 cores: {unit(name)}"] = sides
    return figures


def new_bytes(checkpoints):
    """Of each checkpoint, without the files that an earlier one has too."""
    seen = set()
    for each in checkpoints:
        files = {(info.st_ino, info.st_size) for info in map(os.stat, Path(each["uri"]).iterdir())}
        yield sum(size for _, size in files - seen)
        seen |= files


def frozen(bench):
    """A job's first save, and its next after a resume. No step runs beside either."""
    cluster, figures = bench.cluster, {}
    with tempfile.TemporaryDirectory() as name:
        log, size = Path(name) / "log", bench.size(GIB, 1 << 20)
        fields = {"workers": 2, "replicas": 2, "steps": 1, "loader_workers": 0}
        policy = {"store": name, "keep": 2}
        job = cluster.train(
            python_job(SCRIPT, "frozen", log, size, 256, checkpoint=policy, **fields)
        )
        cluster.resume(job, 2, "training.steps=2")
        saved = cluster.json("checkpoint", "list", job["id"])["checkpoints"]
        ends = {each["step"]: each["end"] for each in read(log) if "step" in each}
        for which, each, written in zip(("first", "later"), saved, new_bytes(saved), strict=True):
            durable = seconds(each["time"]) - ends[each["step"]]
            figures[f"1 GiB frozen, {which} save: durable, s"] = {"ballast": durable}
            figures[f"1 GiB frozen, {which} save: written, MiB"] = {"ballast": written / (1 << 20)}
    return figures


def shapes(bench):
    size = bench.size(GIB // 10, 1 << 20)
    return {
        f"0.1 GiB in {count} tensors: {unit(name)}": {"ballast": value}
        for count in bench.size((256, 2560), (256,))
        for name, value in ours(bench.cluster, 2, size, count).items()
        if name in ("durable", "restore")
    }
