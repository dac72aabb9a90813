"""Times ballast.fit beside a plain PyTorch loop on one GPU, or on the CPU if there is none.

Both train a torchvision model under bfloat16 autocast with deterministic kernels, on a batch that
is already on the device. Ballast's replicas share BatchNorm statistics; the peer's passes do not.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time

import torch
import torchvision
from torch.nn import functional

import ballast

WARM_STEPS = 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="resnet50")
parser.add_argument("--size", type=int, default=224, help="of an image")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("shapes", nargs="*", default=["1x256", "2x256", "4x64"], help="REPLICASxBATCH")
arguments = parser.parse_args()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_model():
    return torchvision.models.get_model(arguments.model).to(memory_format=torch.channels_last)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, fused=True)


def ours(replicas, loss, stepped):
    ballast.fit(
        model=make_model,
        data=range(replicas),
        loss=lambda model, _: loss(model),
        optimizer=make_optimizer,
        on_step=stepped,
        precision="bfloat16",
        global_batch=replicas,
        replicas=replicas,
        steps=WARM_STEPS + arguments.steps,
    )


def peer(passes, loss, stepped):
    torch.backends.cudnn.deterministic = True
    model = make_model().to(device)
    optimizer = make_optimizer(model)
    for _ in range(WARM_STEPS + arguments.steps):
        optimizer.zero_grad()
        for _ in range(passes):
            with torch.autocast(device.type, torch.bfloat16):
                mean = loss(model) / passes
            mean.backward()
        optimizer.step()
        mean.item()  # It logs its loss, as Ballast does.
        stepped()


def samples_per_second(train, replicas, batch):
    images = torch.rand(batch, 3, arguments.size, arguments.size, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels, ends = torch.arange(batch, device=device) % 10, []
    train(
        replicas,
        lambda model: functional.cross_entropy(model(images), labels),
        lambda: ends.append(time.perf_counter()),
    )
    return [replicas * batch / (b - a) for a, b in itertools.pairwise(ends[WARM_STEPS - 1 :])]


def cell(rates):
    return f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"


with tempfile.TemporaryDirectory() as home:
    # Deterministic cuBLAS needs the second before CUDA starts.
    os.environ |= {"BALLAST_HOME": home, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    print(f"samples/s on {device}: Ballast, peer, ratio")
    for shape in arguments.shapes:
        theirs, mine = (samples_per_second(f, *map(int, shape.split("x"))) for f in (peer, ours))
        ratio = statistics.median(mine) / statistics.median(theirs)
        print(f"{shape}: {cell(mine)}, {cell(theirs)}, {ratio:.2f}", flush=True)
