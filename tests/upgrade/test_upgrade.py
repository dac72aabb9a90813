"""A cluster of release 0.2, built from its commit, is upgraded under running jobs."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.cluster import digest, is_alive, members, until
from support.elastic import elastic, losses, pids
from support.scripts import EXAMPLES

RELEASE = "2649f42"


@pytest.fixture(scope="module")
def old():
    """The variables with which 0.2's programs are found first."""
    folder = Path(os.environ["BALLAST_TEST_CACHE"], f"release-{RELEASE}")
    subprocess.run([EXAMPLES.parent / "tools/build_release.sh", RELEASE, folder], check=True)
    return {"PATH": f"{folder}/build/bin:{os.environ['PATH']}"}


def program_of(pid):
    return Path(f"/proc/{pid}/exe").resolve()


def is_new(pid):
    return program_of(pid).parent == Path(shutil.which("ballast")).resolve().parent


def upgrade_coordinator(cluster):
    before = cluster.info["server_pid"]
    assert not is_new(before)
    os.kill(before, signal.SIGTERM)
    until(lambda: not is_alive(before), "the old coordinator to stop")
    cluster.env["PATH"] = os.environ["PATH"]
    assert is_new(cluster.up(0).info["server_pid"])


def upgrade_agent(cluster, agents, name):
    agents[name].terminate()
    assert agents[name].wait(timeout=120) == 0
    agents[name] = cluster.add_node(name, "--cpu-slots", 1)
    assert is_new(agents[name].pid)


def await_members(cluster, job, nodes, new):
    def settled(status):
        return status["stepping"] and sorted(w["node"] for w in members(status)) == [*nodes]

    step = cluster.await_job(job, settled, f"members on {nodes}")["step"]
    status = cluster.await_job(job, lambda s: settled(s) and s["step"] > step, "a step")
    assert {is_new(pid) for pid in pids(status).values()} == {new}
    return status


@pytest.mark.parametrize("workers", ["1:4", "4"])
def test_a_job_runs_on_while_the_coordinator_and_then_each_agent_is_replaced(
    new_cluster, old, faults, workers
):
    cluster = new_cluster(**old).up(0)
    agents = {name: cluster.add_node(name, "--cpu-slots", 1) for name in "abcd"}
    job = cluster.submit(elastic(faults.option, workers=workers, spec={"max_restarts": 0}))
    before = await_members(cluster, job, "abcd", new=False)

    upgrade_coordinator(cluster)
    assert pids(await_members(cluster, job, "abcd", new=False)) == pids(before)

    upgrade_agent(cluster, agents, "a")
    cluster.await_job(job, lambda s: "1 worker of a newer release" in s["message"], "the reason")
    if workers == "1:4":
        assert await_members(cluster, job, "bcd", new=False)["same_bits"]
    upgrade_agent(cluster, agents, "b")
    if workers == "1:4":
        status = await_members(cluster, job, "ab", new=True)
        assert [each["node"] for each in status["excluded_nodes"]] == ["c", "d"]
    for name in "cd":
        upgrade_agent(cluster, agents, name)
    await_members(cluster, job, "abcd", new=True)

    status = cluster.json("pause", job)
    assert cluster.events(job, "FAILURE") == cluster.events(job, "WORKER_LOST") == []
    (reason,) = status["same_bits_ended_by"]
    assert "Ballast 0.2.0" in reason
    # It is no longer promised, but holds between these two releases.
    never_upgraded = new_cluster(**old).up(1)
    reference = never_upgraded.train(elastic(workers=1, steps=status["step"]))
    assert digest(status) == digest(reference)
    assert losses(cluster, job) == losses(never_upgraded, reference["id"])


def test_an_old_worker_never_gets_a_job_whose_settings_it_would_ignore(new_cluster, old, faults):
    cluster = new_cluster().up(0)
    agents = {"a": cluster.add_node("a", "--cpu-slots", 1, **old)}
    assert cluster.train(elastic(workers=1, steps=3))["training"]["numerics"] == 1

    job = cluster.submit(elastic(faults.option, on_loss_spike="skip"))
    lack = "a runs the job with Ballast 0.2, which lacks training.on_loss_spike"
    cluster.await_job(job, lambda s: lack in s["message"] and not s["workers"], "the reason")
    upgrade_agent(cluster, agents, "a")
    assert await_members(cluster, job, "a", new=True)["same_bits"]


def test_a_plain_script_runs_on_nodes_of_both_releases(new_cluster, old):
    cluster = new_cluster().up(0)
    for name, variables in (("a", old), ("b", {}), ("c", old)):
        cluster.add_node(name, "--cpu-slots", 1, **variables)
    cluster.train({"command": ["true"], "launch": "torchrun", "workers": 3})
