"""The examples that use Hugging Face's trainers."""

import functools
import runpy
import sys

import datasets
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import huggingface as hf
from support.cluster import digest
from support.scripts import EXAMPLES, kill_and_resize

import ballast.huggingface

INPUTS = hf.EXAMPLE_INPUTS


@pytest.fixture(autouse=True)
def _local(tmp_path, monkeypatch):
    hf.stay_local(monkeypatch, tmp_path)


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return safetensors.torch.load_file(file)


@pytest.mark.parametrize("name", INPUTS)
def test_an_example_ends_on_one_digest_however_it_is_disturbed(cluster, tmp_path, name):
    model = hf.save_model(tmp_path / "model", attention_dropout=0.1)
    words = [EXAMPLES / f"{name}.py", *INPUTS[name](tmp_path), f"--model={model}", "--batch=2"]

    def job(output):
        return hf.job(tmp_path, *words, f"--output={tmp_path / output}")

    steady = cluster.train(job("steady"))
    disturbed = kill_and_resize(cluster, job("disturbed"), tmp_path / "gates")
    assert digest(disturbed) == digest(steady)
    assert cluster.values(disturbed["id"]) == cluster.values(steady["id"])
    assert "epoch" in steady["metrics"]
    saved = [weights(tmp_path / each) for each in ("steady", "disturbed")]
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    cluster.cli("checkpoint", "export", steady["latest_checkpoint"]["uri"], tmp_path / "exported")
    assert weights(tmp_path / "exported").keys() == saved[0].keys()


def plain_form(name):
    lines = (EXAMPLES / f"{name}.py").read_text().splitlines()
    plain = {
        "import ballast.huggingface": "",
        "ballast.huggingface.train(trainer)": "trainer.train()",
    }
    assert sum(line in plain for line in lines) == 2
    text = "\n".join(plain.get(line, line) for line in lines)
    assert "ballast" not in text.partition('\n"""\n')[2]
    return text


@pytest.mark.parametrize("name", INPUTS)
def test_unshuffled_an_example_equals_its_plain_form_on_the_whole_batch(
    tmp_path, monkeypatch, name
):
    if name == "hf_pretrain":
        # Each replica packs its own rows. So here a row is one sample, all in one shard.
        inputs = hf.hf_pretrain(tmp_path, [[text[:13] for text in hf.texts(90) if len(text) >= 13]])
    else:
        inputs = INPUTS[name](tmp_path)
    words = [*map(str, inputs), f"--model={hf.save_model(tmp_path / 'model')}"]
    in_order = torch.utils.data.SequentialSampler
    monkeypatch.setattr(transformers.Trainer, "_get_train_sampler", staticmethod(in_order))
    monkeypatch.setattr(datasets.IterableDataset, "shuffle", lambda stream, **_: stream)
    # With 1e-8, Adam magnifies the rounding of a gradient that happens to be about that small.
    post_init = transformers.TrainingArguments.__post_init__
    monkeypatch.setattr(
        transformers.TrainingArguments,
        "__post_init__",
        lambda args: post_init(args) or vars(args).update(adam_epsilon=1e-5),
    )
    train = functools.partial(ballast.huggingface.train, replicas=3)
    monkeypatch.setattr(ballast.huggingface, "train", train)
    (tmp_path / "plain.py").write_text(plain_form(name))

    def run(script, batch, output):
        monkeypatch.setattr(sys, "argv", [name, *words, f"--batch={batch}", f"--output={output}"])
        logs = runpy.run_path(str(script), run_name="__main__")["trainer"].state.log_history
        names = ["step", "epoch", "loss", "learning_rate", "grad_norm", "eval_loss"]
        return [entry.get(key) for entry in logs for key in names]

    ours, theirs = run(EXAMPLES / f"{name}.py", 2, "ours"), run("plain.py", 6, "theirs")
    assert ours == pytest.approx(theirs, rel=1e-5)
    saved = [weights(tmp_path / each) for each in ("ours", "theirs")]
    torch.testing.assert_close(*saved, rtol=0, atol=2e-6)


@pytest.mark.long
def test_distilgpt2_learns_a_sentence_through_a_kill_and_a_resize(cluster, tmp_path, monkeypatch):
    monkeypatch.undo()
    name, prompt, rest = "distilbert/distilgpt2", "The ballast of a ship", " keeps every bit still."
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name)

    def continued(model):
        length = len(tokenizer(rest)["input_ids"])
        inputs = tokenizer(prompt, return_tensors="pt")
        return tokenizer.decode(model.generate(**inputs, max_new_tokens=length, do_sample=False)[0])

    assert continued(base) != prompt + rest
    (tmp_path / "text").write_text(f"{prompt}{rest}\n" * 20)
    words = [tmp_path / "text", "--batch=1", "--epochs=12", f"--output={tmp_path / 'out'}"]
    # The model is in the cache now, so the job needs no network.
    kill_and_resize(cluster, hf.job(tmp_path, EXAMPLES / "hf_lora.py", *words), tmp_path / "gates")
    assert continued(peft.PeftModel.from_pretrained(base, tmp_path / "out")) == prompt + rest
