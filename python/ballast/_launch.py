"""The commands that a wheel installs. Each becomes the program of its name."""

import os
import signal
import sys
from typing import NoReturn

_PROGRAMS = os.path.join(os.path.dirname(__file__), "bin")


def _append(variable: str, folder: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), folder]))


def _become(folder: str, name: str) -> NoReturn:
    os.environ["BALLAST_PYTHON"] = sys.executable
    # So that a job finds ballast-train although the virtual environment is not active.
    _append("PATH", os.path.dirname(os.path.realpath(sys.argv[0])))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(os.path.join(folder, name), [name, *sys.argv[1:]])


def cli() -> NoReturn:
    _become(_PROGRAMS, "ballast")


def agent() -> NoReturn:
    _become(_PROGRAMS, "ballast-agent")


def server() -> NoReturn:
    _become(_PROGRAMS, "ballast-server")


def train() -> NoReturn:
    from ballast import Error, _engines

    try:
        engine, libraries = _engines.folder(), _engines.torch_folder() / "lib"
    except Error as error:
        sys.exit(f"ballast-train: {error}")
    # First, because an image may have another LibTorch on this path.
    rest = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([str(libraries), *rest])
    _become(str(engine), "ballast-train")
