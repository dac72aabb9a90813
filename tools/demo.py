"""Trains one job undisturbed, then through a kill and a resize, and compares the bits."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

JOB = Path(__file__).parent.parent / "examples/fashion.yaml"
LEAST_ACCURACY = 0.87

type Job = dict[str, Any]


def ballast(*words: str) -> None:
    print("$ ballast " + " ".join(words), flush=True)
    subprocess.run(["ballast", *words], check=True)


def status(name: str) -> Job:
    job: Job = json.loads(subprocess.check_output(["ballast", "status", name, "--json"]))
    return job


def await_step(name: str, step: int) -> Job:
    while (job := status(name))["step"] < step:
        if job["state"] not in ("JOB_STATE_QUEUED", "JOB_STATE_RUNNING"):
            sys.exit(f"job {name} stopped early: {job['message']}")
        time.sleep(0.5)
    return job


def train_twice() -> None:
    print("\n== On 1 worker, undisturbed")
    ballast("run", JOB.name, "--set", "name=steady", "--workers", "1")

    print("\n== On 4 workers, one of them killed, then paused and resumed on 3")
    ballast("submit", JOB.name, "--set", "name=moved", "--workers", "4")
    victim = await_step("moved", 120)["workers"][0]["pid"]
    print(f"$ kill -9 {victim}", flush=True)
    os.kill(victim, signal.SIGKILL)
    await_step("moved", 200)
    ballast("events", "moved")
    ballast("status", "moved")
    ballast("pause", "moved")
    ballast("resume", "moved", "--workers", "3", "--follow")


def compare(jobs: list[Job]) -> None:
    print("\n== Result")
    for job in jobs:
        digest, accuracy = job["latest_checkpoint"]["digest"], job["metrics"]["eval_accuracy"]
        print(f"{job['name']:8} digest {digest}  test accuracy {accuracy:.2%}")
    if len({job["latest_checkpoint"]["digest"] for job in jobs}) != 1:
        sys.exit("The digests differ.")
    if jobs[0]["metrics"]["eval_accuracy"] < LEAST_ACCURACY:
        sys.exit(f"The accuracy is below {LEAST_ACCURACY:.0%}.")
    print("The digests are equal: the same weights and optimizer state, bit for bit.")


def main(data: Path) -> None:
    # A cluster of its own, so that it neither sees nor stops the user's.
    with tempfile.TemporaryDirectory(prefix="ballast-demo-") as scratch:
        folder = Path(scratch)
        (folder / "data").mkdir()
        (folder / "data/fashion-mnist").symlink_to(data.resolve())
        (folder / JOB.name).write_text(JOB.read_text())
        os.chdir(folder)
        os.environ["BALLAST_HOME"] = str(folder / "home")
        os.environ.pop("BALLAST_SERVER", None)
        # CPU slots, so that it runs the same with any number of GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        try:
            ballast("up", "--cpu-slots", "4")
            train_twice()
            jobs = [status("steady"), status("moved")]
        finally:
            ballast("down")
    compare(jobs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST")
    main(parser.parse_args().data)
