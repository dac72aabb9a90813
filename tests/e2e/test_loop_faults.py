"""A loop of the user's own, in C++ and in Python, through faults in the middle of a step."""

import functools
import itertools
import os
import signal
from collections import Counter

import pytest
from support.cluster import digest, is_alive, members, probe, until
from support.elastic import pids
from support.kept import saved_steps
from support.marks import long_except
from support.scripts import Gates, loop_probe

SIZE = {"steps": 6, "replicas": 5, "global_batch": 13, "eval_every_steps": 2}


def cpp_loop(*options, **fields):
    return probe("loop", "depth=1", "dropout=0.2", *options, **SIZE | fields)


def python_loop(*options, **fields):
    return loop_probe(*options, **SIZE | fields)


@functools.cache
def reference(cluster, make):
    return cluster.train(make())


def assert_same(cluster, job, expected):
    assert digest(job) == digest(expected)
    assert cluster.values(job["id"]) == cluster.values(expected["id"])
    assert job["same_bits"]
    assert cluster.events(job["id"], "RESTORE") == []


def kill_at(cluster, make, point, folder):
    """Returns the point's name, or None if the step has fewer. The job must end as undisturbed.

    In turn each of the 3 workers dies, and the survivors go on or must wait for its replacement.
    """
    file, workers = folder / str(point), 3 if point // 3 % 2 else "1:3"
    job = cluster.train(make(f"countdown={point % 3},{point},{file}", workers=workers))
    assert_same(cluster, job, reference(cluster, make))
    if not file.exists():
        return None
    assert cluster.points(job["id"])[2]["workers"] == 3
    assert "killed by signal 9" in cluster.events(job["id"], "FAILURE")[0]
    return file.read_text()


@pytest.mark.parametrize("make", long_except([cpp_loop, python_loop], cpp_loop))
def test_a_kill_at_every_call_and_exchange_of_a_step(cluster, tmp_path, make):
    points = (kill_at(cluster, make, point, tmp_path) for point in itertools.count())
    fired = Counter(itertools.takewhile(bool, points))
    assert fired.pop("in an exchange") == fired.pop("before an exchange") > 15
    assert list(fired.values()) == [1] * 6


@pytest.mark.parametrize("point", [6, 28], ids=["first-call", "second-call"])
def test_a_kill_inside_a_python_call(cluster, tmp_path, point):
    assert "exchange" in kill_at(cluster, python_loop, point, tmp_path)


def endless(faults, **fields):
    return cpp_loop(faults.option, **{"steps": 10**9, "eval_every_steps": None} | fields)


def undisturbed(cluster, paused):
    return cluster.train(cpp_loop(steps=paused["step"], eval_every_steps=None))


def activity(status, worker):
    return next(each["activity"] for each in members(status) if each["id"] == worker)


def leave_a_call_apart(cluster, faults, call, behind, **fields):
    """Returns the job once it has recovered. Those ahead had made their update."""
    job = cluster.submit(endless(faults, workers="1:4", **fields))
    before = pids(cluster.await_training(job, 4))
    # The third step unfreezes a layer, and so sends its buckets only after the point of "commit".
    cluster.await_job(job, lambda status: status["step"] > 3, "the fourth step")
    gate = {"first": "top.block", "second": "between.block"}[call]
    # Once one waits here, the others cannot get past the next call.
    faults.set(f"{gate}.3")
    faults.await_fired(f"{gate}.3")
    for worker in behind:
        faults.set(f"commit.block.{worker}")
    faults.clear(f"{gate}.3")
    for worker in behind:
        faults.await_fired(f"commit.block.{worker}")
    os.kill(before[3], signal.SIGKILL)
    cluster.await_job(job, lambda s: "connecting" in activity(s, 2), "the one ahead to regroup")
    for worker in behind:
        faults.clear(f"commit.block.{worker}")
    assert pids(cluster.await_training(job, 4)).items() > {(i, before[i]) for i in range(3)}
    return job


@pytest.mark.parametrize("behind", [[0], [0, 1]], ids=["one", "two"])
@pytest.mark.parametrize("call", ["first", "second"])
def test_survivors_that_are_a_call_apart(cluster, faults, call, behind):
    job = leave_a_call_apart(cluster, faults, call, behind)
    paused = cluster.json("pause", job)
    assert_same(cluster, paused, undisturbed(cluster, paused))
    assert len(cluster.events(job, "FAILURE")) == 1


