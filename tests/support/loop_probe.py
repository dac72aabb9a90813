"""loop_probe.py [NAME=VALUE]...: a loop with two optimizers and every kind of state.

countdown=WORKER,POINTS,FILE   that worker counts down from the top of step 3; see countdown.h
"""

import ctypes
import os
import random
import sys

import numpy as np
import simulated
import torch
import zoo
from torch import nn

import ballast
from ballast import _process

options = dict(word.split("=", 1) for word in sys.argv[1:])
victim, points, file = options.get("countdown", ",,").split(",")
plugin = simulated.plugin()
if "SIM_LEDGER" in os.environ:
    simulated.use_simulated_device()
elif victim:
    _process.open_device = ctypes.cast(plugin.OpenCountdownCpu, ctypes.c_void_p).value

run = ballast.init(loader_workers=0)
model = nn.Sequential(zoo.linear(), nn.BatchNorm1d(8), nn.Dropout(0.1), zoo.linear()).to(run.device)
critic = zoo.head(nn.BatchNorm1d(8)).to(run.device)
teacher = zoo.linear().requires_grad_(False).to(run.device)
model[0].requires_grad_(False)
model[1].eval()
optimizer = torch.optim.AdamW(model[1:].parameters())
critics = torch.optim.SGD(critic.parameters(), 0.02, momentum=0.5)
scheduler = torch.optim.lr_scheduler.StepLR(critics, 2, 0.9)
drift = torch.zeros(())
state = {"begun": 0, "losses": [], "nested": [{"drift": drift}]}
run.track(model=model, critic=critic, teacher=teacher, optimizer=optimizer, critics=critics)
run.track(scheduler=scheduler, state=state)


def match(batch):
    outputs = model(batch["x"] + 0.01 * random.random())
    everyone = ballast.gather(outputs)
    return (critic(outputs) + everyone.mean(0) @ (everyone - teacher(everyone)).T).square().mean()


for step in run.steps(zoo.rows(50)):
    counts = step.number == 3 and victim == os.environ.get("BALLAST_WORKER_ID")
    plugin.StartCountdown(int(points) if counts else -1, file.encode())
    state["begun"] += 1
    drift += 0.01
    if getattr(teacher, "length", 0) != 2:  # A cache, which a new worker must make again.
        teacher.length, teacher.ramp = 2, torch.arange(2)
    if step.number == 1:
        model[0].requires_grad_(True)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        model[1].train()
        model[2].p = 0.3
    plugin.CountDown(b"before the first call")
    step.backward(lambda batch: zoo.loss(critic, batch) * (1 + np.random.rand()), name="critic")
    plugin.CountDown(b"before the first update")
    critics.step()
    critics.zero_grad()
    scheduler.step()
    plugin.CountDown(b"before the second call")
    # It also leaves a gradient on the critic, which the next step adds to.
    state["losses"] = [*state["losses"][-2:], step.backward(match).item()]
    plugin.CountDown(b"before the second update")
    step.clip_grad_norm(1 + random.random() + np.random.rand() + state["begun"] / 100)
    optimizer.step()
    optimizer.zero_grad()
    teacher.weight.lerp_(
        model[0].weight.detach(), (drift * torch.rand(()) * teacher.ramp[1]).item()
    )
    if step.should_evaluate:
        plugin.CountDown(b"before predicting")
        outputs = run.predict(zoo.rows(11, 1), lambda batch: critic(model(batch["x"])))
        step.log(eval_loss=torch.cat(outputs).square().mean())
    step.log(recent=sum(state["losses"]))
    plugin.CountDown(b"before the step ends")
if run.is_main:
    print("began", state["begun"], "steps")
