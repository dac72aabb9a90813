"""Runs `ballast launch` as a user would, and reads the run from its directory."""

import json
import os
import signal
import subprocess
import time

from support.cluster import Cluster, digest, members, until
from support.elastic import elastic, losses


def slow_job(faults, steps=3000, **fields):
    """It takes minutes until the test clears its fault, and then ends in a few seconds."""
    spec = elastic(faults.option, steps=steps, **fields)
    del spec["workers"]
    return spec


class Run(Cluster):
    """No cluster is up. Each command that takes a job is given the directory in its place."""

    def __init__(self, folder, directory=None, timeout=4, **environment):
        (folder / "tmp").mkdir()
        usual = {"TMPDIR": str(folder / "tmp"), "BALLAST_HEARTBEAT_TIMEOUT": str(timeout)}
        super().__init__(folder, **(usual | environment))
        self.env = {k: v for k, v in self.env.items() if not k.startswith("SLURM")}
        self.directory = directory or folder / "run"
        self.job = f"--dir={self.directory}"

    def launch(self, *words, wrapper=None, **environment):
        """With no wrapper that enters a network namespace, it keeps to loopback."""
        log = self.folder / f"launch-{len(self.agents)}.log"
        interface = [] if wrapper else ["--interface=lo"]
        command = [*(wrapper or []), "ballast", "launch", self.job, *interface, *map(str, words)]
        with open(log, "w") as file:
            process = subprocess.Popen(
                command, env=self.env | environment, cwd=self.folder, stdout=file, stderr=file
            )
        process.log = log.read_text
        self.agents.append(process)
        return process

    def finish(self, *words, status=0, **options):
        """Launches one node, and returns its output."""
        return exits(self.launch(*words, **options), status)

    def status(self, job=None):
        # Each look starts the CLI, which must leave the workers some of the machine.
        time.sleep(0.1)
        result = self.cli("status", self.job, "--json", status=None)
        assert result.returncode == 0 or "no job has been started" in result.stderr, result.stderr
        return json.loads(result.stdout) if result.stdout else None

    def await_job(self, job, condition, what):
        def check():
            status = self.status()
            assert status is None or status["state"] != "JOB_STATE_FAILED", status["message"]
            return status and condition(status) and status

        return until(check, what)

    def await_nodes(self, *names):
        """Returns the job once it has taken a new step with one worker on each of these nodes."""

        def settled(status):
            return status["stepping"] and sorted(w["node"] for w in members(status)) == [*names]

        step = self.await_job(None, settled, f"the nodes {names}")["step"]
        return self.await_job(None, lambda s: settled(s) and s["step"] > step, "a step")

    def assert_undisturbed(self):
        """Compares the run with one worker's, step by step."""
        status = self.status()
        spec = elastic(workers=1, steps=status["step"])
        (self.folder / "reference").mkdir()
        reference = Cluster(self.folder / "reference").up(1)
        try:
            expected = reference.train(spec)
            assert digest(status) == digest(expected)
            assert losses(self, self.job) == losses(reference, expected["id"])
        finally:
            reference.close()
        assert status["same_bits"]

    def close(self):
        for process in self.agents:
            process.kill()
            process.wait()
            print(process.log())


def exits(process, status):
    assert process.wait(timeout=120) == status, process.log()
    return process.log()


def takeovers(process):
    return process.log().count(" is the coordinator")


def kill_node(process):
    """The guards then kill its workers."""
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
