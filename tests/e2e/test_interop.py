"""Runs that begin in another tool and go on in Ballast, and the reverse."""

import copy
import subprocess

import huggingface_hub
import lightning
import pytest
import timm
import torch
import torchvision
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging
from support import zoo
from support.cluster import probe

import ballast

DATA = zoo.rows(48)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path / "home"))


def make():
    return zoo.make("batch_norm", "tied", "frozen").double()


def fit(**arguments):
    usual = {"model": make, "data": DATA, "loss": zoo.loss, "optimizer": zoo.adam, "steps": 6}
    return ballast.fit(
        global_batch=12, replicas=3, precision="float64", shuffle=False, **usual | arguments
    )


def plainly(make_optimizer, steps):
    model = make()
    optimizer = make_optimizer(model)
    return zoo.train_plainly(model, DATA, 12, steps, optimizer), optimizer


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def named(model):
    return torch.optim.Adam(list(model.named_parameters())[::-1], 0.01, eps=1e-3)


OPTIMIZERS = {
    "groups": (zoo.adam, zoo.adam),
    "named": (named, named),
    "the spec's adam": (adam, {"kind": "adam", "lr": 0.01, "eps": 1e-3}),
    "the spec's sgd": (sgd, {"kind": "sgd", "lr": 0.01, "momentum": 0.9}),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_goes_from_pytorch_to_ballast_and_back(cluster, tmp_path, kind):
    theirs, ours = OPTIMIZERS[kind]
    model, optimizer = plainly(theirs, 3)
    state = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(
        {"model": state, "optimizer": optimizer.state_dict(), "iter_num": 3}, tmp_path / "in.pt"
    )
    result = fit(optimizer=ours, init_from={"path": tmp_path / "in.pt", "continue_training": True})
    zoo.assert_close(result.model, plainly(theirs, 6)[0])

    cluster.cli("checkpoint", "export", result.checkpoint, tmp_path / "out.pt", "--with-optimizer")
    saved = torch.load(tmp_path / "out.pt", weights_only=True)
    model, optimizer = plainly(theirs, 0)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    zoo.train_plainly(model, DATA, 12, 9, optimizer, first=saved["step"])
    zoo.assert_close(model, plainly(theirs, 9)[0])


def test_without_continue_training_only_the_weights_are_taken(tmp_path):
    first = fit(steps=3)
    expected, _ = plainly(zoo.adam, 3)
    zoo.train_plainly(expected, DATA, 12, 2, zoo.adam(expected))
    zoo.assert_close(fit(steps=2, init_from=first.checkpoint).model, expected)


def only_trainable(model):
    return torch.optim.Adam([each for each in model.parameters() if each.requires_grad])


def split_at_random(model):
    parameters = list(model.parameters())
    return torch.optim.Adam([{"params": parameters[:3]}, {"params": parameters[3:]}])


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (split_at_random, {}, "fit the model in several ways"),
        (lambda m: torch.optim.Adam(list(m.parameters())[::-1]), {}, "shapes do not follow"),
        (lambda m: torch.optim.Adam(m[0].parameters()), {}, "is for 2 parameters"),
        (sgd, {"optimizer": {"kind": "adam"}}, "momentum_buffer, and the job's has no such"),
        (sgd, {"optimizer": adam}, "momentum_buffer, and the job's has no such"),
        (only_trainable, {}, "could be for the frozen parameters"),
        (adam, {"ema_decay": 0.9}, "no moving average"),
    ],
)
def test_state_that_cannot_be_matched_with_certainty_is_refused(tmp_path, theirs, ours, message):
    model, optimizer = plainly(theirs, 1)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1},
        tmp_path / "in.pt",
    )
    with pytest.raises(ballast.Error, match=message):
        fit(init_from={"path": tmp_path / "in.pt", "continue_training": True}, **ours)


def test_training_does_not_go_on_from_an_average_that_key_names(tmp_path):
    model, optimizer = plainly(adam, 3)
    parts = {"state_dict": make().state_dict(), "ema_state_dict": model.state_dict()}
    torch.save(parts | {"meta": {"iter": 3}, "optimizer": optimizer.state_dict()}, tmp_path / "in")
    source = {"path": tmp_path / "in", "continue_training": True}
    with pytest.raises(ballast.Error, match="`key` names the moving average"):
        fit(optimizer=adam, init_from=source | {"key": "state_dict"})
    result = fit(optimizer=adam, init_from=source | {"key": "ema_state_dict"})
    zoo.assert_close(result.model, plainly(adam, 6)[0])


