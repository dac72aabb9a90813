"""Deaths and resizes in jobs whose state is sharded."""

import functools
import itertools
import os
import signal
from collections import Counter

import pytest
from support.cluster import digest, is_alive, members, until
from support.elastic import pids
from support.marks import long_except
from support.sharded import SHARDED, assert_same, cpp_loop, task, transformer, unsharded

ENDLESS = {"steps": 10**9, "eval_every_steps": None}
fit = functools.partial(transformer, "fit", "adamw")


def kill_at(cluster, make, point, folder):
    """Returns the point's name, or None if the step has fewer. The job must end as undisturbed.

    In turn each of the 3 workers dies, and the survivors go on or must wait for its replacement.
    """
    file, workers = folder / str(point), 3 if point // 3 % 2 else "1:3"
    job = cluster.train(make(f"countdown={point % 3},{point},{file}", workers=workers, **SHARDED))
    assert_same(cluster, job, unsharded(cluster, make))
    if not file.exists():
        return None
    assert "killed by signal 9" in cluster.events(job["id"], "FAILURE")[0]
    return file.read_text()


@pytest.mark.long
@pytest.mark.parametrize(("make", "stride"), [(cpp_loop, 1), (fit, 2)], ids=["loop", "fit"])
def test_a_kill_at_every_call_and_exchange_of_a_step(cluster, tmp_path, make, stride):
    points = (kill_at(cluster, make, each, tmp_path) for each in itertools.count(1, stride))
    assert Counter(itertools.takewhile(bool, points))["in an exchange"] > 15


@pytest.mark.parametrize("point", range(17, 90, 11))
def test_a_kill_in_a_step(cluster, tmp_path, point):
    assert kill_at(cluster, cpp_loop, point, tmp_path)


def assert_undisturbed(cluster, job, make, restores=0):
    paused = cluster.json("pause", job)
    expected = cluster.train(make(steps=paused["step"], eval_every_steps=None, sharding="none"))
    assert digest(paused) == digest(expected)
    assert paused["same_bits"]
    assert len(cluster.events(job, "RESTORE")) == restores


def kill_in_resize(cluster, faults, before, after, point):
    """Returns the point's name. In turn each of the workers that began the job dies.

    One that has handed over may exit before it gets to the point, which then is "none".
    """
    file = faults.folder / f"point-{point}"
    options = faults.option, f"countdown={point % before},{point},{file}", "from-regroup"
    job = cluster.submit(cpp_loop(*options, workers=f"1:{before}", **ENDLESS | SHARDED))
    cluster.await_training(job, before)
    cluster.cli("resize", job, f"1:{after}")
    cluster.await_job(job, lambda status: point % before not in pids(status), "it to go")
    cluster.await_training(job, after)
    assert_undisturbed(cluster, job, cpp_loop)
    return file.read_text() if file.exists() else "none"


@pytest.mark.long
@pytest.mark.parametrize(("before", "after"), [(3, 5), (5, 3)], ids=["grow", "shrink"])
def test_a_kill_at_every_exchange_of_a_reshard(cluster, faults, before, after):
    points = (kill_in_resize(cluster, faults, before, after, i) for i in itertools.count(1, 3))
    assert len(list(itertools.takewhile(lambda name: "exchange" in name, points))) > 8


def test_a_kill_while_shards_are_handed_over(cluster, faults):
    assert "exchange" in kill_in_resize(cluster, faults, 4, 2, 25)


@pytest.mark.parametrize("make", [task, cpp_loop])
def test_with_one_copy_a_resize_loses_nothing(cluster, faults, make):
    fields = ENDLESS | SHARDED | {"state_copies": 1}
    job = cluster.submit(make(faults.option, workers="1:4", **fields))
    cluster.await_training(job, 4)
    for workers in (2, 5, 1, 3):
        cluster.cli("resize", job, f"1:{workers}")
        cluster.await_training(job, workers)
    assert_undisturbed(cluster, job, make)


def kill_together(processes):
    for each in (signal.SIGSTOP, signal.SIGKILL):
        for pid in processes:
            os.kill(pid, each)


