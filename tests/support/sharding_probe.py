"""sharding_probe.py fit|loop OPTIMIZER [NAME=VALUE]...: a transformer that clips its gradient.

OPTIMIZER is adamw, fused (AdamW too), sgd, muon, adafactor, or job for the spec's.

width=N, depth=N               its size
countdown=WORKER,POINTS,FILE   in fit, that worker counts down during step 3; see countdown.h
"""

import ctypes
import os
import sys

import simulated
import torch
from torch import nn
from torch.nn import functional

import ballast
from ballast import _process

VOCABULARY, LENGTH = 97, 4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attend = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.project, self.norm2 = nn.Linear(width, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        queries, keys, values = self.attend(self.norm1(x)).chunk(3, -1)
        x = x + self.project((queries @ keys.mT / x.shape[-1] ** 0.5).softmax(-1) @ values)
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        # As BERT's pooler: it is in the first bucket, and never gets a gradient.
        self.unused = nn.Linear(width, 2)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) * 0.1)) * 0.1


def tokens(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (count, LENGTH + 1), generator=generator)


def loss(model, batch):
    return functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def muon(model):
    matrices = [each for each in model.blocks.parameters() if each.dim() == 2]
    rest = [each for each in model.parameters() if all(each is not other for other in matrices)]
    return [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(rest, 0.01)]


OPTIMIZERS = {
    "adamw": lambda model: [torch.optim.AdamW(model.parameters(), 0.01)],
    "fused": lambda model: [torch.optim.AdamW(model.parameters(), 0.01, fused=True)],
    "sgd": lambda model: [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)],
    "muon": muon,
    "adafactor": lambda model: [torch.optim.Adafactor(model.parameters(), 0.01)],
}


def in_fit(make_model, make_optimizers, countdown):
    victim, points, file = countdown.split(",")
    plugin, begun = simulated.plugin(), set()
    if victim:
        _process.open_device = ctypes.cast(plugin.OpenCountdownCpu, ctypes.c_void_p).value

    def counting_loss(model, batch):
        step = ballast.context().step
        if victim == os.environ.get("BALLAST_WORKER_ID") and model.training and step not in begun:
            begun.add(step)
            plugin.StartCountdown(int(points) if step == 3 else -1, file.encode())
        return loss(model, batch)

    data = {"data": tokens(64), "eval_data": tokens(7, 1)}
    ballast.fit(model=make_model, loss=counting_loss, optimizer=make_optimizers, **data)


def in_loop(make_model, make_optimizers):
    run = ballast.init()
    model = make_model().to(run.device)
    optimizers = make_optimizers(model)
    run.track(model=model, optimizer=optimizers[0], others=optimizers[1:])
    for step in run.steps(tokens(64)):
        step.backward(lambda batch: loss(model, batch))
        step.log(norm=step.clip_grad_norm(0.1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step.should_evaluate:
            losses = run.predict(tokens(7, 1), lambda batch: loss(model, batch), ema=True)
            step.log(eval_ema_loss=sum(losses))


if __name__ == "__main__":
    form, name, *words = sys.argv[1:]
    options = dict(word.split("=", 1) for word in words)
    if "SIM_LEDGER" in os.environ:
        simulated.use_simulated_device()

    def make():
        return Transformer(int(options.get("width", 18)), int(options.get("depth", 2)))

    if form == "fit":
        in_fit(make, OPTIMIZERS.get(name), options.get("countdown", ",,"))
    else:
        in_loop(make, OPTIMIZERS[name])
