"""Whether memory, threads and descriptors stay flat through many regroups."""

import os
import signal
import statistics
import time

from sides import Ours, Work
from support.cluster import members
from support.processes import count, resident_mib

GAUGES = {
    "MiB": resident_mib,
    "threads": lambda pid: count(pid, "task"),
    "descriptors": lambda pid: count(pid, "fd"),
}


def soak(bench):
    """A cycle is two regroups: the second worker leaves, by a kill or a resize, and comes back."""
    cycles, period = bench.size((50, 24), (4, 0))
    cluster, samples = bench.cluster, []
    with Ours(cluster, bench.data, Work(save_every=100)).training() as run:
        pids = {name: cluster.info[f"{name}_pid"] for name in ("server", "agent")}
        pids["worker"] = members(cluster.await_training(run.job, 2))[0]["pid"]
        begin = time.monotonic()
        for cycle in range(cycles):
            if cycle % 2 == 0:
                run.shrink()
                cluster.await_training(run.job, 1)
                run.client.resize(run.job, "1:2")
            else:
                status = cluster.status(run.job)
                os.kill(members(status)[1]["pid"], signal.SIGKILL)
                cluster.await_job(
                    run.job,
                    lambda now, then=status: now["generation"] > then["generation"],
                    "the loss",
                )
            status = cluster.await_training(run.job, 2)
            time.sleep(max(0, begin + (cycle + 1) * period - time.monotonic()))
            samples.append(
                {
                    f"{name}, {unit}": read(pid)
                    for name, pid in pids.items()
                    for unit, read in GAUGES.items()
                }
            )
    figures = {"regroups": status["generation"] - 1, "minutes": (time.monotonic() - begin) / 60}
    quarter = cycles // 4
    for name in samples[0]:
        for label, part in (
            ("second", samples[quarter : 2 * quarter]),
            ("last", samples[-quarter:]),
        ):
            figures[f"{name}, {label} quarter"] = statistics.median(each[name] for each in part)
    return {name: {"ballast": value} for name, value in figures.items()}