def test_loading_a_checkpoint_names_the_state_that_it_leaves_out():
    result = fit(steps=1, state={"teacher": torch.nn.Linear(1, 1)})
    notes = ballast.load(make(), result.checkpoint)
    assert any("state/teacher" in note.partition("left out: ")[2] for note in notes)


class Lit(lightning.LightningModule):
    def __init__(self, path):
        super().__init__()
        self.save_hyperparameters()
        self.model = make()

    def training_step(self, batch):
        return zoo.loss(self.model, batch)

    def on_train_epoch_end(self):
        # After the run, Lightning overwrites the weights with their average.
        self.trainer.save_checkpoint(self.hparams.path, weights_only=False)

    def configure_optimizers(self):
        return adam(self.model)


def test_a_lightning_run_with_averaging_goes_on(tmp_path):
    def run(steps):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_steps=steps,
            precision="64-true",
            accelerator="cpu",
            callbacks=[EMAWeightAveraging(decay=0.5)],
            **quiet,
        )
        trainer.fit(Lit(tmp_path / f"{steps}.ckpt"), torch.utils.data.DataLoader(DATA, 12))
        return tmp_path / f"{steps}.ckpt"

    result = fit(
        optimizer=adam, ema_decay=0.5, init_from={"path": run(3), "continue_training": True}
    )
    zoo.assert_close(result.model, plainly(adam, 6)[0])
    ours, theirs = make(), make()
    ballast.load(ours, result.checkpoint, ema=True)
    ballast.load(theirs, run(6), ema=True)
    torch.testing.assert_close(
        list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=1e-9
    )


def gpt():
    drops = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **drops
    )
    return transformers.GPT2LMHeadModel(config)


def test_a_transformers_folder_in_shards_with_its_optimizer(tmp_path):
    def loss(model, tokens):
        return model(tokens, labels=tokens).loss

    def step(model, optimizer):
        optimizer.zero_grad()
        loss(model, tokens).backward()
        optimizer.step()

    tokens, model = torch.randint(9, (12, 5)), gpt().double()
    optimizer = zoo.adam(model)
    step(model, optimizer)
    model.save_pretrained(tmp_path / "hf", max_shard_size="5KB")
    assert len(list((tmp_path / "hf").glob("model-*.safetensors"))) > 2
    torch.save(copy.deepcopy(optimizer.state_dict()), tmp_path / "hf/optimizer.pt")
    transformers.TrainerState(global_step=1).save_to_json(tmp_path / "hf/trainer_state.json")

    result = fit(
        model=gpt,
        data=tokens,
        loss=loss,
        steps=2,
        init_from={"path": tmp_path / "hf", "continue_training": True},
    )
    step(model, optimizer)
    # The library computes this loss in float32.
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), rtol=0, atol=1e-6)


def stock_resnet(cluster, folder, weights, **fields):
    """One step at a rate of 0 leaves the parameters as they were loaded."""
    command = ["ballast-train", "--model=resnet18", f"--data={folder}"]
    optimizer = {"kind": "sgd", "lr": 0}
    fields = {"steps": 1, "replicas": 1, "optimizer": optimizer, "init_from": str(weights)} | fields
    return cluster.train(probe(spec={"command": command}, **fields))


def test_the_stock_resnet18_and_torchvisions_load_each_other_strictly(cluster, images, tmp_path):
    classes = int(images[1]["train"][1].max()) + 1
    theirs, back = (torchvision.models.resnet18(num_classes=classes) for _ in range(2))
    torch.save(theirs.state_dict(), tmp_path / "theirs.pt")
    job = stock_resnet(cluster, images[0], tmp_path / "theirs.pt")
    cluster.cli("checkpoint", "export", job["latest_checkpoint"]["uri"], tmp_path / "ours.pt")
    back.load_state_dict(torch.load(tmp_path / "ours.pt", weights_only=True), strict=True)
    torch.testing.assert_close(list(back.parameters()), list(theirs.parameters()), rtol=0, atol=0)


def test_published_weights_give_timms_logits_in_the_stock_resnet18(tmp_path):
    try:
        weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the published weights cannot be fetched: {error}")
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    expected = timm.create_model("resnet18", checkpoint_path=weights).eval()(images)
    output = subprocess.check_output(["resnet-logits", weights], input=images.numpy().tobytes())
    logits = torch.frombuffer(bytearray(output), dtype=torch.float32).view(2, 1000)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
