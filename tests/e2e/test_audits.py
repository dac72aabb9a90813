"""Audits tell a slot that computes wrongly from a program that is not deterministic."""

import os
import signal

import pytest
from support import web
from support.cluster import digest, probe, until
from support.elastic import pids
from support.kept import saved_steps
from support.marks import long_except
from support.scripts import audit_probe, script, tiny_script


def audited(cluster, job):
    return [point["step"] for point in cluster.points(job["id"]) if point["audited"]]


def test_audits_come_early_then_at_intervals_and_last_and_change_nothing(cluster):
    job = cluster.train(probe("dropout=0.5", workers=3, steps=23, audit_every_steps=10))
    assert audited(cluster, job) == [2, 10, 20, 23]
    assert job["verified_step"] == 23
    assert "up to step 23" in cluster.cli("status", job["id"]).stdout
    job = cluster.resume(job, 2, "training.steps=27")
    assert audited(cluster, job)[4:] == [25, 27]

    plain = cluster.train(probe("dropout=0.5", steps=27, audit_every_steps=0))
    assert (audited(cluster, plain), plain["verified_step"]) == ([], 0)
    assert "audits are off" in cluster.cli("status", plain["id"]).stdout
    assert digest(plain) == digest(job)
    fingerprints = [[p["fingerprint"] for p in cluster.points(each["id"])] for each in (job, plain)]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints[0])) == 27


MODELS = [
    (["no-batch-norm", "unused", "frozen"], {"accumulation": 2}),
    (["detections", "counter", "tokens"], {"batch_norm_group": 2, "precision": "bfloat16"}),
    (["penalty", "no-batch-norm", "loop"], {"precision": "float16"}),
    (["twice", "tied"], {"sharding": "optimizer", "global_batch": 19}),
]


@pytest.mark.parametrize(("options", "training"), MODELS)
def test_an_audit_of_every_step_gives_no_false_positive(cluster, options, training):
    job = cluster.train(probe(*options, workers=3, audit_every_steps=1, **training))
    assert job["same_bits"]
    assert audited(cluster, job) == list(range(1, 13))
    assert cluster.events(job["id"], "REPAIR") == cluster.events(job["id"], "ROLLBACK") == []


FAULTY = {
    "three workers": ([], 3),
    "no BatchNorm": (["--no-batch-norm"], 3),
    "two workers, of which one is erratic": (["--noisy"], 2),
}


@pytest.mark.parametrize("case", long_except(FAULTY, "three workers"))
def test_a_slot_that_computes_wrongly_is_withdrawn_and_its_steps_redone(new_cluster, case):
    options, workers = FAULTY[case]
    cluster = new_cluster().up(workers)
    ((node, info),) = cluster.nodes().items()
    slot = info["slots"][0]["id"]
    fields = {"steps": 30, "audit_every_steps": 10}
    # Without the audits' help, the only checkpoint left would be from after the fault.
    spec = audit_probe(
        *options,
        f"--wrong={slot}:13",
        workers=f"1:{workers}",
        checkpoint={"every_steps": 3, "keep": 1},
        **fields,
    )
    job = cluster.train(spec)
    assert f"fired {slot}:13" in cluster.logs(job["id"])
    (rollback,) = cluster.events(job["id"], "ROLLBACK")
    assert "rank 0 computed replica" in rollback
    assert "of step 20 wrongly, again and again, from the gradient of 0.weight on" in rollback
    assert int(rollback.split()[-1]) <= 10
    assert job["same_bits"]
    assert cluster.points(job["id"])[-1]["workers"] == workers - 1
    reference = cluster.train(audit_probe(*options, **fields))
    assert digest(job) == digest(reference)
    assert cluster.values(job["id"]) == cluster.values(reference["id"])
    assert len(cluster.json("checkpoint", "list", job["id"])["checkpoints"]) == 1

    cluster.cli("down")
    cluster.up(workers)
    assert f"withdrawn: it computed step 20 of job {job['id']}" in cluster.cli("nodes").stdout
    assert f'slot="{slot}"' in next(
        line for line in web.fetch(cluster, "/metrics")[1].splitlines() if "slot_withdrawn{" in line
    )
    waiting = cluster.submit(probe(workers=workers))
    cluster.await_job(waiting, lambda s: "the cluster has only" in s["message"], "its reason")
    assert "no audit" in cluster.cli("drain", node, "--undo", "--slot", "other", status=1).stderr
    cluster.cli("drain", node, "--undo", "--slot", slot)
    cluster.wait(waiting)
    assert "withdrawn" not in cluster.cli("nodes").stdout


