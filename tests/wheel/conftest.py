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
def newest(wheel, scratch):
    return Venv(scratch / "newest", "3.11", wheel, f"torch=={TORCHES[-1]}.*", *NEIGHBOURS)


@pytest.fixture
def new_venv(scratch):
    """Each PyTorch is 5 GB, so nothing of these is kept."""
    folder = scratch / "other"
    yield lambda python, torch, *more: Venv(
        folder / "venv", python, f"torch=={torch}.*", *NEIGHBOURS, *more, downloads=folder / "uv"
    )
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cluster_in(tmp_path):
    made = []

    def make(venv, **environment):
        made.append(venv.cluster(tmp_path, **environment).up(3))
        return made[-1]

    yield make
    for each in made:
        each.close()
