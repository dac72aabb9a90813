"""Jobs that run Python."""

import contextlib
import os
import signal
from pathlib import Path

from support.cluster import members, probe, until

SUPPORT = Path(__file__).parent
EXAMPLES = SUPPORT.parents[1] / "examples"


def python_job(*words, **fields):
    spec = probe(**{"optimizer": None} | fields)
    return spec | {"command": ["python", *map(str, words)]}


def fit_probe(*options, **fields):
    return python_job(SUPPORT / "fit_probe.py", *options, **fields)


class Gates:
    """Holds a job that runs under gated.py after each of the given steps."""

    def __init__(self, folder, *steps):
        self.folder = folder
        folder.mkdir()
        for step in steps:
            (folder / str(step)).touch()

    def wrap(self, spec):
        python, *rest = spec["command"]
        return spec | {"command": [python, str(SUPPORT / "gated.py"), str(self.folder), *rest]}

    @contextlib.contextmanager
    def at(self, cluster, job, step):
        reached = self.folder / f"{step}.reached"
        yield cluster.await_job(job, lambda _: reached.exists(), f"step {step}")
        (self.folder / str(step)).unlink()


def kill_and_resize(cluster, spec, folder):
    """Runs the job on 3 workers, loses the first after step 2, and shrinks to 1 after step 4."""
    gates = Gates(folder, 2, 4)
    job = cluster.submit(gates.wrap(spec) | {"workers": "1:3"})
    with gates.at(cluster, job, 2) as status:
        assert len(members(status)) == 3
        os.kill(members(status)[0]["pid"], signal.SIGKILL)
    with gates.at(cluster, job, 4):
        cluster.cli("resize", job, 1)
        until(lambda: len(members(cluster.status(job))) == 1, "the new generation")
    final = cluster.wait(job)
    assert "killed by signal 9" in cluster.events(job, "FAILURE")[0]
    assert cluster.points(job)[-1]["workers"] == 1
    assert final["same_bits"]
    return final
