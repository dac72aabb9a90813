"""Trains a new head on a frozen backbone, then unfreezes the backbone and trains both.

ballast run --workers 1:4 -- python examples/finetune.py [--backbone CHECKPOINT]
"""

import argparse

import torch
import torch.nn.functional as F
from shapes import CLASSES, FEATURES, make_backbone, pictures
from torch import nn
from torch.utils.data import TensorDataset

import ballast

parser = argparse.ArgumentParser()
parser.add_argument("--backbone", help="a checkpoint of simclr.py; without one, random weights")
parser.add_argument("--unfreeze-at", type=int, default=100, metavar="STEP")
args = parser.parse_args()

run = ballast.init(global_batch=64, steps=300, eval_every_steps=50)
train_set, test_set = TensorDataset(*pictures(1024, seed=2)), TensorDataset(*pictures(256, seed=3))

backbone, head = make_backbone(), nn.Linear(FEATURES, CLASSES)
if args.backbone:
    ballast.load(backbone, args.backbone)
model = nn.Sequential(backbone, head).to(run.device)
# Evaluation mode freezes BatchNorm's statistics too.
backbone.requires_grad_(False).eval()
optimizer = torch.optim.AdamW(head.parameters(), lr=1e-2)
run.track(model=model, optimizer=optimizer)

for step in run.steps(train_set):
    # Flags, modes and groups are part of the state, so a worker that starts later has them too.
    if step.number == args.unfreeze_at:
        backbone.requires_grad_(True).train()
        optimizer.add_param_group({"params": backbone.parameters(), "lr": 1e-3})

    step.backward(lambda batch: F.cross_entropy(model(batch[0]), batch[1]))
    optimizer.step()
    optimizer.zero_grad()

    if step.should_evaluate:
        right = run.predict(test_set, lambda batch: model(batch[0]).argmax(1) == batch[1])
        step.log(eval_accuracy=torch.cat(right).float().mean())
