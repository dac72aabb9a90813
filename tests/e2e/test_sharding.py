"""Sharding is a choice of memory only: the digest and the metrics are those without it."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from support.cluster import digest
from support.marks import long_except
from support.scripts import fit_probe, kill_and_resize, loop_probe
from support.sharded import SHARDED, SIZE, assert_same, cpp_loop, task, transformer, unsharded

OPTIMIZERS = ["adamw", "sgd", "muon", "adafactor"]
FORMS = ["fit", "loop"]


@pytest.mark.parametrize("make", [task, cpp_loop])
@pytest.mark.parametrize(("workers", "copies"), [(1, 2), (2, 1), (2, 2), (3, 2), (5, 1), (5, 3)])
def test_cpp_on_any_workers(cluster, make, workers, copies):
    job = cluster.train(make(workers=workers, state_copies=copies, **SHARDED))
    assert_same(cluster, job, unsharded(cluster, make))


@pytest.mark.parametrize(
    ("form", "optimizer", "workers"),
    [
        pytest.param(*each, marks=[] if each == ("loop", "adafactor", 2) else pytest.mark.long)
        for each in itertools.product(FORMS, OPTIMIZERS, [1, 2, 3, 5])
    ],
)
def test_torch_optimizers_on_any_workers(cluster, form, optimizer, workers):
    fields = SHARDED | {"workers": workers, "state_copies": 1 if workers == 2 else 2}
    job = cluster.train(transformer(form, optimizer, **fields))
    assert_same(cluster, job, unsharded(cluster, transformer, form, optimizer))
    assert all(values["grad_norm"] > 0.1 for _, values in cluster.values(job["id"])), "no clipping"


@pytest.mark.parametrize(
    ("form", "optimizer"),
    [
        pytest.param(*each, marks=[] if each == ("fit", "muon") else pytest.mark.long)
        for each in [*itertools.product(FORMS, OPTIMIZERS), ("fit", "job")]
    ],
)
def test_a_kill_and_a_resize(cluster, tmp_path, form, optimizer):
    job = kill_and_resize(cluster, transformer(form, optimizer, **SHARDED), tmp_path / "gates")
    assert_same(cluster, job, unsharded(cluster, transformer, form, optimizer))


def switch_twice(cluster, make, *options):
    job = cluster.train(make(*options, steps=2, workers=3, **SHARDED))
    job = cluster.resume(job, 2, "training.steps=4", "training.sharding=none")
    job = cluster.resume(job, 5, "training.steps=6", "training.sharding=optimizer")
    assert_same(cluster, job, unsharded(cluster, make, *options), restores=2)


@pytest.mark.parametrize("make", [task, cpp_loop])
def test_cpp_switches_at_a_resume(cluster, make):
    switch_twice(cluster, make)


@pytest.mark.long
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("form", FORMS)
def test_torch_optimizers_switch_at_a_resume(cluster, form, optimizer):
    switch_twice(cluster, transformer, form, optimizer)


def every_layer(**fields):
    return fit_probe("everything", **SIZE | {"eval_every_steps": None} | fields)


def every_state(**fields):
    return loop_probe(**SIZE | fields)


def manifest_of(job):
    return json.loads((Path(job["latest_checkpoint"]["uri"]) / "manifest.json").read_text())


@pytest.mark.parametrize("make", long_except([every_layer, every_state], every_state))
def test_a_checkpoint_has_what_an_unsharded_one_has(cluster, make):
    job = cluster.train(make(steps=3, workers=3, **SHARDED))
    ours, theirs = manifest_of(job), manifest_of(cluster.train(make(steps=3)))
    for field in ("format_version", "digest", "program_state", "parameter_order"):
        assert ours[field] == theirs[field]
    cluster.cli("checkpoint", "verify", job["latest_checkpoint"]["uri"])


@pytest.mark.long
@pytest.mark.parametrize("make", [every_layer, every_state])
def test_a_resume_has_all_that_the_program_changed(cluster, make):
    job = cluster.train(make(steps=4, workers=3, **SHARDED))
    job = cluster.resume(job, 4, "training.steps=6")
    assert_same(cluster, job, unsharded(cluster, make), restores=1)


@pytest.mark.parametrize(
    "fields",
    [
        {"accumulation": 2},
        {"precision": "float16"},
        {"batch_norm_group": 2},
        {"numerics": 1, "clip_grad_norm": None},
    ],
    ids=str,
)
def test_other_settings(cluster, fields):
    job = cluster.train(task(workers=3, **SHARDED | fields))
    assert digest(job) == unsharded(cluster, task, **fields)[0]
    assert job["same_bits"]


@pytest.mark.parametrize("form", long_except(["cpp", "python"], "cpp"))
def test_each_worker_takes_its_own_part_of_init_from(cluster, tmp_path, form):
    def make(**fields):
        return task(**fields) if form == "cpp" else transformer("fit", "adamw", **fields)

    first = cluster.train(make(steps=2))["latest_checkpoint"]["uri"]
    start = {"init_from": {"path": first, "continue_training": True}}
    job = cluster.train(make(workers=3, **SHARDED | start))
    assert digest(job) == digest(cluster.train(make(**start)))
    assert len(cluster.events(job["id"], "RESTORE")) == 1


@pytest.mark.long
def test_it_trains_as_plain_pytorch_does(cluster, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "support")
    import sharding_probe

    import ballast

    exact = {"precision": "float64", "shuffle": False}
    model = sharding_probe.Transformer(18, 2).double()
    start = cluster.train(transformer("fit", "job", steps=1, **exact))["latest_checkpoint"]["uri"]
    fields = SHARDED | exact | {"workers": 3, "steps": 4, "init_from": {"path": start}}
    job = cluster.train(transformer("fit", "adamw", **fields))
    ballast.load(model, start)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for batch in sharding_probe.tokens(64).split(SIZE["global_batch"])[:4]:
        sharding_probe.loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    ours = sharding_probe.Transformer(18, 2).double()
    ballast.load(ours, job["latest_checkpoint"]["uri"])
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=1e-9)
