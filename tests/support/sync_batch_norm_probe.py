"""sync_batch_norm_probe.py STORE RANK: one of two ranks, with uneven shares of a batch."""

import copy
import sys

import torch
import torch.distributed as dist
from torch.testing import assert_close

from ballast._speed.sync_batch_norm import synchronise

store, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
mine = (slice(0, 2), slice(2, 7))[rank]
torch.manual_seed(0)
plain = torch.nn.BatchNorm2d(12, eps=0.1)
for parameter in plain.parameters():
    torch.nn.init.uniform_(parameter, 0.5, 1.5)
synchronised = synchronise(copy.deepcopy(plain))

for layout in (torch.channels_last, torch.contiguous_format):
    batch = (torch.randn(7, 12, 3, 4) + torch.randn(7, 12, 1, 1)).contiguous(memory_format=layout)
    dy = 1 + torch.randn(batch.shape) + batch
    joined, x = batch.clone().requires_grad_(), batch[mine].clone().requires_grad_()
    expected, y = plain(joined), synchronised(x)
    wanted = torch.autograd.grad(expected, [joined, *plain.parameters()], dy)
    dx, *sums = torch.autograd.grad(y, [x, *synchronised.parameters()], dy[mine])
    for each in sums:
        dist.all_reduce(each)
    assert_close([y, dx], [expected[mine], wanted[0][mine]], check_stride=True)
    assert_close(sums, wanted[1:])
    assert_close(synchronised.state_dict(), plain.state_dict())
dist.destroy_process_group()
