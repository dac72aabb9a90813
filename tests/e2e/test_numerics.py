"""Faster defaults that change the bits are for new jobs only."""

import shutil
from pathlib import Path

import pytest
import torch
from support.cluster import digest, probe
from torch import nn

import ballast

RELEASED = Path(__file__).parents[1] / "formats/v2"


def changes(cluster, job):
    return [event for event in cluster.events(job["id"]) if "numerics" in event]


def test_a_job_of_the_last_release_keeps_its_numerics(new_cluster):
    cluster = new_cluster()
    cluster.home.mkdir()
    shutil.copy(RELEASED / "ballast.db", cluster.home)
    cluster.up(1)
    assert cluster.status("done")["training"]["numerics"] == 1
    cluster.cancel_all()
    words = ["--from", RELEASED / "checkpoint", "--workers", 1, "--set", "training.steps=6"]
    job = cluster.resume(cluster.json("resume", "--follow", *words), 1, "training.steps=8")
    assert job["training"]["numerics"] == 1
    assert changes(cluster, job) == []

    job = cluster.resume(job, 1, "training.steps=9", "training.numerics=2")
    assert job["training"]["numerics"] == 2
    assert "training.numerics changed from 1 to 2" in cluster.events(job["id"], "SAME_BITS_ENDED")


def test_a_new_job_has_the_newest_and_no_later_one_is_taken(cluster):
    assert cluster.train(probe(steps=1))["training"]["numerics"] == 2
    refused = cluster.cli("submit", cluster.write(probe(numerics=3)), status=None)
    assert refused.returncode != 0
    assert "training.numerics" in refused.stderr


@pytest.mark.parametrize("group", [None, 10])
def test_a_large_batch_norm_group_is_merged_alike_on_any_workers(cluster, group):
    def run(workers, numerics):
        fields = {"replicas": 19, "global_batch": 61, "steps": 3, "precision": "float64"}
        return cluster.train(
            probe(workers=workers, numerics=numerics, batch_norm_group=group, **fields)
        )

    at_once, in_a_tree = run(1, 1), run(1, 2)
    assert digest(run(3, 1)) == digest(at_once) != digest(in_a_tree) == digest(run(4, 2))
    assert in_a_tree["metrics"] == pytest.approx(at_once["metrics"], rel=1e-12)


@pytest.fixture
def alone(monkeypatch, tmp_path):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def fit(loss, **fields):
        ballast.fit(
            model=lambda: nn.BatchNorm1d(2),
            data=torch.arange(8.0).view(4, 2),
            loss=loss,
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
            global_batch=4,
            replicas=2,
            steps=1,
            loader_workers=0,
            **fields,
        )

    with torch.backends.cudnn.flags(enabled=True):
        yield fit


@pytest.mark.parametrize(
    ("numerics", "asked", "allowed"), [(2, True, True), (2, False, False), (1, True, False)]
)
def test_tf32_convolutions_follow_the_script(alone, numerics, asked, allowed):
    seen = set()

    def loss(model, batch):
        seen.add(torch.backends.cudnn.allow_tf32)
        return model(batch).sum()

    torch.backends.cudnn.allow_tf32 = asked
    alone(loss, numerics=numerics)
    assert seen == {allowed}


def test_a_replica_that_turns_tf32_off_for_a_layer_does_so_for_itself(alone):
    seen = []

    def loss(model, batch):
        seen.append(("outside", torch.backends.cudnn.allow_tf32))
        with torch.backends.cudnn.flags(allow_tf32=False):
            output = model(batch)  # The other replica runs while this one waits here.
            seen.append(("inside", torch.backends.cudnn.allow_tf32))
        return output.sum()

    alone(loss, audit_every_steps=0)
    assert seen == [("outside", True)] * 2 + [("inside", False)] * 2
