"""Pre-trains a language model with Hugging Face's Trainer, on text streamed from Parquet files.

ballast run --workers 1:8 -- python examples/hf_pretrain.py 'corpus/*.parquet'
"""

import argparse
import itertools

import datasets
import transformers

import ballast.huggingface

parser = argparse.ArgumentParser()
parser.add_argument("files", help='a pattern for Parquet files with a column "text"')
parser.add_argument("--model", default="distilbert/distilgpt2", help="for its shape and tokenizer")
parser.add_argument("--output", default="pretrained")
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--context", type=int, default=512)
parser.add_argument("--steps", type=int, default=10_000)
args = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
config = transformers.AutoConfig.from_pretrained(args.model)


def pack(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    """Joins the documents, and cuts them into samples of one length."""
    documents = tokenizer([text + tokenizer.eos_token for text in rows["text"]])["input_ids"]
    tokens = list(itertools.chain.from_iterable(documents))
    ends = range(args.context, len(tokens) + 1, args.context)
    samples = [tokens[end - args.context : end] for end in ends]
    return {"input_ids": samples, "labels": samples}


stream = datasets.load_dataset("parquet", data_files=args.files, split="train", streaming=True)
stream = stream.select_columns("text").map(pack, batched=True, remove_columns="text")
stream = stream.shuffle(seed=0, buffer_size=1000)

trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_config(config, dtype="float32"),
    transformers.TrainingArguments(
        args.output,
        per_device_train_batch_size=args.batch,
        max_steps=args.steps,
        learning_rate=6e-4,
        lr_scheduler_type="cosine",
        warmup_steps=0.02,
        weight_decay=0.1,
        logging_steps=0.01,
        save_strategy="no",
        dataloader_num_workers=1,
    ),
    train_dataset=stream,
    processing_class=tokenizer,
)
ballast.huggingface.train(trainer)
trainer.save_model()
