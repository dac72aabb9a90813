"""Drives a real local cluster through the CLI, as a user would, and polls it over gRPC."""

import contextlib
import copy
import itertools
import json
import os
import sqlite3
import subprocess
import time
from pathlib import Path

import grpc

import ballast
from support.api import Api, as_json

ACTIVE = ("JOB_STATE_QUEUED", "JOB_STATE_RUNNING")


def until(condition, what, timeout=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def probe(*options, workers=1, checkpoint=None, spec=None, **training):
    """A spec for probe-worker. Keywords are training fields, and None leaves one out."""
    defaults = {
        "global_batch": 16,
        "replicas": 4,
        "steps": 12,
        "seed": 1,
        "optimizer": {"kind": "sgd", "lr": 0.05, "momentum": 0.9},
    }
    return {
        "command": ["probe-worker", *options],
        "workers": workers,
        "device": "cpu",
        "training": {k: v for k, v in (defaults | training).items() if v is not None},
        "checkpoint": checkpoint or {},
    } | (spec or {})


def digest(job):
    return job["latest_checkpoint"]["digest"]


def members(job):
    return [worker for worker in job["workers"] if worker["state"] == "WORKER_STATE_MEMBER"]


def files_holding(folder, secret):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.name for path in paths if secret.encode() in path.read_bytes()}


class Cluster:
    def __init__(self, folder, **environment):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("BALLAST_")}
        self.env |= {"BALLAST_HOME": str(self.home), "CUDA_VISIBLE_DEVICES": ""} | environment
        self.agents, self.info = [], None
        # Words that go before each command, such as those that enter a namespace.
        self.wrapper = []
        self.names = (f"job{i}" for i in itertools.count())

    def popen(self, *words, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*self.wrapper, "ballast", *map(str, words)]
        return subprocess.Popen(command, env=self.env, cwd=self.folder, **(streams | options))

    def cli(self, *words, status=0):
        process = self.popen(*words)
        try:
            out, err = process.communicate(timeout=180)
        finally:
            process.kill()
        assert status in (None, process.returncode), f"{words}: exit {process.returncode}: {err}"
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def json(self, *words, status=0):
        return json.loads(self.cli(*words, "--json", status=status).stdout)

    def poll(self, words, method, **request):
        """What `json(*words)` gives. Starting the CLI for each poll would take most of a core."""
        if self.info and not self.wrapper and "BALLAST_TOKEN" not in self.env:
            api = Api(self)
            with api.channel, contextlib.suppress(grpc.RpcError):
                answer = as_json(api(method, **request))
                if not answer.get("next_page_token"):
                    return answer.get("job", answer)
        return self.json(*words)

    def up(self, cpu_slots):
        self.info = self.json("up", "--cpu-slots", cpu_slots)
        return self

    def client(self):
        return ballast.Client(
            self.info["address"], Path(self.info["token_file"]).read_text().strip()
        )

    def using(self, token):
        """The same cluster, as the holder of another token uses it."""
        view = copy.copy(self)
        view.env = {"BALLAST_SERVER": self.info["address"]} | self.env | {"BALLAST_TOKEN": token}
        return view

    def new_token(self, name, *flags):
        return self.cli("token", "create", name, *flags).stdout.strip()

    def add_node(self, name, *flags, wrapper=(), **environment):
        """Starts another agent, and returns its process once its node is ready."""
        words = ["--server", self.info["address"], "--token-file", self.info["token_file"]]
        words += ["--state", self.folder / name, "--name", name, *map(str, flags)]
        with open(self.folder / f"{name}.log", "a") as log:
            agent = subprocess.Popen(
                [*wrapper, "ballast-agent", *words], env=self.env | environment, stderr=log
            )
        self.agents.append(agent)
        until(lambda: self.nodes().get(name, {}).get("agent_pid") == agent.pid, f"node {name}")
        return agent

    def nodes(self):
        return {node["name"]: node for node in self.poll(["nodes"], "ListNodes")["nodes"]}

    def rows(self, query):
        with contextlib.closing(sqlite3.connect(self.home / "ballast.db")) as database:
            return database.execute(query).fetchall()

    def write(self, spec):
        path = self.folder / f"{next(self.names)}.json"
        path.write_text(json.dumps(spec))
        return path

    def submit(self, spec):
        return self.cli("submit", self.write(spec)).stdout.strip()

    def status(self, job):
        return self.poll(["status", job], "GetJob", job=job)

    def wait(self, job):
        return self.json("wait", job)

    def train(self, spec):
        return self.wait(self.submit(spec))

    def fail(self, spec):
        """Runs a job that must fail, and returns its status."""
        job = self.json("wait", self.submit(spec), status=1)
        assert job["state"] == "JOB_STATE_FAILED"
        return job

    def resume(self, job, workers, *settings):
        sets = [word for setting in settings for word in ("--set", setting)]
        self.cli("resume", job["id"], "--workers", workers, *sets)
        return self.wait(job["id"])

    def events(self, job, kind=None):
        events = self.poll(["events", job], "ListEvents", job=job)["events"]
        return [e["message"] for e in events if kind is None or e["kind"] == f"EVENT_KIND_{kind}"]

    def logs(self, job):
        return self.cli("logs", job).stdout

    def points(self, job):
        return self.json("metrics", job)["points"]

    def values(self, job):
        """Each step's metrics, without what may differ between equal runs."""
        return [(point["step"], point["values"]) for point in self.points(job)]

    def await_job(self, job, condition, what):
        def check():
            status = self.status(job)
            if condition(status):
                return status
            assert status["state"] in ACTIVE, f"{status['message']} while waiting for {what}"
            return None

        return until(check, what)

    def await_training(self, job, workers):
        """Returns the job once it has taken a new step on exactly this many workers."""

        def settled(status):
            return status["stepping"] and len(members(status)) == len(status["workers"]) == workers

        step = self.await_job(job, settled, f"{workers} workers")["step"]
        return self.await_job(job, lambda s: settled(s) and s["step"] > step, "a step")

    def await_event(self, job, text, count=1):
        return until(
            lambda: [e for e in self.events(job) if text in e][count - 1 :], f"the event {text!r}"
        )[0]

    def cancel_all(self):
        for job in self.poll(["list"], "ListJobs")["jobs"]:
            if job["state"] in ACTIVE:
                self.cli("cancel", job["id"])

    def close(self):
        with contextlib.suppress(AssertionError):
            self.cancel_all()
        for agent in self.agents:
            agent.kill()
            agent.wait()
        self.cli("down")


class Faults:
    """The folder through which a test steers probe workers. It starts by slowing their steps."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.option = f"faults={folder}"
        self.set("forward.slow")

    def set(self, name):
        (self.folder / name).touch()

    def clear(self, name="forward.slow"):
        (self.folder / name).unlink()

    def await_fired(self, name):
        until((self.folder / f"{name}.fired").exists, f"the fault {name} to fire")
