"""A small diffusion model with a moving average, which learns to draw points on a spiral.

ballast run --workers 1:4 -- python examples/diffusion.py
"""

import torch
from torch import nn

import ballast

LEVELS = 100


class Denoiser(nn.Module):
    signal: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.level = nn.Embedding(LEVELS, 128)
        self.point = nn.Linear(2, 128)
        self.body = nn.Sequential(nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 2))
        self.register_buffer("signal", (1 - torch.linspace(1e-4, 0.1, LEVELS)).cumprod(0))

    def forward(self, points: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
        noise: torch.Tensor = self.body(self.point(points) + self.level(levels))
        return noise


def loss(model: Denoiser, points: torch.Tensor) -> torch.Tensor:
    # These draws are seeded by the step and the replica.
    levels = torch.randint(LEVELS, (len(points),), device=points.device)
    noise = torch.randn_like(points)
    signal = model.signal[levels, None]
    noisy = signal.sqrt() * points + (1 - signal).sqrt() * noise
    return nn.functional.mse_loss(model(noisy, levels), noise)


def spiral(count: int) -> torch.Tensor:
    angle = torch.linspace(0, 4 * torch.pi, count)
    return torch.stack([angle.cos(), angle.sin()], 1) * angle[:, None] / 6


def show(metrics: dict[str, float]) -> None:
    if ballast.context().is_main:
        print(f"step {ballast.context().step}: averaged loss {metrics['eval_ema_loss']:.4f}")


ballast.fit(
    model=Denoiser,
    data=spiral(10_000),
    eval_data=spiral(500),
    loss=loss,
    optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=2e-3),
    on_eval=show,
    global_batch=256,
    steps=3000,
    ema_decay=0.99,
    eval_every_steps=500,
)
