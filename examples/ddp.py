"""A plain DDP script that knows nothing of Ballast. Either of these runs it:

torchrun --nproc-per-node 2 examples/ddp.py
ballast run --workers 2 --set launch=torchrun -- python examples/ddp.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--out", type=Path, default=os.environ.get("BALLAST_CHECKPOINT_DIR", "."))
args = parser.parse_args()

gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
if gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpu else "gloo")

torch.manual_seed(0)
inputs = torch.randn(1024, 8)
data = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
sampler: torch.utils.data.DistributedSampler[int] = torch.utils.data.DistributedSampler(data)
loader = torch.utils.data.DataLoader(data, 32, sampler=sampler)
net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)

first_epoch, last = 0, args.out / "last.pt"
if last.exists():
    saved = torch.load(last, map_location=device)
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"] + 1
model = nn.parallel.DistributedDataParallel(net)

for epoch in range(first_epoch, args.epochs):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, last.with_suffix(".part"))
        last.with_suffix(".part").replace(last)
        print(f"epoch {epoch} on {dist.get_world_size()} processes: loss {loss.item():.4f}")
dist.destroy_process_group()
