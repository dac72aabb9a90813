"""The wheel, as a user installs it."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import examples
from support.cluster import digest, probe
from support.installs import CACHE, ROOT, TORCHES, Venv
from support.s3 import S3
from support.scripts import fit_probe, python_job
from support.web import fetch

NEIGHBOURS = Path(__file__).with_name("neighbours.py")
MAIN_TORCHES = [*TORCHES[:2], TORCHES[-1]]
long = pytest.mark.long


def each_of(versions):
    """CI has the newest."""
    marked = [pytest.param(v, marks=[] if v == TORCHES[-1] else [long]) for v in versions]
    return pytest.mark.parametrize("torch", marked)


@pytest.fixture(scope="module")
def without_torch(wheel, scratch):
    return Venv(scratch / "client", "3.11", wheel)


def assert_selftest_passes(venv, torch):
    report = json.loads(venv.run("ballast", "selftest", "--json", CUDA_VISIBLE_DEVICES="").stdout)
    assert report["passed"]
    assert report["versions"]["PyTorch"].startswith(torch + ".")
    untried = {each["name"] for each in report["checks"] if each["result"] != "passed"}
    assert untried == {"GPU discovery", "all GPUs", "out of memory"}
    assert len(report["checks"]) == 12


def assert_demo_passes(venv):
    assert (
        "The digests are equal"
        in venv.run("ballast", "demo", "--data", CACHE / "fashion-mnist").stdout
    )


def test_it_is_small_and_names_no_folder_of_its_builder(wheel):
    assert wheel.stat().st_size < 50 << 20
    assert "manylinux_2_28_x86_64" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert any(name.endswith("licenses/openssl/LICENSE.txt") for name in archive.namelist())
        for name in archive.namelist():
            if name.startswith("ballast.libs/libballast_") and ".so." in name:
                assert sys.prefix.encode() not in archive.read(name), name


def test_no_bundled_library_exports_a_name_that_another_could_have(without_torch):
    libraries = list(without_torch.folder.glob("lib/*/site-packages/ballast.libs/*"))
    assert len(libraries) > 50
    listing = subprocess.check_output(["nm", "-DP", "--defined-only", *libraries], text=True)
    rows = [row for row in map(str.split, listing.splitlines()) if len(row) > 2 and row[1] != "A"]
    plain = {row[0].partition("@")[0] for row in rows if ".ballast" not in row[0]}
    assert {name for name in plain if not name.startswith("_ZN7ballast7runtime")} == {
        "__cxa_get_globals",
        "__cxa_get_globals_fast",
    }


def test_the_client_and_the_daemons_need_no_pytorch(without_torch, cluster_in):
    cluster = cluster_in(without_torch)
    code = """if True:
        import ballast
        job = ballast.Client().run({"command": "true", "launch": "torchrun", "name": "plain"})
        print(job.name)"""
    home = {"BALLAST_HOME": str(cluster.home)}
    assert without_torch.run("python", "-c", code, **home).stdout == "plain\n"
    assert "plotly" in fetch(cluster, "/plotly.min.js")[1][:500]
    for command in (["ballast", "selftest"], ["ballast", "demo"], ["ballast-train"]):
        assert "training needs PyTorch" in without_torch.run(*command, status=1).stderr
    assert (
        "training needs PyTorch"
        in without_torch.run("python", "-c", "from ballast import fit", status=1).stderr
    )


def test_an_unserved_pytorch_is_told_what_is_served_and_how_to_build(without_torch, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.99.1+cu990'")
    for command in (["python", "-c", "from ballast import fit"], ["ballast-train"]):
        said = without_torch.run(*command, status=1, PYTHONPATH=str(tmp_path)).stderr
        assert re.search(rf"no engine for PyTorch 2.99.1\+cu990. It serves .*{TORCHES[-1]}\.", said)
        assert "./dev wheel --torch 2.99" in said


@each_of(TORCHES)
def test_the_selftest_passes(installed, torch):
    assert_selftest_passes(installed(torch), torch)


def check_neighbours(venv, cluster_in, folder):
    s3 = S3(folder / "s3")
    try:
        cluster = cluster_in(venv, BALLAST_STORE="s3://bucket/runs", **s3.env)
        orders = [("before", 1), ("after", 2)]
        jobs = [cluster.submit(python_job(NEIGHBOURS, order, workers=n)) for order, n in orders]
        assert len({digest(cluster.wait(job)) for job in jobs}) == 1
        loaded = cluster.cli("logs", jobs[0]).stdout
        assert "libballast_grpc" in loaded
        assert sys.prefix not in loaded
        cluster.cli("down")
    finally:
        s3.close()


@each_of(MAIN_TORCHES)
def test_it_trains_and_saves_to_s3_beside_other_libraries(installed, cluster_in, tmp_path, torch):
    check_neighbours(installed(torch), cluster_in, tmp_path)


def stock_job(images, **fields):
    return probe(
        spec={"command": ["ballast-train", "--model=cnn", f"--data={images[0]}"]}, **fields
    )


def test_the_stock_worker_runs_although_the_environment_is_not_active(installed, images, tmp_path):
    venv = installed()
    (tmp_path / "job.json").write_text(json.dumps(stock_job(images, steps=3)))
    command = [venv.folder / "bin/ballast", "run", tmp_path / "job.json", "--json", "--workers"]
    jobs = [json.loads(venv.run(*command, n, PATH="/usr/bin:/bin").stdout) for n in "12"]
    assert digest(jobs[0]) == digest(jobs[1])


def check_examples(venv, torch, cluster_in, folder):
    venv.install(f"torch=={torch}.*", "torchvision", "transformers")
    cluster = cluster_in(venv)
    for name in examples.INPUTS:
        (folder / name).mkdir()
        examples.check(cluster, name, folder / name)
    command = ["python", str(ROOT / "examples/ddp.py"), "--epochs=1"]
    cluster.train(
        {
            "command": command,
            "launch": "torchrun",
            "workers": 2,
            "env": {"GLOO_SOCKET_IFNAME": "lo"},
        }
    )


@long
@pytest.mark.parametrize("torch", MAIN_TORCHES)
def test_the_examples(installed, cluster_in, tmp_path, torch):
    check_examples(installed(torch), torch, cluster_in, tmp_path)


@long
@pytest.mark.parametrize("torch", MAIN_TORCHES)
def test_the_demo(installed, torch):
    assert_demo_passes(installed(torch))


@long
def test_a_job_goes_on_under_another_pytorch_and_says_so(installed, cluster_in, images):
    old = cluster_in(installed(TORCHES[0]))
    specs = [stock_job(images, steps=4), fit_probe(steps=4)]
    jobs = [old.train(spec) for spec in specs]
    old.cli("down")
    new = cluster_in(installed())
    for job, spec in zip(jobs, specs, strict=True):
        assert digest(new.status(job["id"])) == digest(job)
        resumed = new.resume(job, 2, "training.steps=8")
        assert not resumed["same_bits"]
        (change,) = resumed["same_bits_ended_by"]
        assert f"LibTorch {TORCHES[0]}." in change
        assert f"LibTorch {TORCHES[-1]}." in change
        spec["training"]["steps"] = 8
        assert resumed["metrics"]["loss"] == pytest.approx(
            new.train(spec)["metrics"]["loss"], rel=1e-3
        )


@long
def test_it_runs_on_the_oldest_glibc_and_libstdcxx(installed):
    """Those of the build's sysroot. A worker with no cluster starts no other program."""
    venv = installed()
    (glibc,) = Path(sys.prefix).glob("x86_64*/sysroot/lib64")
    libraries = f"{glibc}:{CACHE}/wheel/libstdcxx/lib"
    loader = [glibc / "ld-linux-x86-64.so.2", "--library-path", libraries]
    (program,) = venv.folder.glob("lib/*/site-packages/ballast/bin/ballast-server")
    venv.run(*loader, program, "--help")
    loaded = venv.run(*loader, venv.folder / "bin/python", NEIGHBOURS, "after").stdout
    assert "libc-2.28.so" in loaded
    assert "libstdc++.so.6.0.2" in loaded


@long
def test_pip_builds_the_last_commit_for_the_pytorch_that_is_there(scratch, cluster_in, tmp_path):
    torch = TORCHES[1]
    venv = Venv(scratch / "git", "3.12", "pip", f"torch=={torch}.*", "pyarrow", "tensorboard")
    venv.run("pip", "install", "--no-cache-dir", f"git+file://{ROOT}")
    engines = venv.folder.glob("lib/*/site-packages/ballast/_engines/torch_*")
    assert [each.name for each in engines] == ["torch_" + torch.replace(".", "_")]
    assert_selftest_passes(venv, torch)
    assert_demo_passes(venv)
    check_neighbours(venv, cluster_in, tmp_path)
    check_examples(venv, torch, cluster_in, tmp_path)
