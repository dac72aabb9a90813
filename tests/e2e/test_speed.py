"""What the comparisons with DDP rest on. How fast either side is, is not tested."""

import itertools
import json
import math
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision

import ballast
from ballast._selftest import speed
from ballast._selftest.checks import NotTried
from ballast._selftest.machine import Gpu, Machine
from ballast._speed import models, pairing
from ballast._speed.compiling import require_compiled
from ballast._speed.torchrun import PEER_ENVIRONMENT

SUPPORT = Path(__file__).parents[1] / "support"


def test_a_steady_drift_cancels():
    speeds = (0.97**i for i in itertools.count())
    found = pairing.compare(lambda: 1.2 * next(speeds), lambda: next(speeds), math.inf)
    assert found.ratio == pytest.approx(1.2)
    assert len(found.ours) == pairing.FEWEST_ROUNDS


def test_the_interval_holds_the_true_ratio_although_it_decides_when_to_stop():
    noise = random.Random(0).lognormvariate
    runs = [
        pairing.compare(lambda: 1.2 * noise(0, 0.05), lambda: noise(0, 0.05), math.inf)
        for _ in range(400)
    ]
    intervals = [each.interval for each in runs]
    assert all(high / low < 1.052 for low, high in intervals)
    assert 0.9 < statistics.mean(low < 1.2 < high for low, high in intervals) < 0.98


def test_the_cap_ends_a_comparison_that_has_not_settled():
    rates = itertools.count(1)
    found = pairing.compare(lambda: next(rates), lambda: 1, 0)
    assert (len(found.ours), found.is_settled) == (2, False)


def test_the_peers_sync_batch_norm_equals_batch_norm_on_the_joined_batch(tmp_path, monkeypatch):
    for name, value in PEER_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, SUPPORT / "sync_batch_norm_probe.py", tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_the_models_have_their_published_sizes():
    with torch.device("meta"):
        resnet, gpt2, reference = models.ResNet50(), models.Gpt2(), torchvision.models.resnet50()
    assert [p.shape for p in resnet.parameters()] == [p.shape for p in reference.parameters()]
    strides = [
        [layer.stride for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
        for model in (resnet, reference)
    ]
    assert strides[0] == strides[1]
    padding = (50304 - 50257) * 768
    assert sum(p.numel() for p in gpt2.parameters()) == 124_439_808 + padding


def test_the_batch_follows_the_card():
    def batch(workload, gib):
        return speed.WORKLOADS[workload].batch(Machine({}, "", [Gpu("", "", gib << 30, True)]))

    assert [batch(0, gib) for gib in (8, 24, 79, 139)] == [16, 64, 256, 256]
    assert [batch(1, gib) for gib in (24, 40, 79)] == [2, 8, 16]
    with pytest.raises(NotTried, match="do not fit"):
        batch(1, 8)


def test_a_model_that_ran_eagerly_is_not_taken_for_compiled(monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setitem(counters["stats"], "unique_graphs", 0)
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        compiled(torch.ones(1))
    with pytest.raises(ballast.PermanentError, match="compiled nothing"):
        require_compiled()
    compiled(torch.ones(1))
    require_compiled()


@pytest.mark.long
def test_the_selftest_gives_each_ratio(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run(["ballast", "selftest", "--speed", "--json"], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert "no GPU" in report["settings"]["Both"]
    for row in report["speed"].values():
        rates = row["samples_per_second"]
        assert row["ratio"] == pytest.approx(rates["ballast"] / rates["ddp"])
        assert row["interval"][0] < row["ratio"] < row["interval"][1]
    assert list(report["speed"]) == [each.name for each in speed.WORKLOADS], report["checks"]
    assert done.returncode == 0