def test_a_fast_reduction_that_is_made_again_with_other_bits_is_no_failure(cluster, faults):
    job = leave_a_call_apart(cluster, faults, "second", [0], reduction="fast", replicas=12)
    assert cluster.json("pause", job)["state"] == "JOB_STATE_PAUSED"
    assert any("drifted apart" in each for each in cluster.events(job, "WARNING"))


@pytest.mark.parametrize("waiting", ["joiner", "pause"])
def test_survivors_end_their_step_before_what_is_waiting(cluster, faults, waiting):
    job = cluster.submit(endless(faults, workers="1:3"))
    before = pids(cluster.await_training(job, 3))
    faults.set("between.block")
    faults.await_fired("between.block")
    if waiting == "joiner":
        cluster.cli("resize", job, "1:4")
        cluster.await_job(job, lambda status: 3 in pids(status), "the joiner")
    else:
        pause = cluster.popen("pause", job)
        cluster.await_event(job, "saving to pause")
    os.kill(before[1], signal.SIGKILL)
    cluster.await_event(job, "killed by signal 9")
    faults.clear("between.block")
    if waiting == "joiner":
        assert pids(cluster.await_training(job, 4))[0] == before[0]
        paused = cluster.json("pause", job)
    else:
        assert pause.wait() == 0
        paused = cluster.status(job)
    assert_same(cluster, paused, undisturbed(cluster, paused))


def test_with_no_coordinator_a_survivor_ends_its_step_alone_and_saves(new_cluster, faults):
    cluster = new_cluster(BALLAST_WORKER_PATIENCE="1").up(2)
    job = cluster.submit(endless(faults, workers="1:2"))
    before = pids(cluster.await_training(job, 2))
    faults.set("between.block")
    faults.await_fired("between.block")
    os.kill(cluster.info["server_pid"], signal.SIGKILL)
    os.kill(before[1], signal.SIGKILL)
    faults.clear("between.block")
    until(lambda: not is_alive(before[0]), "the survivor to leave")
    (saved,) = saved_steps(cluster, job)
    cluster.up(2).await_event(job, f"restored step {saved} ")
    cluster.await_training(job, 2)
    paused = cluster.json("pause", job)
    assert digest(paused) == digest(undisturbed(cluster, paused))


@pytest.mark.parametrize("make", [cpp_loop, python_loop])
def test_a_resume_on_another_count_has_all_that_the_loop_changed(cluster, make):
    job = cluster.resume(cluster.train(make(steps=3, workers=2)), 3, "training.steps=6")
    assert digest(job) == digest(reference(cluster, make))
    assert job["same_bits"]
    assert cluster.cli("logs", job["id"]).stdout.count("began 6 steps") == 1


def test_a_joiner_gets_all_that_the_loop_changed(cluster, tmp_path):
    gates = Gates(tmp_path / "gates", 3)
    job = cluster.submit(gates.wrap(python_loop()))
    with gates.at(cluster, job, 3):
        cluster.cli("resize", job, "1:2")
        until(lambda: len(members(cluster.status(job))) == 2, "the joiner")
    assert_same(cluster, cluster.wait(job), reference(cluster, python_loop))
    assert cluster.points(job)[-1]["workers"] == 2


def test_break_finishes_a_cpp_job(cluster):
    job = cluster.train(cpp_loop("break=4", workers=2))
    assert job["step"] == job["total_steps"] == 4
    assert digest(job) == digest(cluster.train(cpp_loop(steps=4)))


def test_an_error_on_one_worker_costs_no_step_and_one_on_all_fails_the_job(cluster, faults):
    job = cluster.submit(endless(faults, workers="1:3", spec={"max_restarts": 2}))
    cluster.await_training(job, 3)
    faults.set("forward.throw.1")
    cluster.await_event(job, "told to throw")
    cluster.await_job(job, lambda status: 3 in pids(status), "its replacement")
    cluster.await_training(job, 3)
    assert cluster.events(job, "RESTORE") == []
    faults.set("backward.throw")
    assert (
        "told to throw (gave up after 2 restarts)" in cluster.json("wait", job, status=1)["message"]
    )
