"""A standing cluster through a restore from backup, and with nodes that stop or lack the store."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from support.cluster import digest, is_alive, members, probe, until
from support.elastic import assert_undisturbed, elastic
from support.kept import saved_steps
from support.kube import free_ports


def stop(pid, how=signal.SIGTERM):
    os.kill(pid, how)
    until(lambda: not is_alive(pid), "the process to end")


def back_up(cluster):
    with (
        closing(sqlite3.connect(cluster.home / "ballast.db")) as database,
        closing(sqlite3.connect(cluster.folder / "backup.db")) as copy,
    ):
        database.backup(copy)


def restore(cluster):
    for path in cluster.home.glob("ballast.db-*"):
        path.unlink()
    (cluster.folder / "backup.db").rename(cluster.home / "ballast.db")
    cluster.up(3)


def generations(cluster, job):
    return {int(event.split()[1][:-1]) for event in cluster.events(job, "GENERATION")}


def manifests(cluster, job):
    paths = (cluster.home / "checkpoints" / job).glob("*/manifest.json")
    return {path: path.stat().st_ino for path in paths}


@pytest.mark.parametrize("since", ["nothing", "resizes", "a resume"])
def test_a_restored_coordinator_reuses_no_generation_and_keeps_every_milestone(
    new_cluster, faults, since
):
    cluster = new_cluster().up(3)
    job = cluster.submit(elastic(faults.option, workers=2, checkpoint={"keep_every_steps": 10}))
    cluster.await_training(job, 2)
    back_up(cluster)
    known = generations(cluster, job)
    if since == "a resume":
        cluster.cli("pause", job)
        cluster.cli("resume", job)
    for workers in () if since == "nothing" else (3, 2, 3):
        cluster.cli("resize", job, workers)
        cluster.await_training(job, workers)
    step = cluster.status(job)["step"]
    cluster.await_job(job, lambda status: status["step"] > step + 60, "more milestones")
    used = generations(cluster, job)
    if since == "a resume":
        cluster.cli("down")
    else:
        stop(cluster.info["server_pid"], signal.SIGKILL)
    milestones = {p: n for p, n in manifests(cluster, job).items() if p.parent.name[13] == "0"}
    assert len(milestones) > 5

    restore(cluster)
    last = max(saved_steps(cluster, job))
    cluster.await_job(job, lambda s: s["step"] > last + 40 and len(members(s)) == 2, "new saves")
    assert (generations(cluster, job) - known).isdisjoint(used)
    assert milestones.items() <= manifests(cluster, job).items()
    assert any("from a backup" in e for e in cluster.events(job)) == (since != "nothing")
    assert_undisturbed(cluster, job, restores=int(since == "a resume"), gaps=True)
    recorded = {each["step"] for each in cluster.json("checkpoint", "list", job)["checkpoints"]}
    assert recorded >= set(range(10, last + 40, 10))


def test_a_restored_coordinator_tells_of_settings_that_it_has_forgotten(new_cluster):
    cluster = new_cluster().up(3)
    job = cluster.train(probe(steps=4))
    back_up(cluster)
    cluster.resume(job, 1, "training.steps=8", "training.optimizer.lr=0.01")
    cluster.cli("down")
    restore(cluster)
    reasons = cluster.resume(job, 1, "training.steps=12")["same_bits_ended_by"]
    assert "since the checkpoint was saved, training.optimizer.lr changed from 0.01" in reasons[-1]


def test_a_job_that_has_finished_since_the_backup_does_not_save_over_its_result(
    new_cluster, faults
):
    cluster = new_cluster().up(3)
    job = cluster.submit(elastic(faults.option, workers=2, steps=300))
    cluster.await_training(job, 2)
    back_up(cluster)
    faults.clear()
    first = cluster.wait(job)
    cluster.train(probe(steps=1))  # By its end the agent has forgotten the first job's workers.
    stop(cluster.info["server_pid"], signal.SIGKILL)
    restore(cluster)
    again = cluster.wait(job)
    assert digest(again) == digest(first)
    assert again["latest_checkpoint"]["uri"] != first["latest_checkpoint"]["uri"]


def assert_nobody_was_lost(cluster, job):
    assert cluster.events(job, "WORKER_LOST") == cluster.events(job, "FAILURE") == []
    assert sum("its agent was asked to stop" in event for event in cluster.events(job)) == 2


def test_an_agent_that_stopped_while_the_coordinator_was_away_says_so_later(new_cluster, faults):
    cluster = new_cluster().up(2)
    job = cluster.submit(elastic(faults.option))
    cluster.await_training(job, 2)
    stop(cluster.info["server_pid"])
    stop(cluster.info["agent_pid"])
    cluster.up(2)
    cluster.await_event(job, "restored")
    assert_nobody_was_lost(cluster, job)
    assert cluster.logs(job).count("could not reach the coordinator") == 2
    assert_undisturbed(cluster, job, restores=1)


def test_an_agent_waits_a_while_to_tell_a_coordinator_elsewhere(new_cluster, faults):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    cluster = new_cluster(BALLAST_SERVER=address, BALLAST_TOKEN="the-token")
    cluster.info = {"address": address, "token_file": cluster.folder / "token"}
    cluster.info["token_file"].write_text("the-token")

    def start_coordinator():
        words = ["--state", "state", "--token-file", "token", "--listen", address]
        cluster.agents.append(subprocess.Popen(["ballast-server", *words], cwd=cluster.folder))
        until(lambda: cluster.cli("nodes", status=None).returncode == 0, "the coordinator")
        return cluster.agents[-1]

    server = start_coordinator()
    agent = cluster.add_node("b", "--cpu-slots", 2)
    job = cluster.submit(elastic(faults.option))
    cluster.await_training(job, 2)
    stop(server.pid)
    agent.terminate()
    until(lambda: "waiting for the coordinator" in (cluster.folder / "b.log").read_text(), "it")
    start_coordinator()
    assert agent.wait(timeout=60) == 0
    assert cluster.nodes()["b"]["stopped"]
    assert "stopped" in cluster.cli("nodes").stdout
    assert_nobody_was_lost(cluster, job)


@pytest.fixture
def unshared(new_cluster):
    """Nodes a and c share the store, and b has a folder of its own in that place."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces cannot be made here")
    cluster = new_cluster().up(0)
    store = cluster.home / "checkpoints"
    store.mkdir()
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', store]
    for name in "abc":
        cluster.add_node(name, "--cpu-slots", 1, wrapper=mount if name == "b" else ())
    return cluster