@pytest.mark.parametrize("make", [task, cpp_loop])
def test_the_second_copy_comes_back_after_each_death(cluster, faults, make):
    job = cluster.submit(make(faults.option, workers="1:3", **ENDLESS | SHARDED))
    for worker in range(3):
        os.kill(pids(cluster.await_training(job, 3))[worker], signal.SIGKILL)
        cluster.await_event(job, "killed by signal 9", worker + 1)
    cluster.await_training(job, 3)
    assert_undisturbed(cluster, job, make)


@pytest.mark.parametrize("make", [task, cpp_loop])
@pytest.mark.parametrize("copies", [1, 2])
def test_losing_every_copy_goes_back_to_the_checkpoint_and_says_so(cluster, faults, make, copies):
    fields = ENDLESS | SHARDED | {"state_copies": copies, "checkpoint": {"every_steps": 3}}
    job = cluster.submit(make(faults.option, workers="1:3", **fields))
    cluster.await_training(job, 3)
    saved = cluster.await_job(job, lambda status: status.get("latest_checkpoint"), "a save")
    kill_together([worker["pid"] for worker in members(saved)[:copies]])
    cluster.await_event(job, "every copy")
    cluster.await_event(job, "restored step")
    cluster.await_training(job, 3)
    assert_undisturbed(cluster, job, make, restores=1)
    assert len(cluster.events(job, "FAILURE")) == 1


def test_losing_every_copy_before_any_save_starts_afresh(cluster, faults):
    job = cluster.submit(task(faults.option, workers="1:2", state_copies=1, **ENDLESS | SHARDED))
    before = pids(cluster.await_training(job, 2))
    os.kill(before[1], signal.SIGKILL)
    cluster.await_event(job, "start afresh")
    cluster.await_training(job, 2)
    assert_undisturbed(cluster, job, task)


def test_three_copies_outlive_two_deaths_at_once(cluster, faults):
    job = cluster.submit(task(faults.option, workers="1:5", state_copies=3, **ENDLESS | SHARDED))
    before = pids(cluster.await_training(job, 5))
    kill_together([before[0], before[1]])
    cluster.await_event(job, "killed by signal 9", 2)
    cluster.await_training(job, 5)
    assert_undisturbed(cluster, job, task)


@pytest.mark.parametrize("make", long_except([task, cpp_loop], cpp_loop))
def test_losing_a_whole_node_loses_no_shard(new_cluster, faults, make):
    cluster = new_cluster(BALLAST_HEARTBEAT_TIMEOUT="3").up(2)
    agent = cluster.add_node("second", "--cpu-slots", 2)
    job = cluster.submit(make(faults.option, workers="1:4", **ENDLESS | SHARDED))
    cluster.await_training(job, 4)
    agent.kill()
    cluster.await_training(job, 2)
    assert_undisturbed(cluster, job, make)


@pytest.mark.parametrize("make", [task, cpp_loop])
def test_a_survivor_that_is_a_call_behind_catches_up_with_its_own_shards(cluster, faults, make):
    job = cluster.submit(make(faults.option, workers="1:4", **ENDLESS | SHARDED))
    before = pids(cluster.await_training(job, 4))
    cluster.await_job(job, lambda status: status["step"] > 3, "the fourth step")
    faults.set("commit.block.0")
    faults.await_fired("commit.block.0")
    os.kill(before[3], signal.SIGKILL)

    def regrouping(status):
        return any(each["id"] == 2 and "connecting" in each["activity"] for each in members(status))

    cluster.await_job(job, regrouping, "the one ahead to regroup")
    faults.clear("commit.block.0")
    assert pids(cluster.await_training(job, 4)).items() > {(i, before[i]) for i in range(3)}
    assert_undisturbed(cluster, job, make)


def test_with_no_coordinator_survivors_save_no_part_of_a_state(new_cluster, faults):
    cluster = new_cluster(BALLAST_WORKER_PATIENCE="1").up(3)
    job = cluster.submit(cpp_loop(faults.option, workers="1:3", **ENDLESS | SHARDED))
    before = pids(cluster.await_training(job, 3))
    os.kill(cluster.info["server_pid"], signal.SIGKILL)
    os.kill(before[1], signal.SIGKILL)
    until(lambda: not any(map(is_alive, before.values())), "the survivors to leave")
    cluster.up(3).await_job(job, lambda status: 3 in pids(status), "new workers")
    cluster.await_training(job, 3)
    assert_undisturbed(cluster, job, cpp_loop)
