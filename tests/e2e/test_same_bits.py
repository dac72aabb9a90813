"""The headline promise, and the ways in which the worker count could leak into a result."""

import pytest
from support.cluster import digest, probe
from support.marks import long_except

ADAM = {"kind": "adamw", "lr": 0.01, "groups": [{"match": ["*.bias"], "weight_decay": 0}]}


def assert_same_on(cluster, counts, make_spec):
    """Compares the state's digest, and every step's metrics to the last bit."""
    reference = cluster.train(make_spec(1))
    for workers in counts:
        job = cluster.train(make_spec(workers))
        assert {point["workers"] for point in cluster.points(job["id"])} == {workers}
        assert digest(job) == digest(reference), f"{workers} workers"
        assert cluster.values(job["id"]) == cluster.values(reference["id"])
        assert job["same_bits"]
    return reference


@pytest.mark.parametrize("replicas", long_except([4, 6, 8], 6))
def test_cnn_on_every_worker_count(cluster, images, replicas):
    def spec(workers):
        return probe(
            workers=workers,
            replicas=replicas,
            global_batch=37,
            accumulation=2,
            steps=8,
            ema_decay=0.9,
            clip_grad_norm=0.5,
            optimizer=ADAM,
            schedule={"kind": "cosine", "warmup_steps": 2},
            eval_every_steps=4,
            spec={"command": ["ballast-train", "--model=cnn", f"--data={images[0]}"]},
        )

    job = assert_same_on(cluster, range(2, min(replicas, 5) + 1), spec)
    manifest = cluster.json("checkpoint", "inspect", job["latest_checkpoint"]["uri"])
    covered = {tensor["name"] for tensor in manifest["tensors"]}
    assert {"model/bn1.running_var", "optimizer/fc1.weight/exp_avg", "ema/fc2.bias"} <= covered


def test_the_digest_tells_different_runs_apart(cluster):
    assert digest(cluster.train(probe(seed=1))) != digest(cluster.train(probe(seed=2)))


@pytest.mark.parametrize("group", [1, 2, 3])
def test_batch_norm_groups_and_buffers_that_change_in_forward(cluster, group):
    assert_same_on(
        cluster,
        [2, 3, 5],
        lambda workers: probe(
            "dropout=0.3", "counter", workers=workers, replicas=8, batch_norm_group=group
        ),
    )


def test_a_model_without_batch_norm_in_several_buckets(cluster):
    options = ("no-batch-norm", "width=1100", "depth=3", "dropout=0.1")
    assert_same_on(cluster, [2, 3], lambda n: probe(*options, workers=n, replicas=7, steps=4))


def test_leak_micro_batch_that_is_a_view(cluster):
    # The probe fails if it is given one. Odd sizes would also shift a view's alignment.
    assert_same_on(cluster, [2, 3], lambda n: probe(workers=n, replicas=3, global_batch=7))


def test_leak_clipping_or_optimizer_on_slices(cluster):
    job = assert_same_on(
        cluster, [3, 4], lambda n: probe("width=37", workers=n, optimizer=ADAM, clip_grad_norm=0.01)
    )
    assert all(values["grad_norm"] > 0.01 for _, values in cluster.values(job["id"]))


@pytest.mark.parametrize(("samples", "workers"), [(21, 4), (1, 3)])
def test_leak_evaluation_that_follows_the_workers(cluster, samples, workers):
    job = assert_same_on(
        cluster, [workers], lambda n: probe(f"eval={samples}", workers=n, eval_every_steps=5)
    )
    evaluated = {s: v for s, v in cluster.values(job["id"]) if "eval_loss" in v}
    assert list(evaluated) == [5, 10, 12]
    assert evaluated[12]["eval_count"] == samples
    assert evaluated[12]["eval_id"] == 1_000_000 + (samples - 1) / 2


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_leak_autocast_weight_cache(cluster, precision):
    def spec(workers, precision=precision):
        return probe("twice", "dropout=0.2", workers=workers, replicas=6, precision=precision)

    job = assert_same_on(cluster, [2, 4, 5], spec)
    assert digest(job) != digest(cluster.train(spec(1, "float32")))


@pytest.mark.parametrize(
    ("misuse", "name"), [("max-norm", "fc0.weight"), ("data-write", "out.bias")]
)
def test_leak_forward_pass_that_changes_a_parameter(cluster, misuse, name):
    job = cluster.fail(probe(f"misuse={misuse}", workers=2))
    assert f"changes the parameter {name}" in job["message"]


def test_leak_dataset_that_draws_from_the_global_generator(cluster):
    assert "global generator" in cluster.fail(probe("misuse=global-generator"))["message"]


def test_loader_threads_do_not_change_the_bits(cluster):
    assert len({digest(cluster.train(probe("dropout=0.5", loader_workers=n))) for n in (0, 3)}) == 1


def test_several_compute_threads_on_replica_threads(cluster):
    assert_same_on(
        cluster,
        [2, 4],
        lambda n: probe("width=300", workers=n, global_batch=600, steps=3, compute_threads=2),
    )
