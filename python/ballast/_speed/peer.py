"""The peer's side of a model: DDP, as a careful user would set it up."""

import os
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from ballast._speed.sync_batch_norm import synchronise


def join(gpu: bool = False) -> torch.device:
    """Joins torchrun's process group, and returns this worker's device."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
    if gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    shared = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # Without a prefix of its own, an attempt may read the last one's addresses.
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], shared)
    dist.init_process_group("nccl" if gpu else "gloo", store=store, rank=rank, world_size=size)
    return device


def wrap(model: nn.Module, sync_batch_norm: bool, compiled: bool) -> DistributedDataParallel:
    """The model is on this worker's device already."""
    device = next(model.parameters()).device
    if sync_batch_norm:
        model = synchronise(model)
    if compiled:
        model = cast(nn.Module, torch.compile(model))
        if dist.get_world_size() == 1:  # Cutting the graph at each bucket would overlap nothing.
            torch._dynamo.config.optimize_ddp = False
    return DistributedDataParallel(
        model,
        device_ids=[device.index] if device.type == "cuda" else None,
        gradient_as_bucket_view=True,
        # Training does not read the running statistics, and the first worker's are its own anyway.
        broadcast_buffers=False,
    )
