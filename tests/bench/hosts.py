"""The bytes that a step sends between hosts, which are network namespaces on slow links."""

import bisect
import contextlib
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path

from figures import Figure
from support import idx
from support.cluster import Cluster, probe, until
from support.network import HUB, Network

# Slow enough that the links set the step's time, and not the cores that all workers share.
MEGABITS = 200
# The model, the hosts, and the workers on each. `cnn` has BatchNorm.
CASES = [("mlp", 2, 4), ("cnn", 2, 4), ("mlp", 4, 8)]
WARM_STEPS = 3
TARGET = 1.1
MIB = 1 << 20


@contextlib.contextmanager
def site(hosts, slots):
    """A coordinator on the hub, and an agent on each host. Yields the cluster and the agents."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = stack.enter_context(contextlib.closing(Network()))
        address, token = f"{HUB}:7460", folder / "token"
        token.write_text("the-benchmarks-token")
        cluster = Cluster(
            folder,
            BALLAST_SERVER=address,
            BALLAST_TOKEN_FILE=str(token),
            BALLAST_INSECURE_NO_TLS="1",
        )
        stack.callback(cluster.close)
        cluster.wrapper = network.on("hub")
        cluster.info = {"address": address, "token_file": token}
        server = ["ballast-server", "--state", "state", "--token-file", token, "--listen", address]
        # Dozens of workers that start on a few cores are slow to answer.
        server += ["--insecure-no-tls", "--heartbeat-timeout", "120"]
        cluster.agents.append(
            subprocess.Popen(
                [*cluster.wrapper, *server], env=cluster.env, cwd=folder, stderr=subprocess.DEVNULL
            )
        )
        until(lambda: cluster.cli("list", status=None).returncode == 0, "the coordinator")
        agents = []
        for name in (f"host{i}" for i in range(hosts)):
            network.add(name)
            network.limit(name, MEGABITS)
            agents.append(cluster.add_node(name, "--cpu-slots", slots, wrapper=network.on(name)))
        idx.write(folder / "data", train=1024)
        yield cluster, agents


def sent_bytes(pid):
    """By the interface of that process's host. Its workers reach each other through loopback."""
    return int(Path(f"/proc/{pid}/net/dev").read_text().partition("eth0:")[2].split()[8])


def each_step(cluster, agents, spec):
    """The bytes that the busiest host sends in a step, and the step's seconds."""
    job, times, counts = cluster.submit(spec), [], []
    with cluster.popen("wait", job) as waiting:
        while waiting.poll() is None:
            times.append(time.time())
            counts.append([sent_bytes(agent.pid) for agent in agents])
            time.sleep(0.01)
        assert waiting.returncode == 0, waiting.stderr.read()
    # Not the last step, which a save and an evaluation follow.
    points = cluster.points(job)[WARM_STEPS - 1 : spec["training"]["steps"] - 1]
    assert {point["workers"] for point in points} == {spec["workers"]}
    begin, end = (datetime.fromisoformat(points[i]["time"]).timestamp() for i in (0, -1))
    before, after = (counts[bisect.bisect(times, moment) - 1] for moment in (begin, end))
    steps = points[-1]["step"] - points[0]["step"]
    return max(b - a for a, b in zip(before, after, strict=True)) / steps, (end - begin) / steps


def ring_bytes(model, workers):
    """A ring whose ranks are in the order of their hosts has one link out of each host."""
    import models

    gradient = sum(parameter.nbytes for parameter in models.MODELS[model]().parameters())
    return 2 * (workers - 1) / workers * gradient


def hosts(bench):
    """The peer is `reduction: fast`, which is Gloo's ring."""
    figures = {}
    for model, count, slots in bench.size(CASES, [("cnn", 2, 2)]):
        workers, mib, seconds = count * slots, {}, {}
        with site(count, slots) as (cluster, agents):
            for side, reduction in (("ballast", "exact"), ("peer", "fast")):
                spec = probe(
                    spec={"command": ["ballast-train", f"--model={model}", "--data=data"]},
                    workers=workers,
                    checkpoint={"every_steps": 10**9},
                    replicas=workers,
                    global_batch=2 * workers,
                    steps=WARM_STEPS + bench.size(25, 3),
                    reduction=reduction,
                    loader_workers=0,
                    optimizer={"kind": "sgd", "lr": 0.001},
                )
                sent, seconds[side] = each_step(cluster, agents, spec)
                mib[side] = sent / MIB
        name, ring = f"{model} on {count} hosts of {slots}", ring_bytes(model, workers) / MIB
        figures |= {
            f"{name}, beside a ring's formula, MiB/step from a host": Figure(
                mib | {"peer": ring}, TARGET, is_cost=True
            ),
            f"{name}, beside fast, MiB/step from a host": Figure(mib, TARGET, is_cost=True),
            f"{name}, beside fast, a step at {MEGABITS} Mbit/s, s": seconds,
        }
    return figures
