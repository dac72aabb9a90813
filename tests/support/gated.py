"""gated.py FOLDER SCRIPT ARG...: runs a script with gates, in fit, a framework or its own loop.

It waits after step N while FOLDER/N exists, so a test can disturb a short run at that step.
"""

import runpy
import sys
import time
from pathlib import Path

import ballast
from ballast._framework import FrameworkRun

folder, fit, init = Path(sys.argv[1]), ballast.fit, ballast.init
train_steps = FrameworkRun.train_steps


def wait_after(step):
    gate = folder / str(step)
    if gate.exists():
        gate.with_suffix(".reached").touch()
    while gate.exists():
        time.sleep(0.01)


def gated_fit(on_step=lambda _: None, **arguments):
    def wait(metrics):
        on_step(metrics)
        wait_after(ballast.context().step)

    return fit(on_step=wait, **arguments)


def gated(all_steps):
    for step in all_steps:
        yield step
        wait_after(step.number + 1)


def gated_init(**training):
    run = init(**training)
    steps = run.steps
    run.steps = lambda *data, **options: gated(steps(*data, **options))
    return run


ballast.fit, ballast.init = gated_fit, gated_init
FrameworkRun.train_steps = lambda *data, **options: gated(train_steps(*data, **options))
sys.argv = sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
