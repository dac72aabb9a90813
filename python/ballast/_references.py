"""JOB, JOB@best and JOB@STEP, which stand for a checkpoint's URI."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ballast._errors import Error, PermanentError


def _command_line_program() -> str:
    """A wheel has it inside the package, and a conda environment beside Python."""
    folders = [Path(__file__).parent / "bin", Path(sys.executable).parent, *os.get_exec_path()]
    if program := shutil.which("ballast", path=os.pathsep.join(map(str, folders))):
        return program
    raise Error("the `ballast` command, which finds a job's checkpoint, is not on PATH")


def resolve(reference: str | os.PathLike[str]) -> str:
    """The CLI does it, because it can read a local cluster that is down."""
    path = os.path.expanduser(reference)
    if not isinstance(reference, str) or not path or "/" in path or os.path.exists(path):
        return path
    words = [_command_line_program(), "checkpoint", "path", "--json", "--", path]
    done = subprocess.run(words, capture_output=True, encoding="utf-8", check=False)
    if done.returncode == 0:
        return str(json.loads(done.stdout)["uri"])
    problem = done.stderr.strip().removeprefix("ballast: ")
    if "BALLAST_WORKER_ID" in os.environ:
        problem += ". In a job, give the URI that `ballast checkpoint path` prints"
    raise PermanentError(problem)
