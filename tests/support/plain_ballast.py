"""What the own-loop calls mean, in plain PyTorch: one process, the whole batch, and float64.

It stands in for the `ballast` module under an example, and imports nothing of it.
"""

import torch
from torch import nn
from torch.utils.data import default_collate


def gather(tensor):
    return tensor


def init(**training):
    return Run(**training)


def _batch(data, indices):
    def widen(tensor):
        return tensor.double() if tensor.is_floating_point() else tensor

    batch = default_collate([data[i] for i in indices])
    return widen(batch) if torch.is_tensor(batch) else [widen(each) for each in batch]


class Step:
    def __init__(self, run, number, batch):
        self.run, self.number, self.batch = run, number, batch
        self.should_evaluate = (number + 1) % run.eval_every_steps == 0

    def backward(self, fn, name=""):
        loss = fn(self.batch)
        loss.backward()
        return loss.detach()

    def clip_grad_norm(self, max_norm):
        return nn.utils.clip_grad_norm_(self.run.modules.parameters(), max_norm)

    def log(self, **metrics):
        pass


class Run:
    device = torch.device("cpu")
    is_main = True

    def __init__(self, global_batch, steps, eval_every_steps):
        self.global_batch, self.total_steps = global_batch, steps
        self.eval_every_steps = eval_every_steps
        self.modules = nn.ModuleList()

    def track(self, **objects):
        self.modules.extend(
            each.double() for each in objects.values() if isinstance(each, nn.Module)
        )

    def steps(self, data):
        for number in range(self.total_steps):
            first = number * self.global_batch
            yield Step(self, number, _batch(data, range(first, first + self.global_batch)))

    def predict(self, data, fn):
        modes = [(layer, layer.training) for layer in self.modules.modules()]
        self.modules.eval()
        with torch.no_grad():
            output = fn(_batch(data, range(len(data))))
        for layer, training in modes:
            layer.training = training
        return [output]
