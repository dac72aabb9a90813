"""Losing, gaining and giving up workers while the coordinator and the agent stay up."""

import os
import signal

import pytest
from support.cluster import Cluster, digest, is_alive, members, until
from support.elastic import assert_undisturbed, elastic, pids


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    shared = Cluster(tmp_path_factory.mktemp("cluster"), BALLAST_HEARTBEAT_TIMEOUT="4").up(4)
    yield shared
    shared.close()


def start(cluster, faults, **fields):
    job = cluster.submit(elastic(faults.option, **fields))
    return job, pids(cluster.await_training(job, 4))


def assert_replaced(cluster, job, before, *lost):
    """The job comes back to 4 workers, and the survivors are the same processes."""
    cluster.await_job(job, lambda status: not set(lost) & set(pids(status)), "the loss")
    after = pids(cluster.await_training(job, 4))
    assert {i: pid for i, pid in after.items() if i in before} == {
        i: pid for i, pid in before.items() if i not in lost
    }
    assert not any(is_alive(before[i]) for i in lost)


@pytest.mark.parametrize(
    "fault", ["forward.kill.0", "backward.kill.2", "commit.kill.1", "eval.kill.0", "save.kill.0"]
)
def test_survivors_keep_their_process_and_state(cluster, faults, fault):
    job, before = start(cluster, faults, eval_every_steps=10, checkpoint={"every_steps": 10})
    faults.set(fault)
    faults.await_fired(fault)
    assert_replaced(cluster, job, before, int(fault[-1]))
    assert_undisturbed(cluster, job)
    evaluated = [step for step, values in cluster.values(job) if "eval_loss" in values]
    assert evaluated == list(range(10, cluster.status(job)["step"] + 1, 10))


def test_two_die_at_once_and_another_during_the_regroup(cluster, faults):
    job, before = start(cluster, faults, spec={"max_restarts": 1})
    faults.set("connect.kill.3")
    os.kill(before[0], signal.SIGKILL)
    os.kill(before[2], signal.SIGKILL)
    faults.await_fired("connect.kill.3")
    assert_replaced(cluster, job, before, 0, 2, 3)
    assert_undisturbed(cluster, job)
    assert len(cluster.events(job, "FAILURE")) == 1


def test_survivors_that_are_a_step_apart(cluster, faults):
    job, before = start(cluster, faults)
    faults.set("commit.block.0")
    faults.await_fired("commit.block.0")

    def apart(status):
        return len({worker["activity"] for worker in members(status)}) == 2

    cluster.await_job(job, apart, "the others to begin the next step")
    os.kill(before[3], signal.SIGKILL)
    cluster.await_job(job, lambda s: "connecting" in members(s)[1]["activity"], "the regroup")
    faults.clear("commit.block.0")
    assert_replaced(cluster, job, before, 3)
    assert_undisturbed(cluster, job)


def test_below_its_minimum_a_job_saves_and_waits(cluster, faults):
    job, before = start(cluster, faults, workers=4)
    os.kill(before[1], signal.SIGKILL)
    assert_replaced(cluster, job, before, 1)
    assert "3 workers for 4 replicas, saving, then waiting" in cluster.events(job, "GENERATION")[1]
    assert_undisturbed(cluster, job)
    assert {point["workers"] for point in cluster.points(job)} == {4}


def test_resize_grows_and_shrinks_live(cluster, faults):
    job, before = start(cluster, faults)
    for workers in (2, 3, 1, 4):
        cluster.cli("resize", job, workers)
        assert pids(cluster.await_training(job, workers))[0] == before[0]
    assert_undisturbed(cluster, job)
    assert cluster.events(job, "WORKER_LOST") == cluster.events(job, "FAILURE") == []


@pytest.mark.parametrize("point", ["forward", "eval"])
def test_sigterm_to_one_worker_loses_nothing(cluster, faults, point):
    job, before = start(cluster, faults, eval_every_steps=10, spec={"max_restarts": 0})
    faults.set(f"{point}.term.0")
    faults.await_fired(f"{point}.term.0")
    assert_replaced(cluster, job, before, 0)
    assert_undisturbed(cluster, job)
    assert cluster.events(job, "WORKER_LOST") == []


def test_sigterm_to_all_at_different_moments_loses_nothing(cluster, faults):
    job, before = start(cluster, faults, spec={"max_restarts": 0})
    for count, pid in enumerate(before.values(), 1):
        os.kill(pid, signal.SIGTERM)
        cluster.await_event(job, "was sent SIGTERM and is leaving", count)
    cluster.await_job(job, lambda status: not set(before) & set(pids(status)), "all to leave")
    cluster.await_training(job, 4)
    restores = cluster.events(job, "RESTORE")
    saved = [
        event.replace("saved", "restored").replace(" to ", " from ")
        for event in cluster.events(job)
    ]
    assert set(restores) <= set(saved)
    assert_undisturbed(cluster, job, restores=len(restores))
    assert cluster.events(job, "WORKER_LOST") == []


