"""A DCGAN that learns to draw shapes: two networks, two optimizers and two updates in each step.

ballast run --workers 1:4 -- python examples/dcgan.py
"""

import torch
import torch.nn.functional as F
from shapes import pictures
from torch import nn

import ballast

LATENT = 32
Pair = tuple[torch.Tensor, torch.Tensor]


class WithNoise(torch.utils.data.Dataset[Pair]):
    """Gives each picture a new latent vector. Both of a step's losses then see the same fakes."""

    def __init__(self, images: torch.Tensor) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Pair:
        return self.images[index] * 2 - 1, torch.randn(LATENT, 1, 1)


def up(inputs: int, outputs: int, stride: int = 2, padding: int = 1) -> list[nn.Module]:
    layer = nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False)
    return [layer, nn.BatchNorm2d(outputs), nn.ReLU()]


def down(inputs: int, outputs: int) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
    return [layer, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]


run = ballast.init(global_batch=64, steps=2000)
generator = nn.Sequential(
    *up(LATENT, 64, 1, 0), *up(64, 32), *up(32, 16), nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Tanh()
).to(run.device)
discriminator = nn.Sequential(
    nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2), *down(16, 32), *down(32, 64), nn.Conv2d(64, 1, 4)
).to(run.device)
g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))
# What is tracked as `model` is what `ballast checkpoint export` gives.
run.track(model=generator, discriminator=discriminator)
run.track(g_optimizer=g_optimizer, d_optimizer=d_optimizer)


def discriminator_loss(batch: Pair) -> torch.Tensor:
    real, fake = batch[0], generator(batch[1]).detach()
    return F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake)).mean()


def generator_loss(batch: Pair) -> torch.Tensor:
    return F.softplus(-discriminator(generator(batch[1]))).mean()


for step in run.steps(WithNoise(pictures(4096, seed=0)[0])):
    d_loss = step.backward(discriminator_loss, name="d")
    d_optimizer.step()
    d_optimizer.zero_grad()

    # The generator's loss goes through the discriminator, and must leave no gradient there.
    discriminator.requires_grad_(False)
    g_loss = step.backward(generator_loss, name="g")
    discriminator.requires_grad_(True)
    g_optimizer.step()
    g_optimizer.zero_grad()

    if step.number % 100 == 0 and run.is_main:
        print(f"step {step.number}: discriminator {d_loss:.3f}, generator {g_loss:.3f}")
