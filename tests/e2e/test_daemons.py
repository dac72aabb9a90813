"""Losing agents and the coordinator."""

import os
import shutil
import signal
import subprocess

import pytest
from support.cluster import is_alive, members, until
from support.elastic import assert_undisturbed, elastic, pids, with_output
from support.kept import saved_steps


@pytest.fixture
def pair(new_cluster):
    """Two nodes of two slots, and the second one's agent."""
    cluster = new_cluster(BALLAST_HEARTBEAT_TIMEOUT="4").up(2)
    return cluster, cluster.add_node("b", "--cpu-slots", 2)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_alive(pid), "the process to die")


def test_a_killed_agent_is_a_lost_node_and_leaves_no_process(pair, faults, tmp_path):
    (cluster, agent), children = pair, tmp_path / "children"
    job = cluster.submit(elastic(faults.option, f"children={children}", spec={"max_restarts": 0}))
    workers = members(cluster.await_training(job, 4))
    kill(agent.pid)
    left = pids(cluster.await_training(job, 2))
    assert left == {w["id"]: w["pid"] for w in workers if w["node"] != "b"}
    assert not any(is_alive(w["pid"]) for w in workers if w["node"] == "b")
    assert sum(map(is_alive, children.read_text().split())) == 4
    assert cluster.nodes()["b"]["state"] == "NODE_STATE_LOST"
    cluster.add_node("b", "--cpu-slots", 2)
    cluster.await_training(job, 4)
    assert_undisturbed(cluster, job)


@pytest.mark.parametrize("how", ["drain", "sigterm"])
def test_a_node_leaves_at_a_step_boundary(pair, faults, how):
    cluster, agent = pair
    job = cluster.submit(elastic(faults.option))
    cluster.await_training(job, 4)
    if how == "drain":
        cluster.cli("drain", "b")
    else:
        agent.terminate()
        assert agent.wait(timeout=60) == 0
    assert "b" not in {worker["node"] for worker in cluster.status(job)["workers"]}
    cluster.await_training(job, 2)
    assert_undisturbed(cluster, job)
    assert cluster.events(job, "WORKER_LOST") == []


def test_training_and_saving_go_on_without_the_coordinator(pair, faults):
    cluster, _ = pair
    job = cluster.submit(with_output(elastic(faults.option, checkpoint={"every_steps": 10})))
    waiter = cluster.popen("wait", job)  # It does not show when it has connected.
    before = cluster.await_training(job, 4)
    logs = cluster.popen("logs", "-f", job)
    assert "hello" in logs.stdout.readline()
    cluster.await_training(job, 4)
    kill(cluster.info["server_pid"])
    until(lambda: max(saved_steps(cluster, job), default=0) > before["step"] + 50, "later saves")

    # A worker lost meanwhile: the survivors keep their state and wait.
    kill(pids(before)[3])
    cluster.cli("up")
    cluster.await_job(job, lambda status: 3 not in pids(status), "the loss")
    after = cluster.await_training(job, 4)
    assert [pids(after)[i] for i in range(3)] == [pids(before)[i] for i in range(3)]
    assert after["latest_checkpoint"]["step"] > before["step"] + 50
    assert_undisturbed(cluster, job)
    assert "paused at step" in waiter.communicate(timeout=60)[1]
    assert logs.wait(timeout=60) == 0


def test_survivors_that_wait_too_long_save_and_exit_and_the_save_is_adopted(new_cluster, faults):
    cluster = new_cluster(BALLAST_WORKER_PATIENCE="2").up(2)
    job = cluster.submit(elastic(faults.option, spec={"max_restarts": 1}))
    before = pids(cluster.await_training(job, 2))
    kill(cluster.info["server_pid"])
    kill(before[1])
    until(lambda: not is_alive(before[0]), "the survivor to give up")
    (step,) = saved_steps(cluster, job)
    cluster.cli("up")
    assert cluster.await_event(job, "restored").startswith(f"restored step {step} ")
    assert_undisturbed(cluster, job, restores=1)


def test_a_frozen_coordinator_declares_nobody_lost(new_cluster, faults):
    cluster = new_cluster(BALLAST_HEARTBEAT_TIMEOUT="4").up(2)
    job = cluster.submit(elastic(faults.option, checkpoint={"every_steps": 10}))
    step = cluster.await_training(job, 2)["step"]
    os.kill(cluster.info["server_pid"], signal.SIGSTOP)
    try:
        # Each step takes at least 40 ms, so this outlasts the timeout.
        until(lambda: max(saved_steps(cluster, job), default=0) > step + 130, "later saves")
    finally:
        os.kill(cluster.info["server_pid"], signal.SIGCONT)
    assert_undisturbed(cluster, job)
    assert cluster.events(job, "WORKER_LOST") == []


def test_all_workers_start_from_one_checkpoint_even_if_another_appears(cluster, faults):
    job = cluster.train(elastic(faults.option, workers=2, steps=4))
    later = cluster.train(elastic(workers=2, steps=8))["latest_checkpoint"]["uri"]
    faults.set("connect.block")
    cluster.cli("resume", job["id"], "--workers", 3, "--set", "training.steps=1e9")
    faults.await_fired("connect.block")
    shutil.copytree(later, cluster.home / "checkpoints" / job["id"] / "step-000000008-g2")
    faults.clear("connect.block")
    assert cluster.await_event(job["id"], "restored").startswith("restored step 8 ")
    assert_undisturbed(cluster, job["id"], restores=1, gaps=True)


def test_a_second_coordinator_on_one_database_is_refused(cluster):
    words = [
        "--state",
        cluster.home,
        "--token-file",
        cluster.home / "token",
        "--listen",
        "127.0.0.1:0",
    ]
    result = subprocess.run(["ballast-server", *words], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "another coordinator" in result.stderr
