"""The command of the self-test's jobs: ordinary uses of ballast.fit, on data that it makes up."""

import argparse
import os
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import TensorDataset

import ballast

WORDS, WIDTH, HEADS, LENGTH = 32, 64, 2, 128
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def classify(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def cnn() -> dict[str, Any]:
    def make() -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs in [(3, 8), (8, 16)]:
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(16 * 4 * 4, 3))

    images = torch.randn(256, 3, 16, 16)
    return {
        "model": make,
        "data": TensorDataset(images, images.mean((2, 3)).argmax(1)),
        "optimizer": {"kind": "sgd", "lr": 0.01, "momentum": 0.9},
    }


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(FUSED):
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        mixed: torch.Tensor = self.mix(x)
        return x + mixed


def transformer() -> dict[str, Any]:
    def make() -> nn.Module:
        return nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), nn.Linear(WIDTH, WORDS))

    text = torch.randint(3, (256, LENGTH + 1)).cumsum(1) % WORDS
    return {
        "model": make,
        "data": TensorDataset(text[:, :-1], text[:, 1:]),
        "optimizer": lambda model: torch.optim.AdamW(model.parameters()),
    }


def mlp(width: int, depth: int, memory_limit: int | None) -> dict[str, Any]:
    def make() -> nn.Module:
        if memory_limit:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(memory_limit / total)
        layers: list[nn.Module] = [nn.Linear(8, width)]
        for _ in range(depth):
            layers += [nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(width, 8))

    rows = torch.randn(256, 8)
    return {
        "model": make,
        "data": TensorDataset(rows, rows.argmax(1)),
        "optimizer": {"kind": "adamw", "lr": 1e-4},
    }


def with_faults(flip: int | None, wrong: int | None) -> Any:
    """As a GPU might: one worker has a bit flipped in step 4, and one is wrong from step 13 on."""
    worker = int(os.environ.get("BALLAST_WORKER_ID", -1))

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        nonlocal flip
        done = ballast.context().step
        if worker == flip and done == 3:
            flip = None
            next(model.parameters()).data.view(torch.int32).view(-1)[0] ^= 1
        return classify(model, batch) * (1.001 if worker == wrong and done >= 12 else 1)

    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["cnn", "transformer", "mlp"])
    parser.add_argument("--width", type=int)
    parser.add_argument("--depth", type=int)
    parser.add_argument("--memory-limit", type=int, help="in bytes, for PyTorch's GPU allocator")
    parser.add_argument("--rest", type=float, default=0, help="seconds after each step")
    parser.add_argument("--flip", type=int, help="a worker's id")
    parser.add_argument("--wrong", type=int, help="a worker's id")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.model == "mlp":
        task = mlp(args.width, args.depth, args.memory_limit)
    else:
        task = cnn() if args.model == "cnn" else transformer()
    loss = with_faults(args.flip, args.wrong)
    ballast.fit(loss=loss, on_step=lambda: time.sleep(args.rest), **task)


if __name__ == "__main__":
    main()
