"""One test for each fault that Ballast is designed to make impossible."""

import shutil

import pytest
from support import oracle
from support.cluster import digest, probe


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(4, 1), (1, 4)])
def test_multi_gpu_checkpoint_loads_on_one_gpu_and_the_reverse(cluster, saved_on, loaded_on):
    job = cluster.train(probe(workers=saved_on, steps=5))
    names = oracle.read_checkpoint(job["latest_checkpoint"]["uri"])
    plain = {name.removeprefix("model/") for name in names if name.startswith("model/")}
    assert plain == set(oracle.Probe().state_dict())
    job = cluster.resume(job, loaded_on, "training.steps=12")
    assert digest(job) == digest(cluster.train(probe()))


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("depth=3", "model/fc2.bias is missing from the checkpoint"),
        ("depth=1", "model/bn1.bias is not in the program"),
        ("width=9", "is F32 [8] in the checkpoint and F32 [9] in the program"),
    ],
)
def test_a_checkpoint_never_loads_in_part(cluster, option, complaint):
    job = cluster.train(probe(steps=2, optimizer={"kind": "sgd", "lr": 0.1}))
    cluster.cli("resume", job["id"], "--set", f"command=probe-worker {option}")
    assert complaint in cluster.cli("wait", job["id"], status=1).stderr


def test_model_loads_and_performs_as_in_training(cluster):
    """Its statistics are those of the whole batch, not of one worker's part of it."""

    def statistics(**training):
        job = cluster.train(probe(steps=1, precision="float64", **training))
        return oracle.read_checkpoint(job["latest_checkpoint"]["uri"])["model/bn0.running_var"]

    whole = statistics(replicas=1)
    assert (statistics(workers=4) - whole).abs().max() < 1e-12
    assert (statistics(workers=4, batch_norm_group=1) - whole).abs().max() > 1e-3


def test_resume_neither_hangs_nor_diverges(cluster, tmp_path):
    """Every worker gets Adam's moments, the average and a loss scale that has backed off."""

    def spec(steps):
        return probe(
            "poison=20:21",
            workers=2,
            steps=steps,
            shuffle=False,
            precision="float16",
            ema_decay=0.9,
            optimizer={"kind": "adam", "lr": 0.01},
        )

    reference = cluster.train(spec(12))
    job = cluster.train(spec(5))
    scales = [values["loss_scale"] for _, values in cluster.values(job["id"])]
    assert scales[-1] < scales[0]
    # From a copy of the folder alone.
    shutil.copytree(job["latest_checkpoint"]["uri"], tmp_path / "copy")
    words = ("--from", tmp_path / "copy", "--workers", 3, "--set", "training.steps=12")
    resumed = cluster.wait(cluster.cli("resume", *words).stdout.strip())
    assert digest(resumed) == digest(reference)
    assert cluster.values(resumed["id"]) == cluster.values(reference["id"])[5:]
    assert resumed["same_bits"]