def starts_on(cluster, node):
    return (cluster.folder / f"{node}.log").read_text().count("starting worker")


def test_a_node_without_the_store_is_tried_once(unshared, faults):
    cluster = unshared
    job = cluster.submit(elastic(faults.option, workers=1, spec={"max_restarts": 0}))
    cluster.await_training(job, 1)
    cluster.cli("resize", job, "1:3")
    step = cluster.await_training(job, 2)["step"]
    # A step takes at least 40 ms, and the usual back-off begins at 500.
    cluster.await_job(job, lambda status: status["step"] > step + 60, "time to try again")
    assert starts_on(cluster, "b") == 1
    assert "b: node b does not see what node a wrote" in cluster.cli("status", job).stdout

    cluster.agents[1].terminate()
    cluster.agents[1].wait()
    cluster.add_node("b", "--cpu-slots", 1)
    assert cluster.await_training(job, 3)["excluded_nodes"] == []
    assert_undisturbed(cluster, job)


def test_a_plain_script_gets_the_store_check(unshared):
    cluster = unshared
    wait = 'test -z "$(ls -A "$BALLAST_CHECKPOINT_DIR")" && until test -e go; do sleep 0.1; done'
    script = {"command": ["sh", "-c", wait], "launch": "torchrun", "max_restarts": 0}
    failed = cluster.fail(script | {"workers": 3})
    assert "node b does not see what node a wrote" in failed["message"]

    job = cluster.submit(script | {"workers": "2:3"})
    cluster.await_event(job, "The job leaves b out")
    cluster.await_job(job, lambda s: [w["node"] for w in members(s)] == ["a", "c"], "a restart")
    (cluster.folder / "go").touch()
    cluster.wait(job)
    assert starts_on(cluster, "b") == 2
    cluster.cli("delete", job, "--checkpoints")
    assert not list((cluster.home / "checkpoints").glob(f".{job}.*"))

    cluster.train(script | {"workers": 3, "env": {"BALLAST_SKIP_STORE_CHECK": "1"}})
    (cluster.folder / "file").touch()
    unusable = cluster.fail(script | {"checkpoint": {"store": str(cluster.folder / "file")}})
    assert "cannot use the store" in unusable["message"]


def test_a_new_node_without_the_store_does_not_displace_a_scripts_others(unshared):
    cluster = unshared
    for name in "ab":
        cluster.cli("drain", name)
    script = 'cd "$BALLAST_CHECKPOINT_DIR" && ls saved; touch saved; exec sleep 600'
    job = cluster.submit({"command": ["sh", "-c", script], "launch": "torchrun", "workers": "1:2"})
    until((cluster.home / "checkpoints" / job / "saved").exists, "its first save")
    # It comes first by name, and so has rank 0.
    cluster.cli("drain", "b", "--undo")
    assert "node b does not see what node c wrote" in cluster.await_event(job, "leaves b out")
    until(lambda: "] saved" in cluster.logs(job), "the script to find its save")
    assert cluster.logs(job).count("No such file") == 1
