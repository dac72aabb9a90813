"""Each of examples/, at a small size."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from support import examples
from support.cluster import digest, members
from support.marks import long_except
from support.scripts import EXAMPLES


@pytest.mark.parametrize("name", long_except(examples.INPUTS, "diffusion"))
def test_a_python_example_ends_on_one_digest_however_it_is_disturbed(cluster, tmp_path, name):
    examples.check(cluster, name, tmp_path)


@pytest.mark.long
def test_the_cpp_example_builds_against_the_installed_package(cluster, tmp_path):
    def run(*words, **options):
        return subprocess.run(
            words, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    environment = Path(shutil.which("cmake")).parents[1]
    installed, built = tmp_path / "installed", tmp_path / "built"
    run("cmake", "--install", Path(shutil.which("ballast-train")).parents[1], "--prefix", installed)
    flags = [f"-DCMAKE_PREFIX_PATH={installed};{environment}", f"-DOPENSSL_ROOT_DIR={environment}"]
    run("cmake", "-S", EXAMPLES / "cpp", "-B", built, "-GNinja", "-DCMAKE_CXX_COMPILER=g++", *flags)
    run("cmake", "--build", built)

    steady = run(built / "submit", built / "sine", env=cluster.env).strip()
    assert steady == digest(cluster.json("list")["jobs"][0])

    spec = {"command": [str(built / "sine")], "training": {"replicas": 4, "steps": 10**9}}
    job = cluster.submit(spec | {"workers": "1:3"})
    os.kill(members(cluster.await_training(job, 3))[0]["pid"], signal.SIGKILL)
    cluster.await_event(job, "killed by signal 9")
    cluster.cli("resize", job, 2)
    cluster.await_training(job, 2)
    paused = cluster.json("pause", job)
    spec["training"]["steps"] = paused["step"]
    assert digest(paused) == digest(cluster.train(spec))
    assert digest(paused) == digest(cluster.train(spec | {"command": [str(built / "sine_loop")]}))

    (packages,) = installed.glob("lib/python*/site-packages")
    code = "import ballast; ballast.fit, ballast.Client; print(ballast.__file__)"
    assert str(packages) in run(
        "python", "-c", code, env=os.environ | {"PYTHONPATH": str(packages)}
    )


@pytest.mark.long
def test_the_plain_script_gives_what_it_gives_under_torchrun(cluster, tmp_path):
    script = [EXAMPLES / "ddp.py", "--epochs=2"]
    torchrun = [
        "torchrun",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", *script],
        check=True,
        cwd=tmp_path,
        env=os.environ | loopback,
    )
    spec = {
        "command": ["python", *map(str, script)],
        "launch": "torchrun",
        "workers": 2,
        "env": loopback,
    }
    job = cluster.train(spec | {"checkpoint": {"store": str(tmp_path)}})
    ours, theirs = (torch.load(folder / "last.pt") for folder in (tmp_path / job["id"], tmp_path))
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    assert "epoch 1 on 2 processes" in cluster.cli("logs", job["id"]).stdout

    job = cluster.fail(spec | {"launch": "engine", "workers": 1, "max_restarts": 0})
    assert "set `launch: torchrun`" in job["message"]
