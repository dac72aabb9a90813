"""A GPT over bytes, the size of nanoGPT's for Shakespeare, with Muon beside AdamW.

ballast run --workers 1:8 -- python examples/nanogpt.py [TEXT_FILE]

On a CPU, add --layers 2 --width 64 --context 32.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ballast

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path, nargs="?", help="without one, a table of sums")
parser.add_argument("--layers", type=int, default=6)
parser.add_argument("--width", type=int, default=384)
parser.add_argument("--heads", type=int, default=4)
parser.add_argument("--context", type=int, default=256)
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        x = x + self.mlp(x)
        return x


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        logits: torch.Tensor = self.head(self.blocks(x))
        return logits


def sums() -> bytes:
    pairs = torch.randint(100, (100_000, 2), generator=torch.Generator().manual_seed(0))
    return "".join(f"{a}+{b}={a + b}\n" for a, b in pairs.tolist()).encode()


def rate_factor(number: int, total: int) -> float:
    """A linear warm-up, then a cosine down to a tenth."""
    warmup = max(1, total // 20)
    if number < warmup:
        return (number + 1) / warmup
    return 0.55 + 0.45 * math.cos(math.pi * (number - warmup) / (total - warmup))


run = ballast.init(global_batch=64, steps=2000, eval_every_steps=250)
text = bytearray(args.text.read_bytes() if args.text else sums())
rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, args.context + 1, args.context)
held_out = min(256, len(rows) // 10)
test_rows, train_rows = rows[:held_out], rows[held_out:]

model = GPT(args.layers, args.width, args.heads, args.context).to(run.device)
# Muon is for the hidden matrices only.
hidden = [each for each in model.blocks.parameters() if each.ndim == 2]
others = [each for each in model.parameters() if not any(each is matrix for matrix in hidden)]
muon, adamw = torch.optim.Muon(hidden), torch.optim.AdamW(others, betas=(0.9, 0.95))
run.track(model=model, muon=muon, adamw=adamw)


def row_losses(batch: torch.Tensor) -> torch.Tensor:
    inputs, targets = batch[:, :-1].long(), batch[:, 1:].long()
    losses = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)


for step in run.steps(train_rows):
    step.backward(lambda batch: row_losses(batch).mean())
    step.clip_grad_norm(1.0)
    for optimizer, peak in [(muon, 0.02), (adamw, 3e-3)]:
        for group in optimizer.param_groups:
            group["lr"] = peak * rate_factor(step.number, run.total_steps)
        optimizer.step()
        optimizer.zero_grad()
    if step.should_evaluate:
        step.log(eval_loss=torch.cat(run.predict(test_rows, row_losses)).mean())
