"""Each of examples/, at a small size."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from support.cluster import digest, members
from support.scripts import EXAMPLES, kill_and_resize, python_job


def resnet(folder):
    random = np.random.default_rng(0)
    for part, count in [("train", 8), ("val", 2)]:
        for label in "ab":
            (folder / part / label).mkdir(parents=True)
            for i in range(count):
                pixels = random.integers(0, 255, (40, 48, 3), np.uint8)
                Image.fromarray(pixels).save(folder / part / label / f"{i}.png")
    return [folder, "--model=resnet18", "--size=32"], "eval_accuracy"


def causal_lm(folder):
    words = ["<eos>", *"abcdefgh"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(
        folder
    )
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    random = np.random.default_rng(0)
    lines = [" ".join(random.choice(words[1:], random.integers(1, 30))) for _ in range(60)]
    (folder / "text").write_text("\n".join(lines))
    return [folder / "text", f"--model={folder}"], "eval_loss"


EXAMPLE_INPUTS = {
    "resnet": resnet,
    "causal_lm": causal_lm,
    "diffusion": lambda _: ([], "eval_ema_loss"),
    "segmentation": lambda _: ([], "eval_iou"),
}


@pytest.mark.parametrize("name", EXAMPLE_INPUTS)
def test_a_python_example_ends_on_one_digest_however_it_is_disturbed(cluster, tmp_path, name):
    words, metric = EXAMPLE_INPUTS[name](tmp_path)
    size = {"steps": 45} if name == "segmentation" else {"steps": 8, "global_batch": 8}
    spec = python_job(EXAMPLES / f"{name}.py", *words, replicas=3, **size)
    steady = cluster.train(spec)
    disturbed = kill_and_resize(cluster, spec, tmp_path / "gates")
    assert digest(disturbed) == digest(steady)
    assert disturbed["metrics"][metric] == steady["metrics"][metric]
    if name == "segmentation":
        assert steady["metrics"]["lr"] == pytest.approx(0.03)
        assert steady["metrics"]["eval_iou"] > 0.6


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

    (packages,) = installed.glob("lib/python*/site-packages")
    code = "import ballast; ballast.fit, ballast.Client; print(ballast.__file__)"
    assert str(packages) in run(
        "python", "-c", code, env=os.environ | {"PYTHONPATH": str(packages)}
    )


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
