"""ddp.py, ported to Ballast. Either of these runs it:

python examples/ported.py
ballast run --workers 1:2 -- python examples/ported.py
"""

import argparse

import torch
from torch import nn

import ballast

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

run = ballast.init(global_batch=64, epochs=args.epochs)

inputs = torch.randn(1024, 8)
data = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)).to(run.device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
run.track(model=model, optimizer=optimizer)

for step in run.steps(data):
    loss = step.backward(lambda batch: nn.functional.mse_loss(model(batch[0]), batch[1]))
    optimizer.step()
    optimizer.zero_grad()
    if step.ends_epoch and run.is_main:
        print(f"epoch {step.epoch}: loss {loss.item():.4f}")