def test_a_verdict_outlives_workers_that_could_not_tell_the_coordinator(new_cluster, faults):
    cluster = new_cluster().up(3)
    fields = {"steps": 120, "audit_every_steps": 100}
    job = cluster.submit(
        probe(faults.option, workers=3, checkpoint={"keep_every_steps": 10}, **fields)
    )
    status = cluster.await_job(job, lambda status: status["verified_step"] > 0, "an audit")
    os.kill(cluster.info["server_pid"], signal.SIGKILL)
    faults.set("loss.wrong.2")
    folder = cluster.home / "checkpoints" / job
    until(lambda: list(folder.glob(".rollback-*")), "the verdict")
    assert 90 in saved_steps(cluster, job)
    for pid in pids(status).values():
        os.kill(pid, signal.SIGKILL)
    faults.clear()
    cluster.up(3)
    final = cluster.wait(job)
    assert "rank 2 computed" in cluster.events(job, "ROLLBACK")[0]
    assert digest(final) == digest(cluster.train(probe(**fields)))
    assert list(folder.glob(".rollback-*")) == []


@pytest.mark.long
def test_two_workers_that_keep_disagreeing_fail_the_job_and_blame_no_slot(new_cluster):
    cluster = new_cluster().up(2)
    slot = next(iter(cluster.nodes().values()))["slots"][1]["id"]
    job = cluster.fail(audit_probe(f"--wrong={slot}:5", workers=2))
    assert "disagree on replica" in job["message"]
    assert "3 or more workers" in job["message"]
    assert "withdrawn" not in cluster.cli("nodes").stdout


def test_a_bit_that_flips_once_in_a_replicas_gradient_is_repaired(cluster):
    fields = {"replicas": 3, "audit_every_steps": 1}
    job = cluster.train(audit_probe("--flip=replica:5:1", workers=3, **fields))
    assert "fired replica:5:1" in cluster.logs(job["id"])
    (repair,) = cluster.events(job["id"], "REPAIR")
    assert "rank 1 computed replica 1 of step 5 wrongly, once, from the gradient of 0.w" in repair
    assert job["same_bits"]
    assert digest(job) == digest(cluster.train(audit_probe(**fields)))


def with_forward(*lines):
    body = "".join(f"        {line}\n" for line in lines)
    return (
        "class Net(nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(1, 1)\n"
        "        self.calls, self.total, self.seen = 0, torch.zeros(()), []\n"
        "        self.generator = torch.Generator().manual_seed(0)\n"
        f"    def forward(self, x):\n{body}"
    )


