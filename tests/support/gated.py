"""gated.py FOLDER SCRIPT ARG...: runs a ballast.fit script with gates.

It waits after step N while FOLDER/N exists, so a test can disturb a short run at that step.
"""

import runpy
import sys
import time
from pathlib import Path

import ballast

folder, fit = Path(sys.argv[1]), ballast.fit


def gated_fit(on_step=lambda _: None, **arguments):
    def wait(metrics):
        on_step(metrics)
        gate = folder / str(ballast.context().step)
        if gate.exists():
            gate.with_suffix(".reached").touch()
        while gate.exists():
            time.sleep(0.01)

    return fit(on_step=wait, **arguments)


ballast.fit = gated_fit
sys.argv = sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
