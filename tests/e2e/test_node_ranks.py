"""How workers in one node, and in several, reach each other."""

import os
import signal
from pathlib import Path

from support.cluster import digest, members, probe


def shares_memory(worker):
    return "/memfd:ballast-" in Path(f"/proc/{worker['pid']}/maps").read_text()


def test_workers_are_ranked_by_node_and_keep_their_bits(new_cluster):
    cluster = new_cluster().up(2)

    def spec(**fields):
        # Wide enough for several buckets, which then overlap on their way.
        return probe("width=600", "depth=4", replicas=11, global_batch=44, **fields)

    job = cluster.submit(spec(workers="1:7", steps=10**6))
    assert all(map(shares_memory, members(cluster.await_training(job, 2))))
    cluster.add_node("second", "--cpu-slots", 3)
    cluster.await_training(job, 5)
    # The first node's new worker has a later id than the second node's.
    oldest = members(cluster.status(job))[0]
    os.kill(oldest["pid"], signal.SIGKILL)
    cluster.await_event(job, "killed by signal 9")
    workers = sorted(members(cluster.await_training(job, 5)), key=lambda w: w["first_replica"])
    assert [worker["node"] == "second" for worker in workers] == [False] * 2 + [True] * 3
    assert workers[1]["id"] > workers[2]["id"]
    assert not any(map(shares_memory, workers))

    cluster.cli("pause", job)
    paused = cluster.await_job(job, lambda s: s["state"] == "JOB_STATE_PAUSED", "the pause")
    assert digest(paused) == digest(cluster.train(spec(steps=paused["step"])))
