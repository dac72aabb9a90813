"""By default the wheel is built for the newest PyTorch and the oldest Python, which the other tests
do not have. With --long it is the whole wheel. $BALLAST_WHEEL names one that is built already."""

import os
import shutil
from pathlib import Path

import pytest
from support.installs import CACHE, TORCHES, Venv, build_wheel

NEIGHBOURS = ["pyarrow", "tensorboard"]


def is_long(config):
    return config.getoption("markexpr") == "long"


@pytest.fixture(scope="session")
def scratch():
    """On the cache's file system, so that packages are linked and not copied."""
    folder = CACHE / f"venvs-{os.getpid()}"
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def wheel(request, scratch):
    if given := os.environ.get("BALLAST_WHEEL"):
        return Path(given).resolve()
    flags = [] if is_long(request.config) else ["--python", "3.11", "--torch", TORCHES[-1]]
    return build_wheel(scratch, *flags)


@pytest.fixture(scope="session")
def installed(wheel, scratch):
    """Gives the environment with a version of PyTorch. The versions take turns with the Pythons."""
    made = {}

    def get(torch=TORCHES[-1]):
        if torch not in made:
            python = ["3.11", "3.12", "3.13"][TORCHES[::-1].index(torch) % 3]
            made[torch] = Venv(scratch / torch, python, wheel, f"torch=={torch}.*", *NEIGHBOURS)
        return made[torch]

    return get


@pytest.fixture
def cluster_in(tmp_path):
    made = []

    def make(venv, **environment):
        made.append(venv.cluster(tmp_path, **environment).up(3))
        return made[-1]

    yield make
    for each in made:
        each.close()
