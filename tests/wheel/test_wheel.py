"""The wheel, as a user installs it."""

import json
import re
import shlex
import shutil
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
long = pytest.mark.long


@pytest.fixture(scope="module")
def without_torch(wheel, scratch):
    return Venv(scratch / "client", "3.11", wheel)


def assert_selftest_passes(venv, torch):
    report = json.loads(venv.run("ballast", "selftest", "--json", CUDA_VISIBLE_DEVICES="").stdout)
    assert report["passed"]
    assert report["versions"]["PyTorch"].startswith(torch + ".")
    untried = {each["name"] for each in report["checks"] if each["result"] != "passed"}
    assert untried == {"GPU discovery", "all GPUs", "sharding, all GPUs", "out of memory"}
    assert len(report["checks"]) == 18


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


def fake_torch(folder, version):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").touch()
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}")
    return {"PYTHONPATH": str(folder)}


def test_an_unserved_pytorch_is_told_what_is_served_and_how_to_build(without_torch, tmp_path):
    beside = fake_torch(tmp_path, "2.99.1+cu990")
    for command in (["python", "-c", "from ballast import fit"], ["ballast-train"]):
        said = without_torch.run(*command, status=1, **beside).stderr
        assert re.search(rf"no engine for PyTorch 2.99.1\+cu990. It serves .*{TORCHES[-1]}\.", said)
        assert "./dev wheel --torch 2.99" in said


def test_a_nightly_does_not_get_the_engine_of_its_release(without_torch, tmp_path):
    nightly = f"{TORCHES[-1]}.0a0+gitabcdef"
    said = without_torch.run("ballast-train", status=1, **fake_torch(tmp_path, nightly)).stderr
    assert f"no engine for PyTorch {nightly}, only one for {TORCHES[-1]}." in said


def test_one_check_of_each_kind_in_the_selftest_passes(newest):
    code = """if True:
        from ballast._selftest import __main__ as selftest
        kept = ["engine", "CUDA library", "transformer, float16", "stock worker"]
        selftest.CHECKS = [check for check in selftest.CHECKS if check.name in kept]
        selftest.selftest(as_json=False)"""
    said = newest.run("python", "-c", code, CUDA_VISIBLE_DEVICES="").stdout
    assert "4 passed, 0 failed" in said, said


def test_the_platform_names_the_cuda_libraries_that_pytorch_loaded(newest):
    code = """if True:
        import ctypes, importlib.metadata, torch
        from ballast import _engine, _engines
        versions = ctypes.CDLL(f"{_engines.folder()}/libballast_cuda.so").CudaLibraryVersions
        versions.restype = ctypes.c_char_p
        cublas = importlib.metadata.version("nvidia-cublas").rpartition(".")[0]
        cudnn = ".".join(map(str, torch._C._cudnn.getRuntimeVersion()))
        print(versions().decode())
        print(f"CUDA {torch.version.cuda}, cuBLAS {cublas}, cuDNN {cudnn}")"""
    ours, expected = newest.run("python", "-c", code).stdout.splitlines()
    assert ours == expected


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


def test_it_trains_and_saves_to_s3_beside_other_libraries(newest, cluster_in, tmp_path):
    check_neighbours(newest, cluster_in, tmp_path)


def check_own_loop(venv):
    venv.run("python", ROOT / "tests/wheel/own_loop.py")


def test_an_own_loop_ends_as_it_should_and_equals_plain_pytorch(newest):
    check_own_loop(newest)


def stock_job(images, **fields):
    return probe(
        spec={"command": ["ballast-train", "--model=cnn", f"--data={images[0]}"]}, **fields
    )


def test_the_stock_worker_runs_although_the_environment_is_not_active(newest, images, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(stock_job(images, steps=3)))
    command = [newest.folder / "bin/ballast", "run", tmp_path / "job.json", "--json", "--workers"]
    jobs = [json.loads(newest.run(*command, n, PATH="/usr/bin:/bin").stdout) for n in "12"]
    assert digest(jobs[0]) == digest(jobs[1])


