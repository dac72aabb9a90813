"""Stopping, resuming and the awkward cases of training."""

import math
from collections import Counter

import pytest
from support.cluster import digest, probe


def read_trace(path):
    """Each micro-batch's random number and sample ids."""
    return [tuple(line.split()) for line in path.read_text().splitlines()]


def test_pause_and_resume_on_other_worker_counts(cluster, faults):
    def spec(workers, *options):
        schedule = {"kind": "cosine", "warmup_steps": 5}
        return probe("dropout=0.2", *options, workers=workers, steps=800, schedule=schedule)

    job = cluster.submit(spec(4, faults.option))
    for workers, following in ((4, 3), (3, 1)):
        cluster.await_training(job, workers)
        paused = cluster.json("pause", job)
        assert paused["state"] == "JOB_STATE_PAUSED"
        assert paused["workers"] == []
        assert 0 < paused["latest_checkpoint"]["step"] == paused["step"] < 800
        cluster.cli("resume", job, "--workers", following)
    faults.clear()
    reference = cluster.train(spec(1))
    assert digest(cluster.wait(job)) == digest(reference)
    assert cluster.values(job) == cluster.values(reference["id"])
    assert {point["workers"] for point in cluster.points(job)} == {4, 3, 1}


@pytest.mark.parametrize("stop", [5, 8], ids=["last-batch-of-an-epoch", "middle-of-epoch-2"])
def test_a_resumed_job_sees_the_same_samples(cluster, tmp_path, stop):
    def spec(trace, **length):
        return probe("samples=80", f"trace={tmp_path / trace}", audit_every_steps=0, **length)

    reference = cluster.train(spec("reference", steps=None, epochs=3))
    job = cluster.train(spec("resumed", workers=2, steps=stop))
    job = cluster.resume(job, 3, "training.epochs=3")
    assert job["step"] == reference["step"] == 15
    assert digest(job) == digest(reference)
    trace = read_trace(tmp_path / "reference")
    assert sorted(read_trace(tmp_path / "resumed")) == sorted(trace)
    ids = [int(sample) for line in trace for sample in line[1:]]
    assert sorted(ids[:80]) == sorted(ids[80:160]) == list(range(80))
    assert ids[:80] != ids[80:160]


def test_batches_are_full_across_the_end_of_an_epoch(cluster, tmp_path):
    trace = tmp_path / "trace"
    job = cluster.train(
        probe(
            "samples=50",
            f"trace={trace}",
            steps=None,
            epochs=2,
            eval_every_epochs=1,
            audit_every_steps=0,
        )
    )
    assert job["step"] == 7
    seen = Counter(sample for line in read_trace(trace) for sample in line[1:])
    assert seen.total() == 7 * 16
    assert (len(seen), set(seen.values())) == (50, {2, 3})
    assert [step for step, values in cluster.values(job["id"]) if "eval_loss" in values] == [4, 7]


def test_replicas_and_steps_draw_different_random_numbers(cluster, tmp_path):
    cluster.train(probe(f"trace={tmp_path / 'trace'}", workers=2))
    assert len({line[0] for line in read_trace(tmp_path / "trace")}) == 4 * 12


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_the_learning_rate_follows_the_step_alone(cluster, workers):
    job = cluster.train(probe(workers=workers, schedule={"kind": "cosine", "warmup_steps": 2}))
    expected = [0.025, 0.05] + [0.025 * (1 + math.cos(math.pi * i / 10)) for i in range(10)]
    assert [values["lr"] for _, values in cluster.values(job["id"])] == pytest.approx(expected)


def test_more_workers_than_replicas_recuts_the_job_and_says_so(cluster):
    reference = cluster.train(probe())
    job = cluster.resume(cluster.train(probe(steps=5)), 6, "training.steps=12")
    assert job["training"]["replicas"] == 6
    assert cluster.points(job["id"])[-1]["workers"] == 6
    assert not job["same_bits"]
    assert "from 4 into 6 replicas" in cluster.events(job["id"], "SAME_BITS_ENDED")[0]
    assert "from 4 into 6 replicas" in cluster.cli("status", job["id"]).stdout
    # The same samples in each step, and nearly the same loss.
    pairs = zip(cluster.values(job["id"]), cluster.values(reference["id"]), strict=True)
    for (_, ours), (_, theirs) in pairs:
        assert ours["id"] == theirs["id"]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)


def test_a_changed_setting_is_applied_and_recorded(cluster):
    job = cluster.train(probe(steps=3, clip_grad_norm=0.001))
    settings = ("training.steps=5", "training.optimizer.lr=0.5", "training.clip_grad_norm=null")
    job = cluster.resume(job, 2, *settings)
    assert [values["lr"] for _, values in cluster.values(job["id"])] == [0.05] * 3 + [0.5] * 2
    assert "clip_grad_norm" not in job["training"]
    assert job["same_bits_ended_by"] == [
        "training.clip_grad_norm changed from 0.001 to unset",
        "training.optimizer.lr changed from 0.05 to 0.5",
    ]


