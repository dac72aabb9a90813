"""The folders of Transformers and PEFT, out and in. The libraries themselves are the oracle."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import manifests
from support.cluster import Cluster, digest
from support.scripts import kill_and_resize, script
from torch import nn
from transformers import AutoModelForCausalLM

import ballast

TOKENS = torch.randint(32, (8, 6), generator=torch.Generator().manual_seed(0))
SIZE = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    # PEFT would ask the hub about a folder's name.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def export(*words, **options):
    return Cluster(Path.cwd()).cli("checkpoint", "export", *words, **options)


def make(kind="llama", **settings):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **SIZE | settings)
    return AutoModelForCausalLM.from_config(config)


def base(**settings):
    """From a folder, which an adapter's settings then name."""
    make(**settings).save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained(Path("base").absolute())


def train(model, steps=2, lr=0.05, inner=lambda model: model, **training):
    """Trains `model` itself, and returns its checkpoint."""
    return ballast.fit(
        model=lambda: model,
        data=TOKENS,
        loss=lambda model, batch: inner(model)(batch, labels=batch).loss,
        optimizer=lambda model: torch.optim.Adam(trained(model), lr),
        **{"global_batch": 8, "replicas": 1, "loader_workers": 0, "steps": steps} | training,
    ).checkpoint


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def disturbed(model):
    with torch.no_grad():
        for each in trained(model):
            each.add_(torch.randn_like(each) / 8)
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def assert_same_logits(first, second):
    torch.testing.assert_close(logits(first), logits(second), rtol=0, atol=0)


MODELS = {
    "tied": lambda: make(tie_word_embeddings=True),
    "bfloat16": lambda: make().bfloat16(),
    # On disk the library gives these other names, and each expert a tensor of its own.
    "renamed": lambda: make("gpt_neox"),
    "experts": lambda: make("mixtral", num_local_experts=2),
}


@pytest.mark.parametrize("kind", MODELS)
def test_from_pretrained_opens_an_exported_model(kind):
    model = MODELS[kind]()
    model.generation_config.max_new_tokens = 3
    assert "wrote a model" in export(train(model), "out").stdout
    opened, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)
    if kind != "bfloat16":  # The cast has also rounded buffers that the library does not save.
        torch.testing.assert_close(logits(opened), logits(model))
    assert opened.config.architectures == [type(model).__name__]
    assert opened.generation_config.max_new_tokens == 3
    embeddings = opened.get_input_embeddings(), opened.get_output_embeddings()
    assert (embeddings[0].weight is embeddings[1].weight) == (kind == "tied")


def lora(model=None, name="default", **settings):
    usual = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model or base(), peft.LoraConfig(**usual | settings), name)


def added(model):
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    return model


