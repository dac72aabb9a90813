"""Seeded faults against real processes. CHAOS_FAULTS and CHAOS_SEED choose another run."""

import contextlib
import os
import random
import signal
from collections import Counter
from pathlib import Path

import pytest
from support.cluster import digest, is_alive, members, probe, until
from support.elastic import elastic, pids
from support.kept import assert_kept, saved_steps

FAULTS = int(os.environ.get("CHAOS_FAULTS", "16"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
POLICY = {
    "every_steps": 5,
    "keep_every_steps": 20,
    "keep_best": {"metric": "eval_loss", "count": 2},
}


class Chaos:
    """Each method is one fault, and returns once it is known to have fired."""

    def __init__(self, cluster, job):
        self.cluster, self.job, self.random = cluster, job, random.Random(SEED)
        self.agent = cluster.add_node("b", "--cpu-slots", 2)
        self.outages = 0

    def running(self):
        """Waits for progress only, so that a fault may land in the last one's aftermath."""
        step = self.cluster.status(self.job)["step"]
        return self.cluster.await_job(
            self.job, lambda s: s["stepping"] and s["step"] > step, "a step"
        )

    def signal_worker(self, status, number):
        victim = self.random.choice(members(status))
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim["pid"], number)
        self.cluster.await_job(self.job, lambda s: victim["id"] not in pids(s), "the loss")
        until(lambda: not is_alive(victim["pid"]), "the worker to be gone")

    def kill_worker(self, status):
        self.signal_worker(status, signal.SIGKILL)

    def stop_worker(self, status):
        self.signal_worker(status, signal.SIGSTOP)

    def kill_agent(self, status):
        self.agent.kill()
        assert self.agent.wait() == -signal.SIGKILL
        doomed = [worker["pid"] for worker in status["workers"] if worker["node"] == "b"]
        until(lambda: not any(pid and is_alive(pid) for pid in doomed), "its workers to die")
        self.agent = self.cluster.add_node("b", "--cpu-slots", 2)

    def kill_coordinator(self, _):
        before = self.cluster.info["server_pid"]
        os.kill(before, signal.SIGKILL)
        self.cluster.info = self.cluster.json("up")
        assert self.cluster.info["server_pid"] != before

    def long_outage(self, status):
        """The coordinator misses dozens of saves. Every other time, no worker lives to tell."""
        os.kill(self.cluster.info["server_pid"], signal.SIGKILL)
        before = saved_steps(self.cluster, self.job)
        until(lambda: len(saved_steps(self.cluster, self.job) - before) > 24, "many saves")
        self.outages += 1
        if self.outages % 2 == 0:
            for pid in pids(status).values():
                os.kill(pid, signal.SIGKILL)
        self.cluster.info = self.cluster.json("up")

    def resize(self, status):
        workers = self.random.choice([n for n in (1, 2, 3, 4) if n != len(members(status))])
        self.cluster.cli("resize", self.job, workers)
        self.cluster.await_training(self.job, workers)
        self.cluster.cli("resize", self.job, "1:4")

    def pause(self, _):
        assert self.cluster.json("pause", self.job)["state"] == "JOB_STATE_PAUSED"
        self.cluster.cli("resume", self.job)

    def preempt(self, _):
        before = len(self.cluster.events(self.job, "PREEMPTION"))
        self.cluster.train(probe(workers=4, steps=1, spec={"priority": 1}))
        assert len(self.cluster.events(self.job, "PREEMPTION")) > before


def processes_of(job):
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"BALLAST_JOB_ID={job}".encode() in environ.read_bytes():
                found.append(environ.parent.name)
    return found


@pytest.mark.parametrize("options", [[], ["loop"]], ids=["task", "own-loop"])
def test_chaos_ends_on_the_undisturbed_digest(new_cluster, faults, options):
    cluster = new_cluster(BALLAST_HEARTBEAT_TIMEOUT="3").up(2)
    fields = {"ema_decay": 0.9, "eval_every_steps": 7, "global_batch": 19, "accumulation": 2}
    policy = {"checkpoint": POLICY, "spec": {"max_restarts": 10}}
    job = cluster.submit(elastic(faults.option, *options, **fields, **policy))
    chaos, fired = Chaos(cluster, job), Counter()
    kinds = [chaos.kill_worker, chaos.stop_worker, chaos.kill_agent, chaos.kill_coordinator]
    kinds += [chaos.resize, chaos.pause, chaos.preempt, chaos.long_outage]
    while fired.total() < FAULTS:
        for fault in chaos.random.sample(kinds, min(len(kinds), FAULTS - fired.total())):
            fault(chaos.running())
            fired[fault.__name__] += 1
    assert len(fired) == len(kinds)

    chaos.running()
    steps = cluster.json("pause", job)["step"] + 3
    final = cluster.resume({"id": job}, 3, f"training.steps={steps}")
    reference = cluster.train(elastic(*options, workers=1, steps=steps, **fields))
    assert digest(final) == digest(reference)
    assert cluster.values(job) == cluster.values(reference["id"])
    assert final["same_bits"]
    assert_kept(cluster, job)
    assert processes_of(job) == []
    print(f"{dict(fired)} in {steps} steps and {final['generation']} generations")
