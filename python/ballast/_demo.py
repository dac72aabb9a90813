"""`ballast demo`: trains one job undisturbed, then through a kill and a resize."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

from ballast import _engines, fashion_mnist
from ballast._errors import Error
from ballast._scratch_cluster import Json, ScratchCluster, digest, members

JOB = Path(__file__).with_name("fashion.yaml")
LEAST_ACCURACY = 0.87


def train_twice(cluster: ScratchCluster) -> None:
    def ballast(*words: object) -> None:
        cluster.run(*words, show=True)

    def reach(step: int) -> Json:
        return cluster.wait_until("moved", lambda job: job["step"] >= step, f"step {step}")

    ballast("up", "--cpu-slots", 4)
    print("\n== On 1 worker, undisturbed")
    ballast("run", JOB.name, "--set", "name=steady", "--workers", 1)

    print("\n== On 4 workers, one of them killed, then paused and resumed on 3")
    ballast("submit", JOB.name, "--set", "name=moved", "--workers", 4)
    victim = members(reach(120))[0]["pid"]
    print(f"$ kill -9 {victim}", flush=True)
    os.kill(victim, signal.SIGKILL)
    reach(200)
    ballast("events", "moved")
    ballast("status", "moved")
    ballast("pause", "moved")
    ballast("resume", "moved", "--workers", 3, "--follow")


def compare(jobs: list[Json]) -> None:
    print("\n== Result")
    for job in jobs:
        accuracy = job["metrics"]["eval_accuracy"]
        print(f"{job['name']:8} digest {digest(job)}  test accuracy {accuracy:.2%}")
    if len(set(map(digest, jobs))) != 1:
        raise Error("the digests differ")
    if jobs[0]["metrics"]["eval_accuracy"] < LEAST_ACCURACY:
        raise Error(f"the accuracy is below {LEAST_ACCURACY:.0%}")
    print("The digests are equal: the same weights and optimizer state, bit for bit.")


def demo(data: Path) -> None:
    _engines.folder()  # With no engine, nothing is worth fetching.
    fashion_mnist.fetch(data)
    # CPU slots, so that it runs the same with any number of GPUs.
    with ScratchCluster(CUDA_VISIBLE_DEVICES="") as cluster:
        (cluster.folder / "data").mkdir()
        (cluster.folder / "data/fashion-mnist").symlink_to(data.resolve())
        shutil.copy(JOB, cluster.folder)
        train_twice(cluster)
        jobs = [cluster.json("status", name) for name in ("steady", "moved")]
    compare(jobs)


if __name__ == "__main__":
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=cache / "ballast/fashion-mnist")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        demo(parser.parse_args().data)
    except (Error, OSError) as error:
        sys.exit(f"ballast: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
