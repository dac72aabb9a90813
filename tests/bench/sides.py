"""The two sides of a comparison. Each trains until it is stopped, and tells its steps."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from support.cluster import Cluster, probe, until

from ballast._speed.torchrun import PEER_ENVIRONMENT, Torchrun
from ballast.v1 import job_pb2

HERE = Path(__file__).parent
BATCHES = {"cnn": 128, "mlp": 128, "resnet18": 64, "lm": 32, "gpt": 16, "gpt-large": 4}
WARM_STEPS = 5
# For the first steps, which may have to compile.
START_SECONDS = 900


class Step(NamedTuple):
    time: float
    number: int
    workers: int


class Work(NamedTuple):
    model: str = "cnn"
    workers: int = 2
    # For each worker: Ballast's replicas, and the peer's passes of accumulation.
    shares: int = 1
    save_every: int = 0
    # The peer must poll for a signal to save at, which costs it an all-reduce in each step.
    resizable: bool = False
    # With "fit" or "loop", Ballast trains the Python model that way, with a Python optimizer.
    # The sides of sharding.py have ways of their own.
    way: str = ""
    compiled: bool = False
    # For the peer. Ballast's BatchNorm is always synchronised.
    sync_batch_norm: bool = False
    # For sharding.py: the allocator returns what is freed, which is slower.
    returns_memory: bool = False

    @property
    def restarts(self):
        """Only a side that saves is killed. Any other failure must show."""
        return 100 if self.save_every else 0


@contextlib.contextmanager
def own_cluster(slots, **environment):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Cluster(folder, **environment)) as cluster,
    ):
        yield cluster.up(slots)


def read_steps(folder):
    lines = (folder / "log").read_text().split("\n")[:-1]
    return [Step(float(t), int(step), int(n)) for t, step, n in map(str.split, lines)]


class Ours:
    def __init__(self, cluster, data, work):
        self.cluster, self.data, self.work = cluster, data, work

    def command(self):
        model, way = self.work.model, "compiled" if self.work.compiled else self.work.way
        script = ["python", str(HERE / "models.py"), model]
        if way:
            return [*script, way, str(self.data)]
        if model in ("cnn", "mlp"):
            return ["ballast-train", f"--model={model}", f"--data={self.data}"]
        return script

    def optimizer(self):
        return {"kind": "sgd", "lr": 0.01, "momentum": 0.9}

    def settings(self):
        """Further `training` fields."""
        return {}

    @contextlib.contextmanager
    def training(self):
        model, workers, shares, save_every, *_ = self.work
        spec = probe(
            spec={
                "command": self.command(),
                "max_restarts": self.work.restarts,
                # It may be suspended in a step while the other side starts.
                "timeouts": {"step_seconds": 2 * START_SECONDS},
            },
            workers=f"1:{workers}",
            checkpoint={"every_steps": save_every or 10**9},
            replicas=workers * shares,
            global_batch=BATCHES[model],
            steps=10**9,
            # Every core computes, so neither side has processes that load.
            loader_workers=0,
            optimizer=self.optimizer(),
            **self.settings(),
        )
        with self.cluster.client() as self.client:
            job = self.client.submit(spec)
            self.job, self.launched = job.id, job.create_time.ToNanoseconds() / 1e9
            try:
                warm = any(news.job.step >= WARM_STEPS for news in self.client.watch(self.job))
                assert warm, self.client.status(self.job).message
                yield self
            finally:
                if self.client.status(self.job).state != job_pb2.JOB_STATE_FAILED:
                    self.client.cancel(self.job)

    def check(self):
        status = self.client.status(self.job)
        assert status.state == job_pb2.JOB_STATE_RUNNING, status.message

    def pids(self):
        pids = [worker.pid for worker in self.client.status(self.job).workers]
        assert min(pids) > 0
        return pids

    def steps(self):
        points = self.client.metrics(self.job)
        return [Step(each.time.ToNanoseconds() / 1e9, each.step, each.workers) for each in points]

    def kill(self):
        """Returns when, and a test for the steps that come after it."""
        pid = max(self.client.status(self.job).workers, key=lambda worker: worker.id).pid
        assert pid > 0
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        return killed, lambda step: step.workers == self.work.workers - 1 and step.time > killed

    def shrink(self):
        self.client.resize(self.job, self.work.workers - 1)


class Peer:
    def __init__(self, _, data, work):
        self.data, self.work = data, work

    def command(self):
        work = self.work
        words = [HERE / "peer.py", self.data.absolute(), self.folder, work.model]
        words += [BATCHES[work.model], work.shares, work.save_every]
        return [*words, *map(int, (work.resizable, work.sync_batch_norm, work.compiled))]

    def launch(self, workers):
        output = self.folder / "output"
        self.torchrun = Torchrun(self.command(), workers, self.work.restarts, output)

    @contextlib.contextmanager
    def training(self):
        with tempfile.TemporaryDirectory() as folder:
            self.folder, self.launched = Path(folder), time.time()
            (self.folder / "log").touch()
            self.launch(self.work.workers)
            try:
                until(self.is_warm, "the first steps", START_SECONDS)
                yield self
            finally:
                self.torchrun.stop()

    def is_warm(self):
        self.check()
        return len(self.steps()) >= WARM_STEPS

    def check(self):
        self.torchrun.check()

    def pids(self):
        workers = (self.folder / f"pid{rank}" for rank in range(self.work.workers))
        return [self.torchrun.pid, *(int(path.read_text()) for path in workers)]

    def steps(self):
        return read_steps(self.folder)

    def kill(self):
        killed = time.time()
        os.kill(int((self.folder / "pid1").read_text()), signal.SIGKILL)
        return killed, lambda step: killed < (self.folder / "pid0").stat().st_mtime < step.time

    def shrink(self):
        self.torchrun.stop()
        self.launch(1)


class Torchft:
    """Its survivor goes on without a restart, but with its own half of the batch only."""

    # It cannot go on until the lost worker's heartbeat is this late. The default is 5000.
    HEARTBEAT_TIMEOUT_MS = 300

    def __init__(self, _, data, work):
        self.data, self.work = data, work

    @contextlib.contextmanager
    def training(self):
        os.environ.setdefault("RUST_LOG", "error")  # Or the lighthouse logs every step.
        from torchft.coordination import LighthouseServer

        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (self.folder / "log").touch()
            lighthouse = LighthouseServer(
                "127.0.0.1:0", 1, quorum_tick_ms=10, heartbeat_timeout_ms=self.HEARTBEAT_TIMEOUT_MS
            )
            stack.callback(lighthouse.shutdown)
            address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
            model, workers = self.work.model, self.work.workers
            for rank in range(workers):
                words = [self.data, self.folder, model, BATCHES[model], rank, workers]
                self.last = subprocess.Popen(
                    [sys.executable, HERE / "peer_torchft.py", *map(str, words)],
                    env=os.environ | PEER_ENVIRONMENT | {"TORCHFT_LIGHTHOUSE": address},
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                stack.enter_context(self.last)
                stack.callback(self.last.kill)
            until(
                lambda: sum(step.workers == workers for step in self.steps()) >= WARM_STEPS,
                "the first steps",
            )
            yield self

    def steps(self):
        return read_steps(self.folder)

    def kill(self):
        killed = time.time()
        self.last.kill()
        return killed, lambda step: step.workers == 1 and step.time > killed
