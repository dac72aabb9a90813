"""SimCLR, which learns from pictures without labels. Each is set against the whole batch.

ballast run --workers 1:4 -- python examples/simclr.py
"""

import torch
import torch.nn.functional as F
from shapes import FEATURES, make_backbone, pictures
from torch import nn

import ballast

TEMPERATURE = 0.2
Pair = tuple[torch.Tensor, torch.Tensor]


def augment(image: torch.Tensor) -> torch.Tensor:
    """A crop, a change of contrast, and noise. The draws are seeded for each sample."""
    side = int(torch.randint(24, 41, ()))
    top, left = torch.randint(41 - side, (2,)).tolist()
    crop = F.pad(image, [4] * 4)[None, :, top : top + side, left : left + side]
    view = F.interpolate(crop, 32, mode="bilinear")[0]
    return view * (0.5 + torch.rand(())) + 0.1 * torch.randn_like(view)


class TwoViews(torch.utils.data.Dataset[Pair]):
    def __init__(self, images: torch.Tensor) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Pair:
        return augment(self.images[index]), augment(self.images[index])


run = ballast.init(global_batch=128, epochs=20, eval_every_epochs=2)
steps = run.steps(TwoViews(pictures(4096, seed=0)[0]))
test_images, test_labels = pictures(256, seed=1)

backbone = make_backbone().to(run.device)
projector = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 32)).to(run.device)
optimizer = torch.optim.AdamW([*backbone.parameters(), *projector.parameters()], lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, run.total_steps)
run.track(model=backbone, projector=projector, optimizer=optimizer, scheduler=scheduler)


def contrastive_loss(views: Pair) -> torch.Tensor:
    mine = F.normalize(projector(backbone(torch.cat(views))))
    # All the first views, then all the second. Every replica goes on to the same loss.
    points = torch.cat([ballast.gather(half) for half in mine.chunk(2)])
    logits = (points @ points.T / TEMPERATURE).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(points), device=points.device).roll(len(points) // 2)
    return F.cross_entropy(logits, partners)


def accuracy() -> torch.Tensor:
    """How often a picture's nearest neighbour has its label."""
    features = F.normalize(torch.cat(run.predict(test_images, backbone)))
    nearest = (features @ features.T).fill_diagonal_(-1).argmax(1)
    return (test_labels[nearest] == test_labels).float().mean()


for step in steps:
    step.backward(contrastive_loss)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step.should_evaluate:
        step.log(eval_accuracy=accuracy())
