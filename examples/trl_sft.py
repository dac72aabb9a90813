"""Fine-tunes a language model with TRL's SFTTrainer, on prompts and their completions.

ballast run --workers 1:4 -- python examples/trl_sft.py pairs.jsonl
"""

import argparse

import datasets
import torch
import transformers
import trl

import ballast.huggingface

parser = argparse.ArgumentParser()
parser.add_argument("pairs", help='JSON lines, each with a "prompt" and a "completion"')
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
parser.add_argument("--output", default="sft")
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--epochs", type=float, default=3)
args = parser.parse_args()

data = datasets.load_dataset("json", data_files=args.pairs)["train"].train_test_split(0.1, seed=0)

trainer = trl.SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"),
    trl.SFTConfig(
        args.output,
        per_device_train_batch_size=args.batch,
        gradient_accumulation_steps=2,
        num_train_epochs=args.epochs,
        learning_rate=1e-4,
        bf16=torch.cuda.is_available(),
        logging_steps=0.3,
        eval_strategy="epoch",
        save_strategy="no",
    ),
    train_dataset=data["train"],
    eval_dataset=data["test"],
)
ballast.huggingface.train(trainer)
trainer.save_model()
