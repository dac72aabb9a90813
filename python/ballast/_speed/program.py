"""A worker of either side. Both train on one batch that stays on the device, so neither loads."""

import argparse
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

import ballast
from ballast._speed import peer
from ballast._speed.compiling import require_compiled
from ballast._speed.models import Gpt2, ResNet50, make_model
from ballast._speed.time_slices import TimeSliceClient


class Stopwatch:
    """On a GPU it reads the device's clock, so that starting it does not make the host wait."""

    def __init__(self, gpu: bool) -> None:
        self._start = torch.cuda.Event(enable_timing=True) if gpu else None
        if self._start is not None:
            self._start.record()
        self._began = time.perf_counter()

    def read(self) -> float:
        if self._start is None:
            return time.perf_counter() - self._began
        end = torch.cuda.Event(enable_timing=True)
        end.record()
        end.synchronize()
        return float(self._start.elapsed_time(end)) / 1000


def take_turns(args: argparse.Namespace) -> Iterator[None]:
    """Yields for each step that may be taken."""
    slicer, first = TimeSliceClient(args.address), True
    while True:
        steps = slicer.wait()
        yield
        if args.compiled:
            require_compiled()
        stopwatch = Stopwatch(args.gpu)
        for _ in range(steps):
            yield
        seconds = stopwatch.read()
        if first and args.gpu:  # Trying cuDNN's algorithms leaves memory that the other side needs.
            torch.cuda.empty_cache()
        first = False
        slicer.answer(seconds)


def paced_optimizer(model: ResNet50 | Gpt2, args: argparse.Namespace) -> torch.optim.Optimizer:
    """By a hook, which is the same on both sides. `on_step` would add an exchange to Ballast's."""
    optimizer, pace = model.make_optimizer(), take_turns(args)
    next(pace)
    optimizer.register_step_post_hook(lambda *_: next(pace))
    return optimizer


def train_with_ballast(args: argparse.Namespace) -> None:
    model: ResNet50 | Gpt2
    batch: list[torch.Tensor] = []

    def make() -> Any:
        nonlocal model
        model = make_model(args.model, small=not args.gpu)
        batch.extend(each.to(ballast.context().device) for each in model.make_batch(args.batch))
        return torch.compile(model) if args.compiled else model

    ballast.fit(
        model=make,
        data=range(1 << 20),
        loss=lambda made, _: made(*batch),
        optimizer=lambda _: paced_optimizer(model, args),
        precision="bfloat16" if args.gpu else "float32",
    )


def train_with_ddp(args: argparse.Namespace) -> None:
    device = peer.join(args.gpu)
    model = make_model(args.model, small=not args.gpu).to(device)
    batch = [each.to(device) for each in model.make_batch(args.batch)]
    wrapped = peer.wrap(model, sync_batch_norm=True, compiled=args.compiled)
    optimizer = paced_optimizer(model, args)
    while True:
        with torch.autocast("cuda", torch.bfloat16) if args.gpu else contextlib.nullcontext():
            loss = wrapped(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["ballast", "peer"])
    parser.add_argument("address", help="of the socket that grants the time slices")
    parser.add_argument("model", choices=["resnet50", "gpt2"])
    parser.add_argument("batch", type=int, help="for this worker")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--gpu", action="store_true", help="otherwise a small model on the CPU")
    arguments = parser.parse_args()
    (train_with_ballast if arguments.side == "ballast" else train_with_ddp)(arguments)
