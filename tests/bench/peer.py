"""The peer: torchrun, DDP and torch.distributed.checkpoint on `cnn`, tuned as a careful user would.

Rank 0 appends "TIME STEP WORKERS" to the log for each step. SIGTERM saves and exits.
"""

import gzip
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

BATCH, SAVE_EVERY = 128, 100


def read(path, header):
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)[
        header:
    ]


def block(inputs, outputs):
    return [
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.BatchNorm2d(outputs),
        nn.ReLU(True),
        nn.MaxPool2d(2),
    ]


def main(data, folder):
    stopping = torch.zeros(1)
    signal.signal(signal.SIGTERM, lambda *_: stopping.fill_(1))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Without a prefix of its own, an attempt may read the last one's addresses.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    (folder / f"pid{rank}").write_text(str(os.getpid()))

    images = read(data / "train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    labels = read(data / "train-labels-idx1-ubyte.gz", 8).long()
    head = [nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(True), nn.Dropout(0.25), nn.Linear(128, 10)]
    model = nn.Sequential(*block(1, 32), *block(32, 64), *head).to(
        memory_format=torch.channels_last
    )
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    step = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if step:
        dcp.load(saved := state(), checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    while True:
        ids = torch.arange(step * BATCH, (step + 1) * BATCH)[rank::size] % len(labels)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[ids] / 255), labels[ids]).backward()
        optimizer.step()
        step += 1
        if rank == 0:
            with open(folder / "log", "a") as log:
                log.write(f"{time.time()} {step} {size}\n")
        dist.all_reduce(stop := stopping.clone())
        if stop or step % SAVE_EVERY == 0:
            dcp.save(state(), checkpoint_id=folder / str(step))
        if stop:
            os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
