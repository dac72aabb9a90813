"""The benchmarks run. What they measure is not tested."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support import idx

TESTS = Path(__file__).parents[1]


def test_every_benchmark_gives_its_figures(tmp_path):
    idx.write(tmp_path / "data")
    words = [TESTS / "bench/bench.py", tmp_path / "data", "all", "--smoke"]
    env = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{TESTS}"}
    subprocess.run([sys.executable, *words, "--json", tmp_path / "out"], env=env, check=True)
    results = json.loads((tmp_path / "out").read_text())
    assert {"cnn", "faults", "checkpoint", "scale", "history", "soak"} < set(results)
    for name, figures in results.items():
        assert figures, name
        assert all(len(row["ballast"]["values"]) == 1 for row in figures.values())


def test_the_benchmark_for_one_gpu_runs_without_one():
    words = [TESTS / "bench/one_gpu.py", "--model=resnet18", "--size=8", "--steps=1", "2x2"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "\n2x2: " in subprocess.check_output([sys.executable, *words], env=env, text=True)
