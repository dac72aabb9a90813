"""`python -m support.fsdp_run FOLDER` trains with FSDP on Gloo, and saves as various tools do.

Beside each folder NAME is NAME.pt, with the full state that PyTorch gathers.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from support import zoo

# The fewest for a mesh of two dimensions.
RANKS = 4
STEPS = 3
BATCH = 12
DATA = zoo.rows(48)


def make():
    """The last layer has one row, so three of its shards are empty."""
    return zoo.make("frozen", "group_norm", "weight_norm").double()


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


class AppState:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, _):
        raise NotImplementedError


def save_whole(state, path):
    if dist.get_rank() == 0:
        torch.save(state, path)


def save_gathered(model, optimizer, path):
    save_whole(
        get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True)), path
    )


def fsdp2(folder):
    model = make()
    mesh = init_device_mesh("cpu", (RANKS,))
    fully_shard(model[0], mesh=mesh, shard_placement_fn=lambda each: Shard(each.dim() - 1))
    fully_shard(model, mesh=mesh)
    optimizer = adam(model)
    # Every rank takes the whole batch, so that the mean of their gradients is the plain one.
    zoo.train_plainly(model, DATA, BATCH, STEPS, optimizer)
    save_gathered(model, optimizer, folder / "fsdp2.pt")
    weights, state = get_state_dict(model, optimizer)
    _, flat = get_state_dict(
        model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True)
    )
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}
    loader = {f"dp_rank_{dist.get_rank()}": {"position": torch.tensor(7), "buffer": b"x" * 9000}}
    layouts = {
        "plain": {"model": weights, "optimizer": state, "step": STEPS},
        "wrapped": {"model": wrapped, "optim": state, "step": torch.tensor(STEPS)},
        "by_position": {"model": weights, "optimizer": optimizer.state_dict()},
        "tutorial": {"app": AppState(model, optimizer)},
        "torchtitan": weights
        | {"optimizer": flat, "train_state": {"step": STEPS}, "dataloader": loader},
        "lightning": {"state_dict": weights, "optimizer_0": state},
        "trainer/pytorch_model_fsdp_0": {"model": weights},
        "trainer/optimizer_0": {"optimizer": state},
    }
    for name, layout in layouts.items():
        dcp.save(layout, checkpoint_id=folder / name)
    save_whole({"global_step": STEPS}, folder / "lightning/meta.pt")
    (folder / "trainer/trainer_state.json").write_text(f'{{"global_step": {STEPS}}}')


def fsdp1(folder):
    model = FullyShardedDataParallel(
        zoo.make("group_norm").double(), device_id=torch.device("cpu"), use_orig_params=True
    )
    optimizer = adam(model)
    zoo.train_plainly(model, DATA, BATCH, STEPS, optimizer)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        weights = model.state_dict()
        state = FullyShardedDataParallel.optim_state_dict(model, optimizer)
    assert isinstance(weights["0.weight"], sharded_tensor.ShardedTensor)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "fsdp1")
    save_gathered(model, optimizer, folder / "fsdp1.pt")


def shapes(folder):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2))
    # The large ones cross the 4 MiB pieces in which Ballast reads, in the middle of a row.
    cuts = {
        "rows": (torch.randn(1501, 1499), [Shard(0), Shard(0)]),
        "columns": (torch.randn(1501, 1499), [Shard(1), Shard(1)]),
        "grid": (torch.randn(1501, 1499).bfloat16(), [Shard(0), Shard(1)]),
        "inner": (torch.randn(3, 701, 5, 103), [Shard(3), Shard(1)]),
        "middle": (torch.randn(3, 5, 7).half(), [Shard(1), Replicate()]),
        "thin": (torch.randn(1, 3), [Shard(0), Shard(1)]),
        "replicated": (torch.rand(5, 3) > 0.5, [Replicate(), Replicate()]),
        "no_rows": (torch.zeros(0, 3), [Shard(0), Shard(1)]),
    }
    plain = {
        "scalar": torch.tensor(7),
        "transposed": torch.randn(4, 6).t(),
        "float8": torch.rand(5).to(torch.float8_e4m3fn),
    }
    state = {name: distribute_tensor(whole, mesh, cut) for name, (whole, cut) in cuts.items()}
    dcp.save(state | plain, storage_writer=dcp.FileSystemWriter(folder / "shapes", thread_count=2))
    save_whole({name: whole for name, (whole, _) in cuts.items()} | plain, folder / "shapes.pt")


def run(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "rendezvous"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    for save in (fsdp2, fsdp1, shapes):
        save(folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), RANKS, start_method="fork")
