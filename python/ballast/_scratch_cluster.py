"""A cluster for the demo, the self-test and `check`, which leaves the user's own alone."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from ballast._errors import Error

Json = dict[str, Any]

# A safeguard. The jobs' own deadlines say more, and come sooner.
_PATIENCE_SECONDS = 1200
_POLL_SECONDS = 0.25

# Ends the waits of threads that Ctrl-C does not reach.
interrupted = threading.Event()


def _interrupt(*_: object) -> None:
    interrupted.set()
    raise KeyboardInterrupt


def run_command(main: Callable[[], bool]) -> NoReturn:
    """For a command that uses such clusters. It exits 0 if `main` returns true."""
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, _interrupt)
    try:
        sys.exit(0 if main() else 1)
    except Error as error:
        sys.exit(f"ballast: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def has_stopped(job: Json) -> bool:
    return job["state"] not in ("JOB_STATE_QUEUED", "JOB_STATE_RUNNING")


def members(job: Json) -> list[Json]:
    return [worker for worker in job["workers"] if worker["state"] == "WORKER_STATE_MEMBER"]


def digest(job: Json) -> str:
    return str(job["latest_checkpoint"]["digest"])


def polls(what: str) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield
        if interrupted.wait(_POLL_SECONDS):
            raise KeyboardInterrupt
    raise Error(f"waited {_PATIENCE_SECONDS} s for {what}")


class ScratchCluster(contextlib.ExitStack):
    """It is driven through the CLI, so it needs no grpcio. Leaving it stops and deletes it."""

    def __init__(self, **environment: str) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ballast-")))
        kept = {k: v for k, v in os.environ.items() if not k.startswith("BALLAST_")}
        self.env = kept | {"BALLAST_HOME": str(self.folder / "home")} | environment
        self.callback(self.run, "down")

    def run(self, *words: object, show: bool = False, cwd: Path | None = None) -> str:
        command = ["ballast", *map(str, words)]
        if show:
            print("$", *command, flush=True)
        done = subprocess.run(
            command,
            env=self.env,
            cwd=cwd or self.folder,
            capture_output=not show,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            raise Error(
                (done.stderr or f"`ballast {words[0]}` failed").strip().removeprefix("ballast: ")
            )
        return done.stdout

    def json(self, *words: object) -> Json:
        answer: Json = json.loads(self.run(*words, "--json"))
        return answer

    def add_node(self, name: str, **environment: str) -> None:
        """Starts another agent, and waits for its node."""
        info = self.json("up")
        command = ["ballast-agent", "--server", info["address"], "--token-file", info["token_file"]]
        command += ["--state", self.folder / name, "--name", name, "--cpu-slots=0"]
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            agent = subprocess.Popen(command, env={**self.env, **environment}, stderr=output)
        # Its workers go with it.
        self.callback(agent.wait)
        self.callback(agent.kill)
        for _ in polls(f"node {name}"):
            if agent.poll() is not None:
                raise Error(f"an agent did not start: {log.read_text().strip()}")
            if any(node["name"] == name for node in self.json("nodes")["nodes"]):
                return

    def submit(self, spec: Json, cwd: Path | None = None) -> str:
        (self.folder / "job.json").write_text(json.dumps(spec))
        return self.run("submit", self.folder / "job.json", cwd=cwd).strip()

    def events(self, job: str, kind: str) -> list[str]:
        events = self.json("events", job)["events"]
        return [each["message"] for each in events if each["kind"] == f"EVENT_KIND_{kind}"]

    def wait_until(self, job: str, condition: Callable[[Json], object], what: str) -> Json:
        for _ in polls(what):
            status = self.json("status", job)
            if condition(status):
                break
            if has_stopped(status):
                raise Error(f"the job stopped before {what}: {status['message']}")
        return status
