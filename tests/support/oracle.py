"""Plain single-process PyTorch on the whole batch. It shares no code with the engine."""

import copy
import fnmatch
import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(784, 512), nn.Linear(512, 512), nn.Linear(512, 10)

    def forward(self, x):
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.conv2, self.bn2 = nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64)
        self.fc1, self.fc2 = nn.Linear(64 * 7 * 7, 128), nn.Linear(128, 10)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 2)
        x = functional.max_pool2d(self.bn2(self.conv2(x)).relu(), 2)
        return self.fc2(self.fc1(x.flatten(1)).relu())


def classifier_loss(images, labels):
    pixels = (torch.from_numpy(images).float() / 255).unsqueeze(1).double()
    targets = torch.from_numpy(labels).long()

    def loss(model, ids):
        ids = ids % len(targets)
        return functional.cross_entropy(model(pixels[ids]), targets[ids], reduction="sum"), len(ids)

    return loss


class Probe(nn.Module):
    """The model of probe_task.cc, for 100 samples."""

    def __init__(self, *options):
        super().__init__()
        self.options = options
        self.fc0, self.bn0 = nn.Linear(6, 8), nn.BatchNorm1d(8)
        self.fc1, self.bn1 = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.out = nn.Linear(8, 3)
        if "tied" in options:
            self.tied = self.out.weight
        if "detections" in options:
            self.head = nn.BatchNorm1d(8)
        if "unused" in options:
            self.never, self.rare = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))

    def loss(self, ids):
        ids, columns = ids % 100, torch.arange(1, 7)
        place = ids % 8
        x = ((ids[:, None] * (columns * 7 + 3) + columns) % 61 - 30).double() / 16
        x = self.bn1(self.fc1(self.bn0(self.fc0(x)).tanh())).tanh()
        if "twice" in self.options:
            x = self.fc1(x).tanh()
        if "instance-norm" in self.options:
            x = functional.instance_norm(x.view(len(x), 2, -1)).flatten(1)
        logits = self.out(x)
        if "unused" in self.options and (place == 0).any():
            logits = logits + (place == 0)[:, None] * self.rare
        losses = functional.cross_entropy(logits, ids % 3, reduction="none")
        if "tokens" in self.options:
            tokens = torch.tensor([1, 3, 50, 200, 0, 0, 7, 2])[place]
            return (losses * tokens).sum(), tokens.sum().item()
        if "detections" in self.options:
            return losses.sum() + self.head(x[place < 3]).sin().sum(), len(ids)
        return losses.sum(), len(ids)


def make_optimizer(model, settings):
    settings = dict(settings)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    make, rest, groups = kind[settings.pop("kind")], dict(model.named_parameters()), []
    for group in settings.pop("groups", []):
        names = [n for n in rest if any(fnmatch.fnmatch(n, p) for p in group["match"])]
        options = {key: value for key, value in group.items() if key != "match"}
        groups.append({"params": [rest.pop(name) for name in names], **options})
    return make([*groups, {"params": list(rest.values())}], **settings)


def lr_factor(schedule, step, steps):
    warmup, final = schedule.get("warmup_steps", 0), schedule.get("final_factor", 0)
    if step < warmup:
        return (step + 1) / warmup
    through = (step - warmup) / (steps - warmup)
    match schedule.get("kind"):
        case "linear":
            return 1 + (final - 1) * through
        case "cosine":
            return final + (1 - final) * (1 + math.cos(math.pi * through)) / 2
        case "step":
            return schedule["gamma"] ** (step // schedule["step_size"])
    return 1


def train(model, loss, training):
    """Trains in float64 with the samples in order. Returns the tensors and each step's loss."""
    batch, steps = training["global_batch"], training["steps"]
    optimizer = make_optimizer(model, training["optimizer"])
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: lr_factor(training.get("schedule", {}), step, steps)
    )
    average, losses = copy.deepcopy(model.state_dict()), []
    for step in range(steps):
        shares = torch.arange(step * batch, (step + 1) * batch).tensor_split(training["replicas"])
        passes = zip(
            *(s.tensor_split(training.get("accumulation", 1)) for s in shares), strict=True
        )
        totals, weights = zip(*(loss(model, torch.cat(parts)) for parts in passes), strict=True)
        mean = sum(totals) / sum(weights)
        optimizer.zero_grad()
        mean.backward()
        if "clip_grad_norm" in training:
            nn.utils.clip_grad_norm_(model.parameters(), training["clip_grad_norm"])
        optimizer.step()
        scheduler.step()
        losses.append(mean.item())
        for name, value in model.state_dict().items():
            decay = training.get("ema_decay", 0) if value.is_floating_point() else 0
            average[name] = decay * average[name] + (1 - decay) * value

    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    if "ema_decay" in training:
        tensors |= {f"ema/{name}": value for name, value in average.items()}
    for name, parameter in model.named_parameters():
        tensors |= {f"optimizer/{name}/{k}": v for k, v in optimizer.state[parameter].items()}
    return tensors, losses


def read_checkpoint(uri):
    """Every tensor of a checkpoint whose tensors are each one chunk, read by safetensors."""
    return {k: v for file in Path(uri).glob("*.safetensors") for k, v in load_file(file).items()}