def test_a_frozen_worker_is_found_by_its_heartbeat(cluster, faults):
    job, before = start(cluster, faults, spec={"max_restarts": 0})
    faults.set("backward.stop.1")
    faults.await_fired("backward.stop.1")
    assert_replaced(cluster, job, before, 1)
    assert "frozen or cut off" in cluster.events(job, "WORKER_LOST")[0]
    assert_undisturbed(cluster, job)


@pytest.mark.parametrize(("point", "doing"), [("forward", "taking step"), ("destroy", "leaving")])
def test_a_hung_worker_is_found_by_its_deadline_and_named(cluster, faults, point, doing):
    job, before = start(cluster, faults, spec={"timeouts": {"step_seconds": 3}})
    faults.set(f"{point}.hang.2")
    lost = [2]
    if point == "destroy":
        os.kill(before[3], signal.SIGKILL)
        lost.append(3)
    faults.await_fired(f"{point}.hang.2")
    assert cluster.await_event(job, f"hung while {doing}").startswith("rank 2 on")
    assert_replaced(cluster, job, before, *lost)
    assert_undisturbed(cluster, job)


def test_a_steady_straggler_is_reported(cluster, faults):
    faults.clear()
    faults.set("forward.slow.1")
    job = cluster.submit(elastic(faults.option, workers=2))
    assert cluster.await_event(job, "straggler").startswith("rank 1 ")
    cluster.cli("cancel", job)


def test_an_error_in_the_users_code_is_retried_then_reported_without_echoes(cluster, faults):
    job, _ = start(cluster, faults, spec={"max_restarts": 2})
    faults.set("backward.throw")
    status = cluster.json("wait", job, status=1)
    assert status["message"].endswith(
        "failed: the probe was told to throw (gave up after 2 restarts)"
    )
    assert status["failure"]["worker"] < 4
    assert "error: the probe was told to throw" in status["failure"]["log_tail"]
    assert len(cluster.events(job, "FAILURE")) == 3


def test_an_error_that_passes_costs_no_step(cluster, faults):
    job, before = start(cluster, faults)
    faults.set("forward.throw.2")
    assert_replaced(cluster, job, before, 2)
    assert "told to throw" in cluster.events(job, "FAILURE")[0]
    assert_undisturbed(cluster, job)


def test_a_pause_survives_a_death_during_its_save(cluster, faults):
    job, _ = start(cluster, faults)
    faults.set("save.kill.0")
    assert cluster.json("pause", job)["state"] == "JOB_STATE_PAUSED"
    faults.await_fired("save.kill.0")
    cluster.cli("resume", job)
    assert_undisturbed(cluster, job, restores=1)


def test_if_the_save_fails_the_pause_does_and_training_goes_on(cluster, faults):
    job, before = start(cluster, faults)
    faults.set("save.full")
    assert "No space left on device" in cluster.cli("pause", job, status=1).stderr
    assert pids(cluster.await_training(job, 4)) == before
    faults.clear("save.full")
    assert_undisturbed(cluster, job)


def test_a_store_that_never_answers_does_not_stop_training(cluster, faults):
    timeouts = {"timeouts": {"save_seconds": 4, "step_seconds": 3}}
    job, before = start(cluster, faults, checkpoint={"every_steps": 10}, spec=timeouts)
    faults.set("save.block")
    faults.await_fired("save.block")
    assert str(cluster.home / "checkpoints") in cluster.await_event(job, "a save failed")
    assert pids(cluster.await_training(job, 4)) == before
    faults.clear("save.block")
    assert_undisturbed(cluster, job)


def test_a_higher_job_shrinks_a_lower_one_and_then_evicts_it(cluster, faults):
    job, before = start(cluster, faults, spec={"max_restarts": 0})
    urgent = cluster.submit(elastic(faults.option, workers=3, spec={"priority": 1}))
    cluster.await_training(urgent, 3)
    assert pids(cluster.await_training(job, 1)) == {0: before[0]}
    cluster.cli("resize", urgent, 4)
    cluster.await_training(urgent, 4)
    waiting = cluster.status(job)
    assert waiting["state"] == "JOB_STATE_QUEUED"
    assert waiting["latest_checkpoint"]["step"] == waiting["step"]
    assert "held by jobs that are ahead of it" in waiting["message"]
    cluster.cli("cancel", urgent)
    assert_undisturbed(cluster, job, restores=1)


def test_two_jobs_start_on_one_host_at_once(cluster):
    jobs = [cluster.submit(elastic(workers=2, steps=100)) for _ in range(2)]
    assert {digest(cluster.wait(job)) for job in jobs} == {
        digest(cluster.train(elastic(workers=1, steps=100)))
    }


def test_cancel_leaves_no_process(cluster, faults, tmp_path):
    children = tmp_path / "children"
    job = cluster.submit(elastic(faults.option, f"children={children}", workers=2))
    everyone = list(pids(cluster.await_training(job, 2)).values())
    until(lambda: len(children.read_text().split()) == 4, "the children")
    cluster.cli("cancel", job)
    assert not any(map(is_alive, everyone + children.read_text().split()))


def test_a_small_dev_shm_is_reported_at_the_start(cluster, faults):
    faults.set("shm.small")
    job = cluster.train(elastic(faults.option, workers=2, steps=1))
    assert "/dev/shm has only 64.0 MiB" in cluster.events(job["id"], "WARNING")[0]
