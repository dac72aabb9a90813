"""Tiny models and data for Hugging Face's trainers, made with no download."""

import random

import datasets
import huggingface_hub
import tokenizers
import torch
import transformers

WORDS = ["<eos>", "<pad>", *"abcdefghijklmn"]
# TRL reports each trainer that is made, and `datasets` each load.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def stay_local(patch, folder):
    """For this process, whose libraries have read their variables already."""
    patch.setenv("BALLAST_HOME", str(folder / "home"))
    patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    patch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")
    patch.chdir(folder)


def job(folder, *words, **training):
    return {
        "command": ["python", *map(str, words)],
        "device": "cpu",
        "env": OFFLINE | {"HF_DATASETS_CACHE": str(folder / "datasets")},
        "training": {"replicas": 3} | training,
    }


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<pad>"
    )


def llama(kind=transformers.LlamaForCausalLM, seed=0, **more):
    """It has no key bias, whose gradient is only rounding error, which Adam would magnify."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    return kind(transformers.LlamaConfig(num_hidden_layers=2, **sizes, **tokens, **more))


def save_model(folder, **more):
    llama(**more).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def texts(count, seed=0):
    """Of very different lengths, so that a mean over samples is not one over tokens."""
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[2:], k=draw.randint(2, 20))) for _ in range(count)]


def tokenized(count, seed=0):
    return datasets.Dataset.from_dict(tokenizer()(texts(count, seed)))


def completions(count, seed=0):
    rows = {"prompt": texts(count, seed), "completion": [f" {t}" for t in texts(count, seed + 1)]}
    return datasets.Dataset.from_dict(rows)


def preferences(count, seed=0):
    rejected = [f" {text}" for text in texts(count, seed + 2)]
    chosen = completions(count, seed).rename_column("completion", "chosen")
    return chosen.add_column("rejected", rejected)


def without_timings(logs):
    timings = ("_runtime", "_per_second", "_preparation_time")
    return [{k: v for k, v in entry.items() if not k.endswith(timings)} for entry in logs]


def hf_lora(folder):
    (folder / "text").write_text("\n".join(texts(23)))
    return [folder / "text", "--epochs=2"]


def trl_sft(folder):
    completions(30).to_json(folder / "pairs.jsonl")
    return [folder / "pairs.jsonl", "--epochs=3"]


def hf_pretrain(folder, shards=None):
    for i, shard in enumerate(shards or [texts(40, seed) for seed in range(3)]):
        datasets.Dataset.from_dict({"text": shard}).to_parquet(folder / f"{i}.parquet")
    return [folder / "*.parquet", "--steps=8", "--context=8"]


EXAMPLE_INPUTS = {each.__name__: each for each in (hf_lora, trl_sft, hf_pretrain)}
