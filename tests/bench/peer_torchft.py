"""peer_torchft.py DATA FOLDER MODEL BATCH RANK SIZE: a replica group of torchft, of one worker.

Rank 0 appends "TIME STEP WORKERS" to the log for each step that is committed.
"""

import os
import sys
import time
from pathlib import Path

import models
import torch
import torch.distributed as dist
import torchft

HOST = "127.0.0.1"


def main(data, folder, name, batch, rank, size):
    torch.manual_seed(1)
    inputs, targets = models.tensors(name, data)
    plain = models.MODELS[name]()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01, momentum=0.9, fused=True)

    def load(state):
        plain.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load,
        lambda: {"model": plain.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        replica_id=str(rank),
        hostname=HOST,
    )
    model = torchft.DistributedDataParallel(manager, plain, gradient_as_bucket_view=True)
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    while True:
        step = manager.current_step()
        ids = torch.arange(step * batch, (step + 1) * batch)[rank::size] % len(targets)
        manager.start_quorum()
        optimizer.zero_grad()
        models.loss(model, (inputs.index_select(0, ids), targets.index_select(0, ids))).backward()
        if manager.should_commit():
            optimizer.step()
            if rank == 0:
                line = f"{time.time()} {manager.current_step()} {manager.num_participants()}\n"
                os.write(log, line.encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
