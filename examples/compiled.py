"""A small vision transformer under torch.compile, with dropout and a BatchNorm in its stem.

ballast run --workers 1:4 -- python examples/compiled.py

On a CPU, the compiler needs g++.
"""

import argparse

import torch
import torch.nn.functional as F
from shapes import CLASSES, pictures
from torch import nn

import ballast

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--width", type=int, default=64)
args = parser.parse_args()


class Classifier(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 8, stride=4, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.positions = nn.Parameter(0.1 * torch.randn(49, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = F.gelu(self.norm(self.patches(images))).flatten(2).mT + self.positions
        for block in self.blocks:
            x = block(x)
        logits: torch.Tensor = self.head(x.mean(1))
        return logits


run = ballast.init(global_batch=64, steps=300, eval_every_steps=100)
train_set = torch.utils.data.TensorDataset(*pictures(4096, seed=0))
test_set = torch.utils.data.TensorDataset(*pictures(256, seed=1))

model = Classifier(args.layers, args.width).to(run.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
run.track(model=model, optimizer=optimizer)
compiled = torch.compile(model)


def loss(batch: list[torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(compiled(batch[0]), batch[1])


run.warm_up(loss)
for step in run.steps(train_set):
    step.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step.should_evaluate:
        right = run.predict(test_set, lambda batch: compiled(batch[0]).argmax(1) == batch[1])
        step.log(eval_accuracy=torch.cat(right).float().mean())