@pytest.mark.parametrize(
    "setting",
    ["training.optimizer={kind: adam}", "training.ema_decay=0.9", "training.steps=1", "name=other"],
)
def test_a_change_that_cannot_be_applied_is_refused(cluster, setting):
    job = cluster.train(probe(steps=2))
    refusal = cluster.cli("resume", job["id"], "--set", setting, status=1)
    assert setting.partition("=")[0] in refusal.stderr
    assert cluster.status(job["id"])["spec"] == job["spec"]


def test_the_program_may_supply_training_fields_and_the_spec_wins(cluster):
    words = ("run", "--json", "--workers", "1:2", "--set", "training.steps=7")
    cluster.cli(*words, "--set", "name=own", "--", "probe-worker", "own-training")
    job = cluster.status("own")
    assert (job["step"], job["training"]["global_batch"], job["training"]["replicas"]) == (7, 8, 2)
    assert (
        "training.global_batch: is required"
        in cluster.fail({"command": ["probe-worker"]})["message"]
    )


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_replica_that_skips_a_batch_norm_gets_an_error_that_names_it(cluster, workers):
    spec = probe("detections", "skip-empty", workers=workers, global_batch=8, shuffle=False)
    assert "BatchNorm layer head" in cluster.fail(spec)["message"]


def test_a_gradient_penalty_through_batch_norm_keeps_the_bits(cluster):
    alone, three = (cluster.train(probe("penalty", workers=workers)) for workers in (1, 3))
    assert digest(alone) == digest(three) != digest(cluster.train(probe()))


def test_an_overflow_on_one_replica_is_skipped_by_all(cluster):
    def spec(workers, steps):
        return probe("poison=45:46", "samples=1000", workers=workers, steps=steps, shuffle=False)

    # Step 3 has the bad sample. It leaves every tensor as it was, running statistics included.
    assert digest(cluster.train(spec(4, 3))) == digest(cluster.train(spec(1, 2)))
    job = cluster.train(spec(4, 6))
    assert digest(job) == digest(cluster.train(spec(1, 6)))
    assert math.isfinite(job["metrics"]["eval_loss"])
    samples = ", ".join(map(str, range(32, 48)))
    assert sorted(cluster.events(job["id"], "WARNING")) == [
        "in step 3, the batch has a NaN or an infinity from dataset index 45",
        "skipped step 3: the loss or a gradient is not finite. "
        f"The loss came from dataset indices {samples}",
    ]


def test_a_run_of_bad_steps_fails_the_job_and_saves_nothing_bad(cluster):
    options = ("poison=64:10000", "samples=10000")
    spec = probe(*options, workers=2, steps=100, shuffle=False, checkpoint={"every_steps": 2})
    job = cluster.fail(spec)
    assert "not finite in 25 steps in a row" in job["message"]
    assert job["latest_checkpoint"]["step"] == 4


def test_weights_that_overflow_never_push_out_a_good_checkpoint(cluster):
    job = cluster.train(probe("no-batch-norm", steps=2, checkpoint={"keep": 1}))
    # This bias feeds a tanh, so the loss stays finite while it overflows.
    groups = "training.optimizer.groups=[{match: fc0.bias, lr: 1e15, weight_decay: 1e15}]"
    cluster.cli("resume", job["id"], "--set", "training.steps=4", "--set", groups)
    failed = cluster.json("wait", job["id"], status=1)
    assert "fc0.bias is not finite" in failed["message"]
    assert digest(failed) == digest(job)


def test_a_group_pattern_that_matches_nothing_is_an_error(cluster):
    optimizer = {"kind": "adam", "groups": [{"match": "*.bais", "lr": 1}]}
    assert '"*.bais" matches no parameter' in cluster.fail(probe(optimizer=optimizer))["message"]


def test_fast_reduction_trains_and_ends_the_promise(cluster):
    exact, fast = (cluster.train(probe(workers=3, reduction=kind)) for kind in ("exact", "fast"))
    assert fast["metrics"]["loss"] == pytest.approx(exact["metrics"]["loss"], abs=1e-4)
    assert "reduction: fast" in fast["same_bits_ended_by"][0]


def test_an_operator_without_a_deterministic_kernel_is_named(cluster):
    job = cluster.train(probe("misuse=nondeterministic", workers=2))
    assert job["same_bits_ended_by"] == ["the operator put_ has no deterministic kernel"]
