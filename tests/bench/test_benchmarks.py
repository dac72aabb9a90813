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
    assert {"control", "faults", "checkpoint", "scale", "history", "soak"} < set(results)
    for name, figures in results.items():
        assert figures, name
        assert all(len(row["ballast"]["values"]) == 1 for row in figures.values())
    assert len(results["kill"]) == 2
    for name in ("cnn", "mlp", "resnet18", "lm", "lm-compiled", "replicas", "loop"):
        for row in results[name].values():
            assert row["interval"][0] <= row["ratio"] <= row["interval"][1]
            assert (row["capped"], row["met"]) == (True, row["ratio"] >= row["target"])
    targets = [row["target"] for row in results["sharding"].values() if "target" in row]
    assert targets == [0.95, 0.95]
    assert any(name.endswith("bytes a parameter") for name in results["sharding"])
    assert [row["target"] for row in results["sharding-kill"].values() if "target" in row] == [3]
