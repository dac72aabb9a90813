"""A poisoned batch, under each `on_loss_spike`."""

import subprocess

import pytest
from support.cluster import digest
from support.scripts import audit_probe, kill_and_resize, tiny_script

POISON, STEPS = 25, 50


def poisoned(**fields):
    return audit_probe(f"--poison={POISON}", steps=STEPS, global_batch=64, **fields)


def skipped(cluster, job):
    return [step for step, values in cluster.values(job["id"]) if "grad_norm" not in values]


@pytest.fixture(scope="module")
def clean_loss(cluster):
    """No step of a healthy run is taken for a spike."""
    job = cluster.train(audit_probe(steps=STEPS, global_batch=64, on_loss_spike="skip"))
    assert skipped(cluster, job) == []
    return job["metrics"]["loss"]


def test_by_default_it_ruins_the_run(cluster, clean_loss):
    assert cluster.train(poisoned())["metrics"]["loss"] > 1000 * clean_loss


def test_skip_leaves_out_its_step_on_any_workers(cluster, clean_loss):
    job = cluster.train(poisoned(on_loss_spike="skip"))
    assert job["metrics"]["loss"] < 1.5 * clean_loss
    assert skipped(cluster, job) == [POISON]
    assert f"skipped {POISON}" in cluster.logs(job["id"])
    (warning,) = cluster.events(job["id"], "WARNING")
    assert warning.startswith(f"skipped step {POISON}: the loss is 1e+08, and was at most")

    # The recent steps must come through a checkpoint.
    spec = poisoned(on_loss_spike="skip", workers=3) | {"pause_at_step": POISON - 1}
    paused = cluster.json("wait", cluster.submit(spec), status=1)
    assert (paused["state"], paused["step"]) == ("JOB_STATE_PAUSED", POISON - 1)
    assert digest(cluster.resume(paused, 2)) == digest(job)


def test_rollback_leaves_out_the_steps_before_it_whatever_was_saved(cluster, clean_loss, tmp_path):
    left_out = list(range(POISON - 9, POISON + 1))
    job = cluster.train(poisoned(on_loss_spike="rollback"))
    assert job["metrics"]["loss"] < 2 * clean_loss
    assert skipped(cluster, job) == left_out
    assert job["training"]["skip_steps"] == [{"first": left_out[0], "last": POISON}]
    (rollback,) = cluster.events(job["id"], "ROLLBACK")
    assert rollback.endswith("Steps 16 to 25 will be left out. The job goes back to step 0")

    policy = {"keep_every_steps": 6, "keep": 1}
    spec = poisoned(on_loss_spike="rollback", checkpoint=policy, audit_every_steps=1)
    disturbed = kill_and_resize(cluster, spec, tmp_path / "gates")
    assert cluster.events(disturbed["id"], "ROLLBACK")[0].endswith("goes back to step 12")
    assert digest(disturbed) == digest(job)
    assert cluster.values(disturbed["id"]) == cluster.values(job["id"])

    # The decision is stored, so neither of these meets the spike.
    assert cluster.json("replay", job["id"], "--step", 30)["steps_matched"] == 30
    fork = cluster.wait(cluster.cli("fork", job["id"], "--step", 20).stdout.strip())
    assert digest(fork) == digest(job)
    assert cluster.events(fork["id"], "ROLLBACK") == []


@pytest.mark.parametrize("policy", ["skip", pytest.param("rollback", marks=pytest.mark.long)])
def test_a_loss_that_rises_for_good_is_accepted_in_the_end(cluster, tmp_path, policy):
    loss = "lambda model, batch: 1e-3 * model(batch).mean() + 1 + 99 * (context().step >= 20)"
    job = cluster.train(tiny_script(tmp_path, loss=loss, steps=45, on_loss_spike=repr(policy)))
    assert skipped(cluster, job) == list(range(21, 31) if policy == "skip" else range(12, 32))


def test_with_no_cluster_rollback_is_refused(cluster, tmp_path):
    spec = tiny_script(tmp_path, steps=1, on_loss_spike="'rollback'")
    done = subprocess.run(spec["command"], env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "start it with `ballast run`" in done.stderr
