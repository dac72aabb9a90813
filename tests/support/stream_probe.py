"""stream_probe.py FOLDER KIND fit|loop: trains on a stream, and records which ids each step had."""

import sys
from pathlib import Path

import streams
import torch
from torch import nn

import ballast

folder, kind, front_end = sys.argv[1:]
data = streams.KINDS[kind](Path(folder))


def network():
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def collate(samples):
    first = [streams.ids_of([each])[0] for each in samples]
    return torch.tensor(
        [[n, float(each.get("noise", 0))] for n, each in zip(first, samples, strict=True)]
    )


def loss(model, batch):
    # The gather makes this the same on each replica, and it follows the order too.
    ids = ballast.gather(batch[:, 0]).double()
    marks = {"ids": (ids * torch.arange(1, len(ids) + 1)).sum() * len(batch)}
    return ballast.Loss(model(batch).square().sum(), metrics=marks)


if front_end == "fit":
    ballast.fit(model=network, data=data, collate=collate, loss=loss, optimizer={"kind": "adam"})
else:
    run = ballast.init()
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(data, collate=collate):
        step.backward(lambda batch: loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
