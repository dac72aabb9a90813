"""BatchNorm as a GPU runs it, on the simulated device with stand-ins for CUDA's operators."""

import os
import subprocess
import sys

import pytest
from support.cluster import digest
from support.gpus import on_gpus
from support.scripts import SUPPORT


def test_it_equals_pytorchs_on_the_joined_batch(tmp_path):
    environment = {
        "BALLAST_HOME": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "GPU-fake-1",
        "SIM_LEDGER": str(tmp_path / "ledger"),
    }
    command = [sys.executable, SUPPORT / "simulated.py", "fused_batch_norm"]
    subprocess.run(command, env=os.environ | environment, check=True, cwd=tmp_path)


@pytest.mark.parametrize("replicas", [4, 11])
def test_it_has_the_same_bits_on_any_workers(gpus, tmp_path, replicas):
    def run(workers, numerics):
        fields = {"replicas": replicas, "global_batch": 3 * replicas + 1, "steps": 4}
        ledger = tmp_path / f"{workers}-{numerics}"
        return gpus.train(on_gpus(ledger, workers=workers, numerics=numerics, **fields))

    fused, ordinary = run(1, 2), run(1, 1)
    assert digest(run(3, 2)) == digest(fused) != digest(ordinary)
    assert fused["metrics"] == pytest.approx(ordinary["metrics"], rel=1e-4)