NET = {"model": "Net"}
DATASET = """
    class Noisy:
        generator = torch.Generator().manual_seed(0)
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return torch.rand(1, generator=self.generator)
"""
AVERAGE = """
    average = 1.0
    def loss(model, batch):
        global average
        value = model(batch).mean()
        average = 0.9 * average + 0.1 * value.item()
        return value * average
"""
UNSEEN = {
    "counter": (
        "import itertools; calls = itertools.count(1)",
        {"loss": "lambda model, batch: model(batch).mean() * next(calls)"},
        "its loss differed",
    ),
    "running average": (AVERAGE, {"loss": "loss"}, "its loss differed"),
    "generator in the model": (
        with_forward("return super().forward(x) * torch.rand((), generator=self.generator)"),
        NET,
        "its loss differed",
    ),
    "generator in the dataset": (DATASET, {"data": "Noisy()"}, "its samples differed"),
    "generator in a loader": (
        DATASET,
        {"data": "Noisy()", "loader_workers": 1},
        "its samples differed",
    ),
    "attribute": (
        with_forward("self.calls += 1", "return super().forward(x) * self.calls"),
        NET,
        "an attribute (model.calls)",
    ),
    "tensor attribute": (
        with_forward("self.total += 1", "return super().forward(x) * self.total.item()"),
        NET,
        "an attribute (model.total)",
    ),
    "list attribute": (
        with_forward("self.seen.append(1)", "return super().forward(x) * len(self.seen)"),
        NET,
        "an attribute (model.seen)",
    ),
    "attribute of the first step": (
        with_forward(
            "if context().step == 0: self.first = 2", "return super().forward(x) * self.first"
        ),
        NET,
        "an attribute (model.first)",
    ),
    "main worker": (
        "",
        {"loss": "lambda model, batch: model(batch).mean() * (1 + context().is_main)"},
        "its loss differed",
    ),
}
CASES = [(name, workers) for name in UNSEEN for workers in (1, 2, 3)]
CASES.remove(("main worker", 1))
KEPT = [("counter", 3), ("running average", 1), ("generator in the model", 2)]
KEPT += [("generator in a loader", 2), ("attribute", 1), ("tensor attribute", 1)]


@pytest.mark.parametrize("case", long_except(CASES, *KEPT), ids=str)
def test_state_that_is_not_tracked_ends_the_promise_and_blames_no_slot(cluster, tmp_path, case):
    (before, arguments, text), workers = UNSEEN[case[0]], case[1]
    spec = tiny_script(tmp_path, before, global_batch=3, replicas=3, steps=4, **arguments)
    job = cluster.train(spec | {"workers": workers})
    (reason,) = job["same_bits_ended_by"]
    assert text in reason
    assert cluster.events(job["id"], "ROLLBACK") == []


HARMLESS = """
    class Saved(nn.Module):
        calls = 0
        def get_extra_state(self):
            return self.calls
        def set_extra_state(self, state):
            self.calls = state
        def forward(self, x):
            self.calls += 1
            return x * self.calls

    class Net(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.saved, self.table, self.calls, self.log, self.scale = Saved(), None, 0, [], 1
        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0)
            self.calls += 1
            self.log.append(x.sum().item())
            self.scale = scale = self.scale * 0.5
            return self.saved(super().forward(x)) * self.table.sum() * scale

    def on_step():
        context().model.scale = 3.0 + context().step
"""


def test_caches_logs_and_saved_attributes_keep_the_promise(cluster, tmp_path):
    fields = {"model": "Net", "on_step": "on_step", "steps": 5, "audit_every_steps": 1}
    job = cluster.train(tiny_script(tmp_path, HARMLESS, **fields) | {"workers": 2})
    assert job["same_bits_ended_by"] == []
    assert job["verified_step"] == 5


HANDED_OVER = """
    class Inner(nn.Linear):
        calls = 0

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner(1, 1)
        def get_extra_state(self):
            return self.inner.calls
        def set_extra_state(self, calls):
            self.inner.calls = calls

    run = ballast.init(global_batch=4, replicas=2, steps=5, audit_every_steps=1)
    model, other = Net(), nn.Linear(1, 1)
    other.heat = torch.ones(())
    run.track(model=model, other=other)

    def first(batch):
        model.inner.calls += 1
        other.scale = other.weight.detach().abs().sum() + step.number
        return model.inner(batch).mean() * model.inner.calls * other.heat.clamp_(min=0.1).item()

    def second(batch):
        out = other(batch)
        if step.number >= 2:
            out = ballast.gather(out).view(4)
        return out.sum() * other.scale

    for step in run.steps(torch.ones(8, 1)):
        other.heat.fill_(1 + step.number)
        step.backward(first)
        step.backward(second)
"""


def test_values_that_a_step_makes_anew_and_a_late_gather_keep_the_promise(cluster, tmp_path):
    job = cluster.train(script(tmp_path, HANDED_OVER) | {"workers": 2})
    assert job["same_bits_ended_by"] == []
    assert audited(cluster, job) == [1, 2, 3, 4, 5]
