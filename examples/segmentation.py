"""Finds discs in noisy pictures, with a schedule by epochs and an IoU over the whole set.

ballast run --workers 1:4 -- python examples/segmentation.py
"""

import torch
from torch import nn

import ballast

Pair = tuple[torch.Tensor, torch.Tensor]


class Discs(torch.utils.data.Dataset[Pair]):
    def __init__(self, first: int, count: int) -> None:
        self.numbers = range(first, first + count)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Pair:
        x, y, radius = torch.rand(3, generator=torch.Generator().manual_seed(self.numbers[index]))
        axis = torch.linspace(0, 1, 32)
        mask = (torch.hypot(axis - x, axis[:, None] - y) < 0.1 + radius / 3).float()[None]
        # The noise is augmentation: it is new in each epoch, and the same in each run.
        return mask + torch.randn_like(mask), mask


def make_model() -> nn.Module:
    def block(inputs: int, dilation: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, 16, 3, padding="same", dilation=dilation),
            nn.BatchNorm2d(16),
            nn.ReLU(),
        ]

    return nn.Sequential(*block(1, 1), *block(16, 2), *block(16, 4), nn.Conv2d(16, 1, 1))


def predict(model: nn.Module, batch: Pair) -> Pair:
    found, truth = model(batch[0]) > 0, batch[1].bool()
    return (found & truth).sum(), (found | truth).sum()


def score(outputs: list[Pair]) -> dict[str, torch.Tensor]:
    both, either = torch.tensor(outputs).sum(0)
    return {"iou": both / either}


ballast.fit(
    model=make_model,
    data=Discs(0, 320),
    loss=lambda model, batch: nn.functional.binary_cross_entropy_with_logits(
        model(batch[0]), batch[1]
    ),
    optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    scheduler=lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], gamma=0.3),
    scheduler_interval="epoch",
    eval_data=Discs(320, 50),
    predict=predict,
    score=score,
    global_batch=16,
    epochs=6,
    eval_every_epochs=1,
)
