"""sharded_worker.py FOLDER MODEL WAY BATCH MEASURE: a worker of any side of sharding.py.

All train the same transformer with fused AdamW and clipping. After a few steps, each worker writes
what it holds to FOLDER. A peer also keeps the log and the pids there that peer.py does.
"""

import ctypes
import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import ballast
from ballast._speed import peer
from ballast._speed.models import Block, Gpt2

WORDS, SAMPLES = 1024, 4096
MODELS = {
    "gpt": {"width": 256, "depth": 4, "length": 64},
    # For memory: the state dwarfs the activations, and what the libraries take at first use.
    "gpt-large": {"width": 768, "depth": 8, "length": 16},
}
ADAMW = {"lr": 1e-4, "fused": True}
MAX_NORM = 1.0
# By then DDP has rebuilt its buckets, and a whole step has run beside the optimizer's state.
REPORT_STEP = 3
# From malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def return_freed_memory():
    """Undoes every side's tuning for speed, so that resident memory is what is in use."""
    libc = ctypes.CDLL(None)
    for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX):
        assert libc.mallopt(option, 1 << 16)
    libc.malloc_trim(0)


def state_bytes(optimizer):
    values = (value for state in optimizer.state.values() for value in state.values())
    tensors = (each.to_local() if isinstance(each, DTensor) else each for each in values)
    return sum(each.untyped_storage().nbytes() for each in tensors if each.is_cpu)


class Worker:
    def __init__(self, folder, model, measure):
        self.folder, self.shape, self.measure = folder, MODELS[model], measure
        random = torch.Generator().manual_seed(1)
        text = torch.randint(WORDS, (SAMPLES, self.shape["length"] + 1), generator=random)
        self.tensors = text[:, :-1], text[:, 1:]

    def make_model(self):
        # The first optimizer imports much of PyTorch, which is not the model's memory.
        torch.optim.AdamW([torch.zeros(1)])
        if self.measure == "memory":
            return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self.before = resident("VmRSS")
        model = Gpt2(words=WORDS, **self.shape)
        self.parameters = sum(each.numel() for each in model.parameters())
        return model

    def reporting(self, optimizer):
        """By a hook, which is the same on every side. `on_step` would add an exchange to fit."""
        steps = itertools.count(1)

        def report(*_):
            if next(steps) == REPORT_STEP:
                held = {"state": state_bytes(optimizer), "peak": resident("VmHWM") - self.before}
                shares = {name: size / self.parameters for name, size in held.items()}
                (self.folder / f"report{os.getpid()}").write_text(json.dumps(shares))

        optimizer.register_step_post_hook(report)
        return optimizer


def train_with_ballast(worker, **sharding):
    ballast.fit(
        model=worker.make_model,
        data=torch.utils.data.TensorDataset(*worker.tensors),
        loss=lambda model, batch: model(*batch),
        optimizer=lambda model: worker.reporting(torch.optim.AdamW(model.parameters(), **ADAMW)),
        clip_grad_norm=MAX_NORM,
        **sharding,
    )


def with_zero(worker):
    model = worker.make_model()
    # Before DDP, since it moves the parameters. Overlapping the update would rule out clipping.
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )
    worker.reporting(optimizer.optim)
    return peer.wrap(model, sync_batch_norm=False, compiled=False), optimizer


def with_fsdp(worker, reshard):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    torch.manual_seed(1)  # Unlike DDP, it does not broadcast the first weights.
    model = worker.make_model()
    for block in model.blocks:
        if isinstance(block, Block):
            fully_shard(block, mesh=mesh, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    return model, worker.reporting(torch.optim.AdamW(model.parameters(), **ADAMW))


def train_with_peer(worker, way, batch):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    (worker.folder / f"pid{rank}").write_text(str(os.getpid()))
    peer.join()
    model, optimizer = with_zero(worker) if way == "zero" else with_fsdp(worker, way != "fsdp")
    parameters = list(model.parameters())
    log = os.open(worker.folder / "log", os.O_WRONLY | os.O_APPEND)
    for step in itertools.count():
        ids = torch.arange(step * batch, (step + 1) * batch)[rank::size] % SAMPLES
        model(*(each.index_select(0, ids) for each in worker.tensors)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            os.write(log, f"{time.time()} {step + 1} {size}\n".encode())


def main(folder, model, way, batch, measure):
    """For Ballast, the way is "none" or the number of copies."""
    worker = Worker(Path(folder), model, measure)
    if way == "none":
        train_with_ballast(worker, sharding="none")
    elif way.isdigit():
        train_with_ballast(worker, sharding="optimizer", state_copies=int(way))
    else:
        train_with_peer(worker, way, int(batch))


if __name__ == "__main__":
    main(*sys.argv[1:])