ADAPTERS = {
    "lora": lora,
    "named": lambda: lora(name="mine", task_type=None),
    "modules_to_save": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "embeddings_and_head": lambda: lora(
        target_modules=["embed_tokens"], modules_to_save=["lm_head"]
    ),
    "tied": lambda: lora(
        base(tie_word_embeddings=True), modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "tokens": lambda: lora(base(tie_word_embeddings=True), trainable_token_indices=[1, 2]),
    "dora": lambda: lora(use_dora=True, target_modules="all-linear"),
    "bias": lambda: lora(base(attention_bias=True), bias="all"),
    "ia3": lambda: peft.get_peft_model(base(), peft.IA3Config(task_type="CAUSAL_LM")),
    "prompt": lambda: peft.get_peft_model(
        base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "add_adapter": lambda: added(base()),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_peft_opens_an_exported_adapter(kind):
    model = ADAPTERS[kind]()
    before = logits(model)
    assert "wrote an adapter" in export(train(model), "out").stdout
    assert not torch.equal(logits(model), before)
    auto = peft.AutoPeftModel if kind == "named" else peft.AutoPeftModelForCausalLM
    assert_same_logits(auto.from_pretrained("out"), model)
    plain = AutoModelForCausalLM.from_pretrained("base")
    assert_same_logits(peft.PeftModel.from_pretrained(plain, "out"), model)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_load_takes_what_peft_saved(kind):
    theirs, ours = disturbed(ADAPTERS[kind]()), ADAPTERS[kind]()
    theirs.save_pretrained("adapter")
    assert not torch.equal(logits(ours), logits(theirs))
    assert "filled the adapter" in ballast.load(ours, "adapter")[-1]
    assert_same_logits(ours, theirs)


def test_the_base_weights_stay_whatever_the_adapter_is_called_or_wrapped_in():
    theirs = disturbed(lora())
    theirs.save_pretrained("adapter", safe_serialization=False)
    ours = lora(disturbed(base()), name="mine")
    expected = {key: value.clone() for key, value in ours.state_dict().items()}
    expected |= {
        k.replace("default", "mine"): v for k, v in theirs.state_dict().items() if "lora" in k
    }
    ballast.load(nn.DataParallel(ours), "adapter")
    torch.testing.assert_close(dict(ours.state_dict()), expected, rtol=0, atol=0)


def test_key_chooses_among_a_folders_adapters():
    theirs = lora(name="first")
    theirs.add_adapter("second", theirs.peft_config["first"])
    theirs.set_adapter("second")
    disturbed(theirs).save_pretrained("adapters")
    ours = lora()
    with pytest.raises(ballast.Error, match="adapters are first, second"):
        ballast.load(ours, "adapters")
    ballast.load(ours, "adapters", key="second")
    assert_same_logits(ours, theirs)
    assert "left out the adapter first" in export(train(theirs), "out").stdout
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("out"), theirs)


MISMATCHES = {
    "`r` is 4 in adapter_config.json and 2 in the model": lambda: lora(r=2),
    "`lora_alpha` is 8 in adapter_config.json and 16": lambda: lora(lora_alpha=16),
    "`target_modules` is .* is not in the model": lambda: lora(target_modules=["q_proj"]),
    "`target_modules` is .*k_proj.* is missing": lambda: lora(target_modules=".*[qkv]_proj"),
    "`modules_to_save` is .* is missing": lambda: lora(modules_to_save=["lm_head"]),
    r"F32 \[4, 16\] in the file and F32 \[4, 8\]": lambda: lora(base(hidden_size=8)),
    "is a PEFT adapter, and the model has none": base,
    "the model has none. Add one first": lambda: nn.Linear(1, 1),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(message):
    disturbed(lora()).save_pretrained("adapter")
    model = MISMATCHES[message]()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ballast.Error, match=message):
        ballast.load(model, "adapter")
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_init_from_goes_on_from_an_adapter_and_its_optimizer():
    def step():
        optimizer.zero_grad()
        theirs(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()

    theirs = disturbed(lora())
    optimizer = torch.optim.Adam(trained(theirs), 0.05)
    step()
    theirs.save_pretrained("adapter")
    torch.save(optimizer.state_dict(), "adapter/optimizer.pt")
    ours = lora()
    train(ours, init_from={"path": "adapter", "continue_training": True}, shuffle=False)
    step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)
    with pytest.raises(ballast.Error, match="`lora_alpha` is 8"):
        train(lora(lora_alpha=1), init_from="adapter")


def test_base_weights_that_were_resized_or_trained_go_with_the_adapter():
    def resized():
        model = base()
        torch.seed()
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    model = lora(resized())
    norm = model.get_base_model().model.norm
    uri = ballast.fit(
        model=lambda: model,
        data=TOKENS,
        loss=lambda model, batch: model(batch, labels=batch).loss,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.05),
        on_step=lambda: norm.requires_grad_(True),
        **{"global_batch": 8, "replicas": 1, "loader_workers": 0, "steps": 2},
    ).checkpoint
    export(uri, "out")
    names = safetensors.torch.load_file("out/adapter_model.safetensors")
    others = sorted(name.split(".")[-2] for name in names if "lora" not in name)
    assert others == ["embed_tokens", "lm_head", "norm"]
    assert_same_logits(peft.PeftModel.from_pretrained(resized(), "out"), model)
    again = lora(resized())
    assert "but for 3 tensors" in ballast.load(again, "out")[-1]
    assert_same_logits(again, model)


def test_a_model_inside_another_module_and_its_average():
    outer = nn.ModuleDict({"inner": make(), "head": nn.Linear(1, 1)})
    uri = train(outer, inner=lambda model: model["inner"], ema_decay=0.5)
    assert "left out what is outside inner, such as head.weight" in export(uri, "raw").stdout
    assert_same_logits(AutoModelForCausalLM.from_pretrained("raw"), outer["inner"])
    export(uri, "average", "--ema")
    ballast.load(outer, uri, ema=True)
    assert_same_logits(AutoModelForCausalLM.from_pretrained("average"), outer["inner"])


def test_what_cannot_be_a_folder_is_refused_and_still_trains():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    uri = train(peft.get_peft_model(base(), config))
    assert "PEFT computes prompt_embeddings" in export(uri, "out", status=1).stderr
    uri = train(nn.ModuleList([make(), make()]), inner=lambda models: models[0])
    assert "it holds 0 and 1" in export(uri, "out", status=1).stderr
    old = Path(__file__).parents[1] / "formats/v2/python-checkpoint"
    assert "no Transformers or PEFT model" in export(old, "out", status=2).stderr
    assert not Path("out").exists()
    assert "is not empty" in export(train(make()), "base", status=1).stderr


@pytest.mark.parametrize("name", ["../escaped.json", "{}/escaped.json", "modeling.py"])
def test_a_manifest_cannot_name_other_files(name, tmp_path):
    path = Path(train(make(), steps=1)) / "manifest.json"
    manifest = json.loads(path.read_text())
    state = json.loads(manifest["program_state"])
    state["pretrained"]["model"]["files"][name.format(tmp_path)] = "{}"
    manifests.write(path, manifest | {"program_state": json.dumps(state)})
    assert "has the unknown file" in export(path.parent, "out", status=1).stderr
    assert not Path("out").exists()
    assert not Path("escaped.json").exists()


LOOP = """
    import peft, shutil, transformers
    run = ballast.init(global_batch=6, replicas=3, loader_workers=0, steps=6)
    # Each worker finds the base model elsewhere.
    own = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{os.getpid()}")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(own), config)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    run.track(model=model.train(), optimizer=optimizer)
    for step in run.steps(torch.randint(32, (12, 6))):
        step.backward(lambda batch: model(batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.long
def test_a_lora_job_through_a_kill_a_resize_and_a_resume(cluster, tmp_path):
    disturbed(lora(base(vocab_size=40_000), r=8, target_modules="all-linear")).save_pretrained("a")
    spec = script(tmp_path, LOOP) | {"training": {"init_from": {"path": str(tmp_path / "a")}}}
    spec["command"].append(str(tmp_path / "base"))
    policy = {"checkpoint": {"keep_every_steps": 1}}
    job = kill_and_resize(cluster, spec | policy, tmp_path / "gates")
    job = cluster.resume(job, 2, "training.steps=7")
    assert job["same_bits"]
    spec["training"]["steps"] = 7
    assert digest(job) == digest(cluster.train(spec))

    uri = Path(job["latest_checkpoint"]["uri"])
    sizes = [(each.stat().st_size, each.stat().st_nlink) for each in uri.glob("part-*")]
    assert sum(size for size, links in sizes if links >= 7) > 0.95 * sum(size for size, _ in sizes)
    export(uri, "out")
    expected = lora(base(vocab_size=40_000), r=8, target_modules="all-linear")
    ballast.load(expected, uri)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("out"), expected)
