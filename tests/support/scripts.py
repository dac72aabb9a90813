"""Jobs that run Python."""

import contextlib
import os
import signal
import textwrap
from pathlib import Path

from support.cluster import members, probe, until

SUPPORT = Path(__file__).parent
EXAMPLES = SUPPORT.parents[1] / "examples"


def python_job(*words, **fields):
    spec = probe(**{"optimizer": None} | fields)
    return spec | {"command": ["python", *map(str, words)]}


def fit_probe(*options, **fields):
    return python_job(SUPPORT / "fit_probe.py", *options, **fields)


def loop_probe(*options, **fields):
    return python_job(SUPPORT / "loop_probe.py", *options, **fields)


def audit_probe(*options, **fields):
    return python_job(SUPPORT / "audit_probe.py", *options, **fields)


def script(folder, text):
    """Writes a program after the usual imports, and returns its spec."""
    lines = ["import os, sys, time, torch, ballast", "from torch import nn"]
    lines += ["from torch.optim import lr_scheduler", "context = ballast.context"]
    (folder / "train.py").write_text("\n".join([*lines, textwrap.dedent(text)]))
    return {"command": ["python", str(folder / "train.py")], "device": "cpu"}


def tiny_script(folder, before="", after="", **arguments):
    """Writes a program with one weight, and returns its spec. Keywords of `fit` are source text."""
    usual = {
        "model": "lambda: nn.Linear(1, 1, bias=False)",
        "data": "torch.ones(8, 1)",
        "loss": "lambda model, batch: model(batch).mean()",
        "optimizer": "lambda model: torch.optim.SGD(model.parameters(), 0.25)",
        "global_batch": 2,
        "replicas": 2,
        "loader_workers": 0,
    }
    call = ", ".join(f"{name}={text}" for name, text in (usual | arguments).items())
    parts = [textwrap.dedent(before), f"result = ballast.fit({call})", textwrap.dedent(after)]
    return script(folder, "\n".join(parts))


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
        until(
            lambda: (
                len(members(cluster.status(job))) == 1
                or "handing over" in cluster.events(job, "GENERATION")[-1]
            ),
            "the new generation",
        )
    final = cluster.wait(job)
    assert "killed by signal 9" in cluster.events(job, "FAILURE")[0]
    assert cluster.points(job)[-1]["workers"] == 1
    assert final["same_bits"]
    return final
