"""Fine-tunes a Hugging Face causal language model on a text file, one document to a line.

ballast run --workers 1:4 -- python examples/causal_lm.py corpus.txt
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import ballast

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line + tokenizer.eos_token for line in args.text.read_text().splitlines() if line.strip()]
held_out = max(1, len(lines) // 20)


def make_model() -> Any:
    # from_pretrained leaves dropout off.
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").train()


def collate(texts: list[str]) -> Any:
    return tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")


def loss(model: torch.nn.Module, batch: Any) -> ballast.Loss:
    logits = model(**batch, use_cache=False).logits[:, :-1]
    real = batch["attention_mask"][:, 1:].bool()
    targets = batch["input_ids"][:, 1:].masked_fill(~real, -100)
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    # The mean is over all of a step's tokens, however they fall among the replicas.
    return ballast.Loss(total, weight=real.sum())


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    matrices = [each for each in model.parameters() if each.dim() > 1]
    rest = [each for each in model.parameters() if each.dim() <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": rest, "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr=5e-5)


ballast.fit(
    model=make_model,
    data=lines[held_out:],
    eval_data=lines[:held_out],
    collate=collate,
    loss=loss,
    optimizer=make_optimizer,
    scheduler=lambda optimizer: transformers.get_linear_schedule_with_warmup(
        optimizer, 10, ballast.context().total_steps
    ),
    scheduler_interval="step",
    global_batch=32,
    epochs=3,
    clip_grad_norm=1.0,
)
