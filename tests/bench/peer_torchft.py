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


def average_gradients(manager, model):
    """The DDP wrapper of torchft 0.2.0 fails an assertion after some kills on Gloo."""
    gradients = [parameter.grad for parameter in model.parameters()]
    flat = torch.cat([each.flatten() for each in gradients])
    manager.allreduce(flat).wait()
    for each, mean in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        each.copy_(mean.view(each.shape))


def main(data, folder, name, batch, rank, size):
    torch.manual_seed(1)
    inputs, targets = models.tensors(name, data)
    model = models.MODELS[name]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        replica_id=str(rank),
        hostname=HOST,
    )
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    while True:
        step = manager.current_step()
        ids = torch.arange(step * batch, (step + 1) * batch)[rank::size] % len(targets)
        manager.start_quorum()
        optimizer.zero_grad()
        models.loss(model, (inputs.index_select(0, ids), targets.index_select(0, ids))).backward()
        average_gradients(manager, model)
        if manager.should_commit():
            optimizer.step()
            if rank == 0:
                line = f"{time.time()} {manager.current_step()} {manager.num_participants()}\n"
                os.write(log, line.encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
