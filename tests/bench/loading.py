"""Loaders: how they scale on a dataset that waits, and how fast they hand over large batches.

As a script, it is one side of one measure: loading.py SIDE DATA LOADERS STEPS RESULT
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from figures import Figure

BATCH = 64
WAIT_SECONDS = 0.2


class Waiting(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(WAIT_SECONDS / BATCH)
        return torch.ones(1)


class Images(Waiting):
    """It costs nothing, which leaves collating a batch of 37 MiB and moving it."""

    image = torch.ones(3, 224, 224)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.image


def train(side: str, data: Waiting, loaders: int, steps: int) -> float:
    """Returns steps a second, leaving out those that were loaded during the first."""
    warm, ends = 3 * loaders, []
    model = torch.nn.Linear(1, 1)

    def loss(batch: torch.Tensor) -> torch.Tensor:
        return model(batch.view(BATCH, -1)[:, :1]).mean()

    if side == "peer":
        samples = range(BATCH * (warm + steps))
        for batch in torch.utils.data.DataLoader(data, BATCH, sampler=samples, num_workers=loaders):
            loss(batch).backward()
            ends.append(time.monotonic())
    else:
        import ballast

        run = ballast.init(
            global_batch=BATCH, replicas=1, steps=warm + steps, loader_workers=loaders
        )
        run.track(model=model)
        for step in run.steps(data):
            step.backward(loss)
            ends.append(time.monotonic())
    return steps / (ends[-1] - ends[warm - 1])


def rate(side: str, data: str, loaders: int, steps: int) -> float:
    from sides import PEER_ENVIRONMENT

    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result"
        own = PEER_ENVIRONMENT if side == "peer" else {"BALLAST_HOME": folder}
        words = [sys.executable, __file__, side, data, str(loaders), str(steps), str(result)]
        subprocess.run(words, env=os.environ | own, check=True, capture_output=True)
        return float(result.read_text())


def loaders(bench: Any) -> dict[str, Any]:
    rates = {
        count: rate("ballast", "waiting", count, count * bench.size(10, 1))
        for count in bench.size((1, 2, 4, 8), (1, 8))
    }
    figures = {
        f"A dataset that waits, loader_workers {count}: steps a second": {"ballast": value}
        for count, value in rates.items()
    }
    figures["A dataset that waits: 8 loaders beside 1"] = Figure(
        {"ballast": rates[8], "peer": rates[1]}, target=7
    )
    figures["Batches of 37 MiB from 2 loaders: steps a second"] = {
        side: rate(side, "images", 2, bench.size(200, 2)) for side in ("ballast", "peer")
    }
    return figures


if __name__ == "__main__":
    side, kind, count, steps, result = sys.argv[1:]
    dataset = {"waiting": Waiting, "images": Images}[kind]()
    Path(result).write_text(str(train(side, dataset, int(count), int(steps))))