def test_a_launch_runs_with_the_wheels_own_libraries(without_torch, tmp_path):
    words = ["--dir", tmp_path / "run", "--interface=lo", "--set", "launch=torchrun"]
    without_torch.run("ballast", "launch", *words, "--", "echo", "hello", TMPDIR=str(tmp_path))
    assert without_torch.run("ballast", "logs", *words[:2]).stdout == "[0] hello\n"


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


def check_everything(venv, torch, cluster_in, folder):
    check_own_loop(venv)
    assert_selftest_passes(venv, torch)
    assert_demo_passes(venv)
    check_neighbours(venv, cluster_in, folder)
    check_examples(venv, torch, cluster_in, folder)


@long
def test_everything_with_the_newest_version(newest, cluster_in, tmp_path):
    check_everything(newest, TORCHES[-1], cluster_in, tmp_path)


@long
@pytest.mark.parametrize(("torch", "python"), [(TORCHES[0], "3.13"), (TORCHES[1], "3.12")])
def test_everything_with_the_oldest_versions(new_venv, wheel, cluster_in, tmp_path, torch, python):
    check_everything(new_venv(python, torch, wheel), torch, cluster_in, tmp_path)


@long
@pytest.mark.parametrize("torch", TORCHES[2:-1])
def test_the_versions_between_pass_the_selftest_with_no_network_and_no_install(
    new_venv, wheel, torch
):
    venv = new_venv(f"3.{11 + TORCHES.index(torch) % 3}", torch)
    script = (ROOT / "tools/selftest_wheel.sh").read_text()
    command = f"ip link set lo up && sh -c {shlex.quote(script)} < {shlex.quote(str(wheel))}"
    path = f"{venv.paths['PATH']}:{Path(shutil.which('ip')).parent}"
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", command]
    said = venv.run(*offline, PATH=path, CUDA_VISIBLE_DEVICES="").stdout
    assert f"PyTorch {torch}." in said
    assert "14 passed, 0 failed" in said


@long
def test_a_job_goes_on_under_another_pytorch_and_says_so(
    new_venv, newest, wheel, cluster_in, images
):
    old = cluster_in(new_venv("3.11", TORCHES[0], wheel))
    specs = [stock_job(images, steps=4), fit_probe(steps=4)]
    jobs = [old.train(spec) for spec in specs]
    old.cli("down")
    new = cluster_in(newest)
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
def test_it_runs_on_the_oldest_glibc_and_libstdcxx(newest):
    """Those of the build's sysroot. A worker with no cluster starts no other program."""
    (glibc,) = Path(sys.prefix).glob("x86_64*/sysroot/lib64")
    # The last has a libgcc_s that runs on that glibc.
    libraries = f"{glibc}:{CACHE}/wheel/libstdcxx/lib:{CACHE}/wheel/python-3.11/lib"
    loader = [glibc / "ld-linux-x86-64.so.2", "--library-path", libraries]
    (program,) = newest.folder.glob("lib/*/site-packages/ballast/bin/ballast-server")
    newest.run(*loader, program, "--help")
    loaded = newest.run(*loader, newest.folder / "bin/python", NEIGHBOURS, "after").stdout
    assert "libc-2.28.so" in loaded
    assert "libstdc++.so.6.0.2" in loaded


@long
def test_pip_builds_the_last_commit_for_the_pytorch_that_is_there(new_venv, cluster_in, tmp_path):
    torch = TORCHES[1]
    venv = new_venv("3.12", torch, "pip")
    venv.run("pip", "install", "--no-cache-dir", f"git+file://{ROOT}")
    engines = venv.folder.glob("lib/*/site-packages/ballast/_engines/torch_*")
    assert [each.name for each in engines] == ["torch_" + torch.replace(".", "_")]
    check_everything(venv, torch, cluster_in, tmp_path)
