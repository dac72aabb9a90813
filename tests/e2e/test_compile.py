"""Compiled jobs that lose and gain workers."""

import os
import signal
import time

import pytest
from support.cluster import digest, members, until
from support.scripts import EXAMPLES, SUPPORT, Gates, kill_and_resize, python_job

# Three replicas get unequal shares of this batch.
SIZE = {"replicas": 3, "global_batch": 8, "steps": 8, "eval_every_steps": 4}


def probe(folder, *words, **fields):
    folder.mkdir()
    return python_job(SUPPORT / "compile_probe.py", folder, *words, **SIZE | fields)


def compiles(folder, worker):
    """The step that the worker was at for each, and whether it was for training."""
    lines = (folder / f"{worker}.compiles").read_text().splitlines()
    return {(int(step), mode == "True") for step, mode in map(str.split, lines)}


@pytest.mark.parametrize(
    ("way", "backend", "training"),
    [
        pytest.param("loop", "aot_eager", {}, id="loop"),
        pytest.param(
            "fit",
            "inductor",
            {"precision": "bfloat16", "global_batch": 14, "accumulation": 2},
            marks=pytest.mark.long,
            id="inductor",
        ),
    ],
)
def test_a_cold_joiner_compiles_before_it_is_ready_and_gets_the_same_bits(
    cluster, tmp_path, way, backend, training
):
    steady = cluster.train(probe(tmp_path / "steady", way, backend, **training))
    folder, gates = tmp_path / "disturbed", Gates(tmp_path / "gates", 2, 6)
    job = cluster.submit(gates.wrap(probe(folder, way, backend, workers="1:2", **training)))
    with gates.at(cluster, job, 2) as status:
        victim, survivor = members(status)
        os.kill(victim["pid"], signal.SIGKILL)

        def ready():
            workers = cluster.status(job)["workers"]
            new = [each for each in workers if each["id"] not in (victim["id"], survivor["id"])]
            return [each["id"] for each in new if each["state"] != "WORKER_STATE_STARTING"]

        (joiner,) = until(ready, "the replacement", timeout=600)
    with gates.at(cluster, job, 6) as status:
        assert joiner in [each["id"] for each in members(status)]
        cluster.cli("resize", job, 1)
    disturbed = cluster.wait(job)

    assert "killed by signal 9" in cluster.events(job, "FAILURE")[0]
    assert disturbed["same_bits"]
    assert digest(disturbed) == digest(steady)
    assert cluster.values(job) == cluster.values(steady["id"])
    assert not [each for each in cluster.events(job, "WARNING") if "warm" in each]
    # It is at step 0 until it has the job's state.
    assert {step for step, training in compiles(folder, joiner) if training} == {0}
    if backend == "inductor":
        assert list((folder / f"cache{joiner}").rglob("*.so"))


def test_a_late_compilation_is_no_hang_for_the_worker_or_its_peer(cluster, tmp_path):
    folder, gates, limit = tmp_path / "job", Gates(tmp_path / "gates", 3), 4
    timeouts = {"timeouts": {"step_seconds": limit}}
    spec = probe(folder, "unwarmed", "eager", workers=2, spec=timeouts)
    job = cluster.submit(gates.wrap(spec))
    with gates.at(cluster, job, 3) as status:
        slow = members(status)[0]["id"]
        (folder / f"hold{slow}").touch()  # The evaluation in step 4 needs new graphs.
    until((folder / "held").exists, "the compilation")
    cluster.await_job(job, lambda s: members(s)[0]["activity"] == "compiling", "its activity")
    # Nothing marks the deadline that must pass.
    overdue = time.monotonic() + limit + 2
    cluster.await_job(job, lambda _: time.monotonic() > overdue, "the step's timeout")
    assert members(cluster.status(job))[0]["activity"] == "compiling"
    (folder / f"hold{slow}").unlink()
    assert cluster.wait(job)["same_bits"]
    assert cluster.events(job, "FAILURE") == []
    assert any("give run.warm_up" in each for each in cluster.events(job, "WARNING"))


def test_the_example_runs_inductors_kernels_and_ends_on_one_digest(cluster, tmp_path):
    cache = tmp_path / "cache"
    spec = python_job(
        EXAMPLES / "compiled.py",
        "--layers=1",
        "--width=8",
        spec={"env": {"TORCHINDUCTOR_CACHE_DIR": str(cache)}},
        **SIZE | {"global_batch": 6, "eval_every_steps": 100},
    )
    steady = cluster.train(spec)
    kernels = [each.read_text() for each in cache.rglob("*.cpp")]
    assert any("rand" in each for each in kernels), "Inductor made no kernel for the dropout"
    disturbed = kill_and_resize(cluster, spec, tmp_path / "gates")
    assert digest(disturbed) == digest(steady)
    assert cluster.values(disturbed["id"]) == cluster.values(steady["id"])
