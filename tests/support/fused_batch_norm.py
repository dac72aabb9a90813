"""For simulated.py: the self-test's comparison of BatchNorm, and a penalty on its gradient."""

import copy

import torch
from torch import nn

import ballast
from ballast._selftest import batch_norm

print(batch_norm.compare())


def penalty(model, rows):
    rows = rows.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(rows).sum(), rows, create_graph=True)
    return gradient.square().sum()


run = ballast.init(replicas=3, global_batch=10, steps=1, loader_workers=0)
assert run.device.type == "sim"
data = torch.randn(10, 4)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
reference = copy.deepcopy(model)
(penalty(reference, data) / len(data)).backward()
run.track(model=model.to(run.device))
for step in run.steps(data):
    step.backward(lambda rows: ballast.Loss(penalty(model, rows)))
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-4, atol=1e-5)
