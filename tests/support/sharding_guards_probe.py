"""sharding_guards_probe.py FOLDER [OPTION...]: a loop that does all that sharding must get right.

Each worker writes what it saw to FOLDER/PID.json.
"""

import json
import math
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import ballast

folder, options = Path(sys.argv[1]), sys.argv[2:]
seen, refusals = [], {}


def attempt(name, action):
    try:
        action()
    except ballast.PermanentError as error:
        refusals[name] = str(error)


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        if "raise" in options and ballast.context().step == 1 and self is second:
            raise ArithmeticError
        return loss


run = ballast.init(global_batch=4, replicas=2, steps=4, ema_decay=0.5, loader_workers=0)
model = nn.Sequential(nn.Linear(40, 33), nn.BatchNorm1d(33), nn.Linear(33, 29), nn.Linear(29, 3))
model.scale = nn.Parameter(torch.ones(3, dtype=torch.float64))
model.unused = nn.Parameter(torch.ones(3))
parameters = list(model.parameters())
# A rate that is a number would be compiled anew at each step.
first = torch.optim.AdamW(parameters[::2], torch.tensor(0.1) if "compile" in options else 0.1)
# Once there is a plain SGD, the hooks of a subclass run around super().step() too.
torch.optim.SGD(parameters)
second = Subclass(parameters[1::2], 0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(first, 1, 0.9)
run.track(model=model, first=first, second=second, scheduler=scheduler)
data = torch.randn(16, 40)
compiled = torch.compile(backend="aot_eager")
update = compiled(first.step) if "compile" in options else first.step
clip = compiled(clip_grad_norm_) if "compile-clip" in options else clip_grad_norm_
out_of_memory = [RuntimeError("CUDA error: out of memory")] * ("out-of-memory" in options)


def loss(batch):
    if out_of_memory and ballast.context().step == 2:
        raise out_of_memory.pop()
    return (model(batch) * model.scale).square().mean()


def closure():
    value = step.backward(loss)
    seen.append(clip(parameters, 0.5).item())
    return value


def note_weights(*_):
    seen.append(sum(each.double().sum().item() for each in parameters))


for step in run.steps(data):
    # Each comes after Ballast's own hooks.
    with (
        second.register_step_pre_hook(lambda *_: seen.append(clip(parameters, 0.2).item())),
        second.register_step_post_hook(note_weights),
        first.register_step_post_hook(note_weights),
    ):
        if step.number == 0:
            closure()
            update()
        elif step.number == 1:
            update(closure=closure)
        else:
            update(closure)
        gradients = [each.grad for each in parameters if each.grad is not None]
        for order in (0, 1, 1.5, 2, math.inf, -math.inf):
            for foreach in (None, False, True):
                seen.append(get_total_norm(gradients, order, True, foreach).item())
        seen.append(get_total_norm(gradients[1]).item())
        clip_grads_with_norm_(parameters, 0.3, get_total_norm(gradients[::-1]))
        if run.is_main:
            get_total_norm(parameters)
        try:
            second.step()
        except ArithmeticError:
            (folder / "raised").touch()
    scheduler.step()
    attempt("state_dict", first.state_dict)
    attempt("read", lambda: [each.grad.norm() for each in parameters if each.grad is not None])
    if step.number < 3:
        model.zero_grad()

for ema in (True, False):
    seen.append(torch.cat(run.predict(data, model, ema=ema)).tolist())
attempt("state_dict afterwards", second.state_dict)
attempt("clip afterwards", lambda: clip_grad_norm_(parameters, 1))
attempt("step afterwards", second.step)
(folder / f"{os.getpid()}.json").write_text(json.dumps({"seen": seen, "refusals": refusals}))
