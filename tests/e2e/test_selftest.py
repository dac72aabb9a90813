"""That the self-test can fail, and its checks that need a GPU. tests/wheel runs it whole."""

import functools
import json
import sys

import pytest
import torch
from support.gpus import Machine as FakeDriver
from support.scripts import SUPPORT

import ballast
from ballast._selftest import __main__ as selftest
from ballast._selftest import batch_norm, checks
from ballast._selftest.machine import Gpu, Machine

MODULE = "ballast._selftest.program"


def test_a_failed_check_fails_it_and_an_untried_one_does_not(monkeypatch, capsys):
    def failing(_):
        raise ballast.Error("it broke")

    monkeypatch.setattr(selftest, "examine", lambda: Machine({"PyTorch": "2.10"}, "2 cores", []))
    untried = checks.Check("all GPUs", checks.all_gpus)
    monkeypatch.setattr(selftest, "CHECKS", [untried])
    assert selftest.selftest(as_json=False)
    assert "0 failed, 1 not tried. Nothing ran on a GPU." in capsys.readouterr().out
    monkeypatch.setattr(selftest, "CHECKS", [checks.Check("first", failing), untried])
    assert not selftest.selftest(as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert not report["passed"]
    assert [(each["result"], each["detail"]) for each in report["checks"]] == [
        ("failed", "it broke"),
        ("not tried", "NVLink and peer access need 2 GPUs"),
    ]


def test_a_private_name_that_has_moved_is_named(monkeypatch):
    monkeypatch.delattr(torch.nn.functional, "_verify_batch_size")
    with pytest.raises(ballast.PermanentError, match=r"has no torch.nn.functional._verify_batch"):
        ballast.fit(model=torch.nn.Identity, data=[1], loss=lambda *_: None)


def test_batch_norm_equals_pytorchs(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "in float32 and" in checks.batch_norm(Machine({}, "", []))


def test_it_finds_a_batch_norm_that_is_not_synchronised(monkeypatch, tmp_path):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    monkeypatch.setattr(ballast, "init", functools.partial(ballast.init, batch_norm_group=1))
    errors = dict(batch_norm.errors(3, "bfloat16"))
    wrong = {name for name, error in errors.items() if error > batch_norm.TOLERANCES["bfloat16"]}
    # The bias's gradient and the count of batches do not depend on the statistics.
    assert wrong == {name for name in errors if "bias" not in name and "batches" not in name}


@pytest.mark.long
def test_it_finds_a_result_that_follows_the_workers(monkeypatch):
    # A worker's count of its passes depends on how many replicas it hosts.
    code = f"""if True:
        import itertools, {MODULE} as program
        count, classify = itertools.count(), program.classify
        program.classify = lambda *both: classify(*both) * (1 + 1e-3 * next(count))
        program.main()"""
    monkeypatch.setattr(checks, "PROGRAM", [sys.executable, "-c", code])
    with pytest.raises(ballast.Error, match=r"step 1 gave .* on 2 workers"):
        checks.same_bits("cnn", "float32", Machine({}, "", []))


@pytest.fixture
def simulated(monkeypatch, tmp_path):
    def machine(count):
        for name, value in FakeDriver(tmp_path / "nvml", ["Model A"] * count).env.items():
            monkeypatch.setenv(name, value)
        return Machine(
            {}, "", [Gpu(f"GPU-fake-{i}", "Model A", 8 << 30, True) for i in range(count)]
        )

    monkeypatch.setenv("SIM_LEDGER", str(tmp_path / "ledger"))
    monkeypatch.setattr(checks, "PROGRAM", [sys.executable, str(SUPPORT / "simulated.py"), MODULE])
    return machine


def test_a_gpu_that_pytorch_cannot_use_fails_it(simulated):
    assert "the agent finds" in checks.discovery(simulated(2))
    with pytest.raises(ballast.Error, match="and PyTorch none"):
        checks.discovery(Machine({}, "", []))


@pytest.mark.long
def test_the_checks_of_one_shared_gpu(simulated, monkeypatch):
    machine = simulated(2)
    del machine.gpus[0]  # The stand-in for NVML reports no memory in use on that one.
    assert "on 1, 2 and 3 workers" in checks.same_bits("cnn", "float32", machine)
    assert "by NVML" in checks.memory(machine)
    monkeypatch.setattr(checks, "DEEP_MODEL", ["--width=32", "--depth=48"])
    monkeypatch.setattr(checks, "DEEP_BATCH", 1024)
    monkeypatch.setattr(checks, "DEEP_LIMIT", 7 << 20)
    assert "with activations offloaded" in checks.out_of_memory(machine)


@pytest.mark.long
def test_the_check_of_several_gpus(simulated):
    machine = simulated(2)
    assert "on 2 GPUs and on one" in checks.all_gpus(machine)
    assert "sharded over 2 GPUs" in checks.sharded_gpus(machine)


@pytest.mark.long
@pytest.mark.parametrize("check", [checks.sharded_deaths, checks.sharded_changes])
def test_the_checks_of_sharding(simulated, check):
    assert "sharding" in check(simulated(3))
