"""A program that compares Ballast's BatchNorm, on this machine's device, with plain PyTorch's.

The reference sees the joined batch, in float64 on the CPU. The inputs, and the factors that make a
loss of the outputs, are parameters, so their gradients show every input gradient and every output.
"""

import copy
import itertools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import ballast

CHANNELS = 16
LAYOUTS = {"1-D": (), "2-D contiguous": (3, 2), "2-D channels-last": (3, 2)}
STEPS = ("uneven shares", "an empty selection", "a short step")
# As a fraction of a tensor's largest value. An activation in bfloat16 is rounded by up to 0.4%, a
# few times over. The running statistics are float32 in both.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


def deal(replicas: int) -> list[list[list[int]]]:
    """The rows of each replica in each step. In the last, replicas have two, one or none."""
    full = [4] + [3] * (replicas - 1)
    short = [2 - replica % 3 for replica in range(replicas)]
    rows = itertools.count()
    return [[list(itertools.islice(rows, n)) for n in counts] for counts in (full, full, short)]


class Case(nn.Module):
    def __init__(self, rows: int, layout: str, affine: bool, running: bool) -> None:
        super().__init__()
        shape = (rows, CHANNELS, *LAYOUTS[layout])
        self.channels_last = layout.endswith("channels-last")
        # A large eps keeps a batch of few rows well conditioned, and shows where it is left out.
        self.norm = (nn.BatchNorm2d if LAYOUTS[layout] else nn.BatchNorm1d)(
            CHANNELS, eps=0.25, momentum=0.5, affine=affine, track_running_stats=running
        )
        for parameter in self.norm.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        # Each row has a mean of its own, so that no replica's statistics are near the batch's.
        noise = torch.randn(shape) + torch.randn(shape[:2] + (1,) * len(shape[2:]))
        # Both hold only what bfloat16 can. The factors follow the inputs, or two of the three
        # terms of the input's gradient would be near zero.
        self.inputs = nn.Parameter((2 + noise).bfloat16().float())
        self.outputs = nn.Parameter((1 + noise / 2 + torch.randn(shape)).bfloat16().float())

    def forward(self, rows: Tensor) -> Tensor:
        x = self.inputs[rows]
        if torch.is_autocast_enabled(x.device.type):  # As a convolution would hand it on.
            x = x.bfloat16()
        if self.channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
        y: Tensor = self.norm(x)
        if y.dtype != x.dtype:
            raise ballast.PermanentError(f"BatchNorm made {y.dtype} of {x.dtype}")
        return (y * self.outputs[rows]).sum()


def observed(model: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    for name, parameter in model.named_parameters():
        yield name if name.endswith("outputs") else f"{name}.grad", parameter.grad
    yield from model.named_buffers()


def errors(replicas: int, precision: str) -> Iterator[tuple[str, float]]:
    """Each tensor's name and its error, after each step."""
    shares = deal(replicas)
    count = sum(len(share) for step in shares for share in step)
    run = ballast.init(
        replicas=replicas, global_batch=3 * replicas + 1, steps=len(STEPS), precision=precision
    )
    if torch.cuda.is_available() and run.device.type != "cuda":
        raise ballast.Error(f"there is a GPU, but Ballast chose {run.device}")
    model = nn.ModuleDict(
        {
            f"{layout}, affine={affine}, running={running}": Case(count, layout, affine, running)
            for layout, affine, running in itertools.product(LAYOUTS, (True, False), (True, False))
        }
    )
    reference = copy.deepcopy(model).double()
    run.track(model=model.to(run.device))
    unselected = torch.tensor(shares[1][0])

    def total(cases: nn.ModuleDict, rows: Tensor) -> Tensor:
        selected = rows[(rows[:, None] != unselected.to(rows.device)).all(1)]
        return torch.stack([case(selected) for case in cases.values()]).sum()

    stream = ballast.Stream(lambda replica, _: [row for step in shares for row in step[replica]])
    for step in run.steps(stream):
        step.backward(lambda rows: ballast.Loss(total(model, rows)))
        joined = torch.tensor([row for share in shares[step.number] for row in share])
        (total(reference, joined) / len(joined)).backward()
        for (name, got), (_, wanted) in zip(observed(model), observed(reference), strict=True):
            assert wanted is not None
            # A step that was not finite leaves no gradients.
            difference = torch.inf if got is None else (got.cpu() - wanted).abs().max()
            yield f"{name} with {STEPS[step.number]}", float(difference / wanted.abs().max())
        model.zero_grad()
        reference.zero_grad()


def compare() -> str:
    gpu = torch.cuda.is_available()
    precisions = ["float32"] if gpu and torch.cuda.get_device_capability()[0] < 8 else [*TOLERANCES]
    largest, wrong = dict.fromkeys(precisions, 0.0), []
    # More than 8 replicas merge their statistics in a tree.
    for precision, replicas in itertools.product(precisions, (3, 11)):
        for name, error in errors(replicas, precision):
            largest[precision] = max(largest[precision], error)
            if not error <= TOLERANCES["float32" if "running_" in name else precision]:
                wrong.append(f"{precision}, {replicas} replicas, {name}: off by {error:.2g}")
    if wrong:
        raise ballast.Error("\n".join([f"{len(wrong)} tensors differ, such as", *wrong[:12]]))
    within = " and ".join(f"{error:.0e} in {name}" for name, error in largest.items())
    return f"within {within} of PyTorch's on the joined batch"


if __name__ == "__main__":
    try:
        print(compare())
    except ballast.Error as error:
        sys.exit(str(error))
