"""The peer: torchrun, DDP and torch.distributed.checkpoint, tuned as a careful user would.

Rank 0 appends "TIME STEP WORKERS" to the log for each step. If it is resizable, SIGTERM saves.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import models
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ballast._speed import peer
from ballast._speed.compiling import require_compiled


def main(data, folder, name, batch, passes, save_every, resizable, sync_batch_norm, compiled):
    stopping = torch.zeros(1)
    if resizable:
        signal.signal(signal.SIGTERM, lambda *_: stopping.fill_(1))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    (folder / f"pid{rank}").write_text(str(os.getpid()))
    peer.join()

    inputs, targets = models.tensors(name, data)
    model = peer.wrap(models.MODELS[name](), sync_batch_norm, compiled)
    optimizer = models.sgd(model)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    step = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if step:
        dcp.load(saved := state(), checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    while True:
        ids = torch.arange(step * batch, (step + 1) * batch)[rank::size] % len(targets)
        optimizer.zero_grad()
        for number, part in enumerate(ids.chunk(passes), 1):
            with contextlib.nullcontext() if number == passes else model.no_sync():
                micro_batch = inputs.index_select(0, part), targets.index_select(0, part)
                (models.loss(model, micro_batch) / passes).backward()
        optimizer.step()
        step += 1
        if compiled and step == 1:
            require_compiled()
        if rank == 0:
            os.write(log, f"{time.time()} {step} {size}\n".encode())
        stop = stopping.clone()
        if resizable:
            dist.all_reduce(stop)
        if stop or (save_every and step % save_every == 0):
            dcp.save(state(), checkpoint_id=folder / str(step))
        if stop:
            os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
