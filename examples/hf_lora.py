"""Fine-tunes a causal language model with LoRA and Hugging Face's Trainer, on a text file.

ballast run --workers 1:4 -- python examples/hf_lora.py corpus.txt
"""

import argparse
from pathlib import Path

import datasets
import peft
import transformers

import ballast.huggingface

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path, help="one document to a line")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
parser.add_argument("--output", default="lora")
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--epochs", type=float, default=3)
args = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8))

lines = [line for line in args.text.read_text().splitlines() if line.strip()]
tokens = tokenizer(lines, truncation=True, max_length=512)
data = datasets.Dataset.from_dict(tokens).train_test_split(0.1, seed=0)

trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        args.output,
        per_device_train_batch_size=args.batch,
        num_train_epochs=args.epochs,
        learning_rate=1e-3,
        warmup_steps=0.1,
        logging_steps=0.2,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        load_best_model_at_end=True,
    ),
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    callbacks=[transformers.EarlyStoppingCallback(2)],
)
ballast.huggingface.train(trainer)
trainer.save_model()
