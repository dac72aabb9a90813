"""The coordinator under a large cluster, and with a long history."""

import contextlib
import json
import os
import random
import re
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from support.browser import chromium
from support.cluster import Cluster, until
from support.processes import cpu_seconds, resident_mib
from support.web import fetch

from ballast.v1 import spec_pb2


def milliseconds(action):
    begin = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - begin)


def script(draw):
    """A job of 1 to 16 slots that takes up to 10 minutes."""
    slots = draw.choice([1, 2, 4, 8, 8, 16])
    return spec_pb2.JobSpec(
        command=["sleep", str(draw.uniform(10, 600))],
        launch=spec_pb2.LAUNCH_TORCHRUN,
        workers={"min": slots, "max": slots},
    )


def gauge(cluster, name):
    return float(
        re.search(f"^ballast_{re.escape(name)} (.*)$", fetch(cluster, "/metrics")[1], re.M)[1]
    )


def scale(bench):
    agents, queued, seconds = bench.size((1000, 10_000, 60), (10, 100, 1))
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])
    draw = random.Random(1)
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack.enter_context(tempfile.TemporaryDirectory())).up(0)
        stack.callback(cluster.cli, "down")
        client, server = stack.enter_context(cluster.client()), cluster.info["server_pid"]
        words = ["coordinator-load", "agents", cluster.info["address"], str(agents)]
        env = os.environ | {"BALLAST_TOKEN": Path(cluster.info["token_file"]).read_text()}
        stack.callback(subprocess.Popen(words, env=env).kill)
        until(lambda: len(client.nodes()) > agents, "the nodes")
        jobs = []
        while (missing := queued - gauge(cluster, 'jobs{state="queued"}')) > 0:
            jobs += [client.submit(script(draw)).id for _ in range(int(missing) + queued // 100)]
            time.sleep(1)

        begin, cpu_before = time.monotonic(), cpu_seconds(server)
        ended_before = gauge(cluster, 'jobs{state="succeeded"}')
        submits, statuses = [], []
        while time.monotonic() < begin + seconds:
            submits.append(milliseconds(lambda: client.submit(script(draw))))
            time.sleep(draw.uniform(0, 0.1))
            statuses.append(milliseconds(lambda: client.status(draw.choice(jobs))))
        figures = {
            "cores": (cpu_seconds(server) - cpu_before) / (time.monotonic() - begin),
            "peak memory, MiB": resident_mib(server, "VmHWM"),
            "submit, 99th percentile, ms": statistics.quantiles(submits, n=100)[98],
            "status, 99th percentile, ms": statistics.quantiles(statuses, n=100)[98],
            "scheduling pass, median, ms": 1000 * gauge(cluster, 'pass_seconds{quantile="0.5"}'),
            "scheduling pass, longest, ms": 1000 * gauge(cluster, 'pass_seconds{quantile="1"}'),
            "slots in use": gauge(cluster, 'slots_busy{device="gpu"}'),
            "jobs that ended meanwhile": gauge(cluster, 'jobs{state="succeeded"}') - ended_before,
            "workers lost": (cluster.home / "server.log").read_text().count("lost with its node"),
        }
    return {f"{agents} agents: {name}": {"ballast": value} for name, value in figures.items()}


def drawn(page, address, selector):
    page.evaluate("location.hash = '#/nodes'")
    page.wait_for_selector("h1:text('Nodes')")
    script = """async ([address, selector]) => {
        const begin = performance.now();
        location.hash = address;
        while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
        return performance.now() - begin;
    }"""
    return page.evaluate(script, [address, selector])


def history(bench):
    jobs, steps = bench.size((100_000, 1_000_000), (100, 5000))
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        cluster = Cluster(folder)
        cluster.home.mkdir()
        words = ["history", cluster.home / "ballast.db", str(jobs), str(steps)]
        subprocess.run(["coordinator-load", *words], check=True)
        figures = {"start of the coordinator": milliseconds(lambda: cluster.up(1))}
        try:
            loss = json.loads(fetch(cluster, "/api/curves?job=long")[1])["metrics"]["loss"]
            assert (steps // 3, 9) in zip(loss["x"], loss["y"], strict=True), "the spike is hidden"
            page = browser.new_page()
            page.goto(cluster.cli("dashboard").stdout.strip())
            timers = {
                " ".join(words): lambda words=words: milliseconds(lambda: cluster.cli(*words))
                for words in (["list"], ["list", "--name", "none*"], ["status", "long"])
            }
            paths = ["jobs", "nodes", "job?job=long", "curves?job=long", "logs?job=long"]
            for path in [*(f"/api/{path}" for path in paths), "/metrics"]:
                timers[path] = lambda path=path: milliseconds(lambda: fetch(cluster, path))
            timers["jobs page, drawn"] = lambda: drawn(page, "#/jobs", ".badge.succeeded")
            timers["job page, drawn"] = lambda: drawn(
                page, "#/job?job=long", ".scatterlayer .trace"
            )
            for name, timer in timers.items():
                figures[name] = statistics.median(timer() for _ in range(bench.size(9, 1)))
        finally:
            cluster.cli("down")
    return {f"{jobs} jobs: {name}, ms": {"ballast": value} for name, value in figures.items()}
