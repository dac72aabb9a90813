import os

import pytest

# Or load_dataset tells its makers of each call, even for local files.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
pytest.register_assert_rewrite("support")

from support import idx  # noqa: E402
from support.cluster import Cluster, Faults  # noqa: E402
from support.gpus import Machine  # noqa: E402


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster that the tests of one file share."""
    shared = Cluster(tmp_path_factory.mktemp("cluster")).up(6)
    yield shared
    shared.close()


@pytest.fixture(autouse=True)
def _no_job_outlives_its_test(request):
    """Even one that fails leaves the shared clusters' slots free for the next."""
    names = {"cluster", "gpus"}.intersection(request.fixturenames)
    shared = [request.getfixturevalue(name) for name in names]
    yield
    for each in shared:
        each.cancel_all()


@pytest.fixture
def new_cluster(tmp_path):
    """Makes clusters, not yet up, for a test that disturbs them."""
    made = []

    def make(**environment):
        folder = tmp_path / f"c{len(made)}"
        folder.mkdir()
        made.append(Cluster(folder, **environment))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path / "faults")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A folder of IDX files, and the arrays in them."""
    folder = tmp_path_factory.mktemp("data") / "idx"
    return folder, idx.write(folder)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("nvml") / "m", ["Model A"] * 8)


@pytest.fixture(scope="module")
def gpus(tmp_path_factory, machine):
    """A cluster of eight simulated GPUs."""
    cluster = Cluster(tmp_path_factory.mktemp("gpus"), **machine.env).up(1)
    yield cluster
    cluster.close()
