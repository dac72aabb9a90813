"""fit_probe.py [NAME[=VALUE]]...: a ballast.fit program that tests can steer.

With `everything` it has all of the zoo's features and no randomness. Otherwise it draws from every
generator in every place, and has every kind of state.
"""

import collections
import os
import random
import sys

import numpy as np
import simulated
import torch
import zoo
from torch import nn

import ballast

options = dict([*word.split("=", 1), ""][:2] for word in sys.argv[1:])

if "SIM_LEDGER" in os.environ:
    simulated.use_simulated_device()


class Noisy(list):
    def __getitem__(self, index):
        if "bad-sample" in options:
            raise KeyError("no such sample")
        row = super().__getitem__(index)
        noise = torch.rand(()) + random.random() + np.random.rand() + ballast.context().epoch
        return row | {"x": row["x"] + 0.01 * noise}


class Ledger:
    def __init__(self):
        self.state = {"seen": collections.defaultdict(int), "total": torch.zeros(2), 7: (1.5, None)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def make_model():
    if "everything" in options:
        return zoo.make(*zoo.FEATURES)
    width = int(options.get("width", zoo.WIDTH))
    layers = [nn.Linear(zoo.WIDTH, width)]
    for _ in range(int(options.get("depth", 2))):
        layers += [nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.ReLU()]
    model = nn.Sequential(
        *layers, nn.Linear(width, zoo.WIDTH), zoo.Counting(), nn.Linear(zoo.WIDTH, 1)
    )
    if "compiled" in options:
        for i, layer in enumerate(model):
            model[i] = torch.compile(layer, backend="aot_eager")
    if "stray" in options:
        model.extras = [nn.Linear(2, 2)]
    return model


def divide_by_zero():
    return 1 // 0


def noisy_loss(model, batch):
    before = np.random.rand() + random.random()
    loss = zoo.loss(model, batch)
    if "raise" in options and ballast.context().step == 2:
        divide_by_zero()
    if "put" in options:
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    return loss * (before + np.random.rand() + random.random())


def mixup(samples):
    batch = torch.utils.data.default_collate(samples)
    return batch | {"x": batch["x"].lerp(batch["x"].flip(0), np.random.beta(0.2, 2))}


def on_step(metrics):
    context = ballast.context()
    ledger.state["seen"][context.step % 3] += 1
    ledger.state["total"] += metrics["loss"]
    # It would differ if a restore had turned the integer keys into text.
    context.model[0].bias.data += 1e-3 * ledger.state["seen"][0] * ledger.state[7][0]
    if context.step == int(options.get("stop", -1)) and context.is_main:
        context.stop()


ledger = Ledger()
if "everything" in options:
    result = ballast.fit(model=make_model, data=zoo.rows(50), loss=zoo.loss, optimizer=zoo.adam)
else:
    result = ballast.fit(
        model=make_model,
        data=Noisy(zoo.rows(50, seed=os.getpid() if "own-data" in options else 0)),
        eval_data={"near": zoo.rows(21, 1), "far": zoo.rows(1, 2)},
        collate=mixup,
        loss=noisy_loss,
        optimizer=lambda model: torch.optim.NAdam(
            model.parameters(), eps=float(options.get("eps", 1e-8))
        ),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 9], 0.5),
        scheduler_interval="step",
        on_step=on_step,
        state={"ledger": ledger},
        ema_decay=0.9,
    )
if result.is_main:
    print("finished at step", result.step)
