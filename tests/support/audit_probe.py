"""An own loop into which a test puts hardware faults and bad batches. Each says when it fires."""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn

import ballast

parser = argparse.ArgumentParser()
parser.add_argument("--flip", action="append", default=[], help="WHAT:STEP:WORKER")
parser.add_argument("--wrong", help="SLOT:STEP, from which that slot's gradients are wrong")
parser.add_argument("--noisy", action="store_true", help="and differently each time")
parser.add_argument("--poison", type=int, help="the step whose targets are far off")
parser.add_argument("--nan", type=int, help="the sample that is not finite")
parser.add_argument("--no-batch-norm", action="store_true")
args = parser.parse_args()

run = ballast.init(loader_workers=0)
norm = nn.Identity() if args.no_batch_norm else nn.BatchNorm1d(8)
model = nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
run.track(model=model, optimizer=optimizer)
inputs = torch.randn(4096, 4)
data = torch.utils.data.TensorDataset(inputs.clone(), inputs.sum(1, keepdim=True) / 2)
if args.nan is not None:
    data.tensors[1][args.nan] = torch.nan
flips = set(args.flip)


def flip(what, tensor):
    fault = f"{what}:{step.number + 1}:{os.environ.get('BALLAST_WORKER_ID')}"
    if fault in flips:
        flips.remove(fault)
        tensor.data.view(-1).view(torch.int32)[3] ^= 1 << 22
        print("fired", fault)
    return tensor


def on_gradient(gradient):
    slot, _, first = (args.wrong or ":0").partition(":")
    if os.environ.get("BALLAST_SLOT") == slot and step.number + 1 >= int(first):
        print("fired", args.wrong)
        return gradient * (1.001 + args.noisy * os.urandom(1)[0] / 1000)
    return flip("replica", gradient.clone())


def loss(batch):
    flip("in-pass", model[0].weight)
    targets = batch[1] + 1e4 * (step.number + 1 == args.poison)
    return F.mse_loss(model(batch[0]), targets)


model[0].weight.register_hook(on_gradient)
for step in run.steps(data):
    step.backward(loss)
    if step.skipped:
        print("skipped", step.number + 1)
    else:
        flip("gradient", model[0].weight.grad)
    optimizer.step()
    optimizer.zero_grad()
    flip("parameter", model[0].weight)
    if not args.no_batch_norm:
        flip("buffer", norm.running_mean)
    if model[0].weight in optimizer.state:
        flip("momentum", optimizer.state[model[0].weight]["momentum_buffer"])
print("the rest of the program")
