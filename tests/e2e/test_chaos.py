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
CLIPPED_ADAMW = {"optimizer": {"kind": "adamw", "lr": 0.003}, "clip_grad_norm": 0.1}


class Chaos:
    """Each method is one fault, and returns once it is known to have fired."""

    def __init__(self, cluster, job, faults):
        self.faults, self.findings = faults, 0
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

    def flip_bit(self, _):
        """It is repaired from the majority, or in a sharded job undone by going back."""
        victim = self.random.choice(members(self.train_on(self.random.choice([3, 4]))))
        self.faults.set(f"update.flip.{victim['id']}")
        self.faults.await_fired(f"update.flip.{victim['id']}")
        self.findings += 1
        finding = self.await_finding()
        assert f"/out.weight on rank {victim['rank']} differs" in finding
        self.cluster.cli("resize", self.job, "1:4")

    def compute_wrongly(self, _):
        self.train_on(3)
        step = self.cluster.status(self.job)["step"]
        status = self.cluster.await_job(self.job, lambda s: s["verified_step"] > step, "an audit")
        victim = self.random.choice(members(status))
        self.faults.set(f"loss.wrong.{victim['id']}")
        self.findings += 1
        assert f"an audit found that rank {victim['rank']} computed" in self.await_finding()
        slots = self.cluster.nodes()[victim["node"]]["slots"]
        assert [slot["id"] for slot in slots if slot["fault"]] == [victim["slot"]]
        self.cluster.await_training(self.job, 3)
        self.cluster.cli("drain", victim["node"], "--undo", "--slot", victim["slot"])
        self.cluster.cli("resize", self.job, "1:4")

    def list_findings(self):
        kinds = {"EVENT_KIND_REPAIR", "EVENT_KIND_ROLLBACK"}
        events = self.cluster.poll(["events", self.job], "ListEvents", job=self.job)["events"]
        return [each["message"] for each in events if each["kind"] in kinds]

    def await_finding(self):
        return until(lambda: self.list_findings()[self.findings - 1 :], "the finding")[0]

    def count_events(self, text):
        return sum(text in each for each in self.cluster.events(self.job))

    def train_on(self, workers):
        """Returns the job once a boundary has passed, so that every shard has all its copies."""
        self.cluster.cli("resize", self.job, workers)
        step = self.cluster.await_training(self.job, workers)["step"]
        return self.cluster.await_job(self.job, lambda s: s["step"] > step + 1, "two steps")

    def kill_two_workers(self, _):
        """Of three. One is alone on its node, so the survivor cannot hold everything."""
        workers = members(self.train_on(3))
        nodes = Counter(worker["node"] for worker in workers)
        self.random.shuffle(workers)
        victims = sorted(workers, key=lambda worker: nodes[worker["node"]])[:2]
        before = self.count_events("every copy")
        # Stopped first, so that neither can copy what the other held.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for victim in victims:
                os.kill(victim["pid"], number)
        self.cluster.await_event(self.job, "every copy", before + 1)
        self.cluster.cli("resize", self.job, "1:4")

    def hand_over(self, _):
        status = self.train_on(4)
        self.cluster.cli("resize", self.job, "1:4")
        handed, lost = self.count_events("handing over"), self.count_events("every copy")
        self.signal_worker(status, signal.SIGTERM)
        self.running()
        assert self.count_events("handing over") > handed
        assert self.count_events("every copy") == lost

    def switch_sharding(self, _):
        for sharding in ("none", "optimizer"):
            self.cluster.cli("pause", self.job)
            self.cluster.cli("resume", self.job, "--set", f"training.sharding={sharding}")
            status = self.train_on(self.random.choice([3, 4]))
            assert status["training"]["sharding"] == f"SHARDING_{sharding.upper()}"
        self.cluster.cli("resize", self.job, "1:4")


PLAIN = [Chaos.kill_worker, Chaos.stop_worker, Chaos.kill_agent, Chaos.kill_coordinator]
PLAIN += [Chaos.resize, Chaos.pause, Chaos.preempt, Chaos.long_outage]
PLAIN += [Chaos.flip_bit, Chaos.compute_wrongly]
SHARDED = [Chaos.kill_two_workers, Chaos.hand_over, Chaos.switch_sharding]


def processes_of(job):
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"BALLAST_JOB_ID={job}".encode() in environ.read_bytes():
                found.append(environ.parent.name)
    return found


def run_chaos(new_cluster, faults, options, kinds, count, sharding=None, **fields):
    """`sharding` has the settings that the disturbed job has, and its reference has not."""
    cluster = new_cluster(BALLAST_HEARTBEAT_TIMEOUT="3").up(2)
    fields |= {"ema_decay": 0.9, "eval_every_steps": 7, "global_batch": 19, "accumulation": 2}
    fields |= {"audit_every_steps": 9}
    policy = {"checkpoint": POLICY, "spec": {"max_restarts": 10}}
    job = cluster.submit(elastic(faults.option, *options, **fields, **policy, **sharding or {}))
    chaos, fired = Chaos(cluster, job, faults), Counter()
    while fired.total() < count:
        for fault in chaos.random.sample(kinds, min(len(kinds), count - fired.total())):
            fault(chaos, chaos.running())
            fired[fault.__name__] += 1
    assert len(fired) == len(kinds)

    chaos.running()
    steps = cluster.json("pause", job)["step"] + 3
    final = cluster.resume({"id": job}, 3, f"training.steps={steps}")
    reference = cluster.train(elastic(*options, workers=1, steps=steps, **fields))
    assert digest(final) == digest(reference)
    assert cluster.values(job) == cluster.values(reference["id"])
    assert final["same_bits"]
    assert len(chaos.list_findings()) == chaos.findings, "a false positive"
    assert_kept(cluster, job)
    assert processes_of(job) == []
    print(f"{dict(fired)} in {steps} steps and {final['generation']} generations")


BOTH_LOOPS = pytest.mark.parametrize("options", [[], ["loop"]], ids=["task", "own-loop"])


@BOTH_LOOPS
def test_chaos_ends_on_the_undisturbed_digest(new_cluster, faults, options):
    run_chaos(new_cluster, faults, options, PLAIN, FAULTS)


def test_a_sharded_job_ends_on_the_unsharded_digest(new_cluster, faults):
    kinds = [Chaos.kill_worker, *SHARDED]
    run_chaos(
        new_cluster, faults, [], kinds, len(kinds), {"sharding": "optimizer"}, **CLIPPED_ADAMW
    )


@pytest.mark.long
@pytest.mark.parametrize("copies", [2, 1])
@BOTH_LOOPS
def test_sharded_chaos_ends_on_the_unsharded_digest(new_cluster, faults, options, copies):
    sharding = {"sharding": "optimizer", "state_copies": copies}
    run_chaos(
        new_cluster,
        faults,
        options,
        PLAIN + SHARDED,
        FAULTS + 2 * len(SHARDED),
        sharding,
        **CLIPPED_ADAMW,
    )
