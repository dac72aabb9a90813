"""Made-up pictures and a small backbone, for dcgan.py, simclr.py and finetune.py."""

import torch
from torch import nn

CLASSES = 4
FEATURES = 64


def pictures(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Discs, squares, crosses and rings, as 1 x 32 x 32 values from 0 to 1, and their labels."""
    x, y, size = torch.rand(3, count, 1, 1, generator=torch.Generator().manual_seed(seed))
    axis, radius = torch.arange(32), 6 + 4 * size
    across, down = (axis - 11 - 10 * x).abs(), (axis[:, None] - 11 - 10 * y).abs()
    disc = torch.hypot(across, down) - radius
    square = torch.maximum(across, down) - radius
    cross = torch.maximum(square, torch.minimum(across, down) - 2)
    ring = (disc + 1.5).abs() - 1.5
    labels = torch.arange(count) % CLASSES
    distance = torch.stack([disc, square, cross, ring])[labels, torch.arange(count)]
    return (0.5 - distance).clamp(0, 1)[:, None], labels


def make_backbone() -> nn.Sequential:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*block(1, 16), *block(16, 32), *block(32, FEATURES), *pool)
