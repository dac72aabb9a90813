"""Choosing one of a checkpoint's modules by name."""

import json

import pytest
import safetensors.torch
import torch
from support import manifests
from support.cluster import Cluster
from torch import nn

import ballast
from ballast._values import Encoder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(tmp_path):
    run = Cluster(tmp_path).cli
    return lambda *words, **options: run("checkpoint", *words, **options)


class Scaled(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Ledger:
    def state_dict(self):
        return {"total": torch.ones(2), "count": 3}

    def load_state_dict(self, state):
        pass


def make():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.1)


def loss(model, batch):
    return model(batch).square().mean()


def fit(**arguments):
    usual = {"model": make, "data": torch.ones(4, 2), "loss": loss, "optimizer": adam, "steps": 1}
    return ballast.fit(global_batch=2, replicas=1, loader_workers=0, **usual | arguments)


def train(model, optimizer):
    optimizer.zero_grad()
    loss(model, torch.ones(2, 2)).backward()
    optimizer.step()


def loaded(uri, model=None, **options):
    model = model or make()
    ballast.load(model, uri, **options)
    return model.state_dict()


def assert_same(state, model):
    torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=0)


@pytest.fixture
def write(cli, tmp_path):
    """Makes a checkpoint of any tensors: they are imported as a model's, and then renamed."""

    def write(tensors, program_state):
        safetensors.torch.save_file(tensors, "parts.safetensors")
        cli("import", "parts.safetensors", "made")
        path = tmp_path / "made/manifest.json"
        manifest, lines = json.loads(path.read_text()), ""
        for each in manifest["tensors"]:
            each["name"] = each["name"].removeprefix("model/")
            shape = ", ".join(map(str, each.get("shape", [])))
            lines += f"{each['name']}\n{each['dtype']} [{shape}]\n{each['checksum']}\n"
        manifest |= {
            "spec": {"training": {"optimizer": {"kind": "OPTIMIZER_KIND_PROGRAM"}}},
            "progress": {"step": 1},
            "program_state": json.dumps(program_state),
            "digest": manifests.checksum(lines),
        }
        manifests.write(path, manifest)
        return path.parent

    return write


def describe(modules, optimizers, schedulers=()):
    """The tensors and the program state of these, each a dict by name."""
    encoder, names, saved = Encoder(torch.device("cpu")), {}, {"optimizers": {}}
    for name, module in modules.items():
        main = name == "model"
        encoder.encode(module.state_dict(), name if main else f"state/{name}")
        names |= {each: key for key, each in module.named_parameters("" if main else name)}
    for name, optimizer in optimizers.items():
        main = name == "optimizer"
        prefix = name if main else f"optimizers/{name}"
        settings = dict(*optimizer.param_groups)
        members = [names[each] for each in settings.pop("params")]
        into = saved if main else saved["optimizers"].setdefault(name, {})
        into["optimizer"] = {
            "groups": [{"parameters": members, "settings": encoder.encode(settings, "")}],
            "state": {
                names[each]: encoder.encode(state, f"{prefix}/{names[each]}")
                for each, state in optimizer.state.items()
            },
        }
        if name in schedulers:
            into["scheduler"] = encoder.encode(schedulers[name].state_dict(), "")
    return encoder.tensors, saved


@pytest.fixture
def gan(write):
    """A checkpoint with no `model` and no `optimizer`, and the objects that it was made of."""
    modules = {"generator": make(), "critic": make()}
    optimizers = {"g": adam(modules["generator"]), "d": adam(modules["critic"])}
    schedulers = {"d": torch.optim.lr_scheduler.StepLR(optimizers["d"], 1, 0.5)}
    for pair in zip(modules.values(), optimizers.values(), strict=True):
        train(*pair)
    schedulers["d"].step()
    tensors, saved = describe(modules, optimizers, schedulers)
    tensors |= {"grad/critic.0.bias": torch.ones(2), "state_buffers/critic/mask": torch.ones(2)}
    return write(tensors, saved), modules | optimizers | {"d_scheduler": schedulers["d"]}


def test_a_module_is_exported_loaded_and_imported_by_its_name(cli):
    teacher = make()
    result = fit(state={"teacher": teacher, "teacher2": make()}, ema_decay=0.5)
    uri = result.checkpoint
    for key, module in {"teacher": teacher, "model": result.model}.items():
        cli("export", uri, "out.pt", "--key", key)
        assert_same(torch.load("out.pt"), module)
        cli("export", uri, "out.safetensors", "--key", key)
        assert_same(safetensors.torch.load_file("out.safetensors"), module)
        assert_same(loaded(uri, key=key), module)
        cli("import", uri, key, "--key", key)
        assert_same(loaded(key), module)
    notes = ballast.load(make(), uri, key="teacher")
    assert "left out: the optimizer state of model, ema, model, state/teacher2" in notes

    started = fit(init_from={"path": uri, "key": "teacher"})
    train(teacher, adam(teacher))
    torch.testing.assert_close(started.model.state_dict(), teacher.state_dict())


def test_only_the_model_has_a_moving_average(cli):
    teacher = make()
    uri = fit(state={"teacher": teacher}, ema_decay=0.5).checkpoint
    cli("export", uri, "out.pt", "--ema", "--key", "model")
    torch.testing.assert_close(torch.load("out.pt"), loaded(uri, ema=True, key="model"))
    refusal = cli("export", uri, "out.pt", "--ema", "--key", "teacher", status=2)
    assert "only `model` has a moving average" in refusal.stderr
    with pytest.raises(ballast.Error, match="no moving average of teacher"):
        loaded(uri, ema=True, key="teacher")
    cli("export", uri, "out.pt", "--with-optimizer", "--key", "teacher")
    saved = torch.load("out.pt")
    assert set(saved) == {"model", "optimizer", "step"}
    assert_same(saved["model"], teacher)


def test_an_object_that_is_no_module_cannot_be_chosen():
    uri = fit(state={"teacher": make(), "ledger": Ledger()}).checkpoint
    with pytest.raises(ballast.Error, match=r"no module called ledger, only model, teacher\."):
        loaded(uri, key="ledger")


@pytest.mark.parametrize("key", ["", "model", "gen", "critic/0.bias", "g"])
def test_the_error_lists_the_modules(cli, gan, tmp_path, key):
    uri, _ = gan
    message = f"no module called {key or 'model'}, only critic, generator. Choose one with "
    words = ["--key", key] if key else []
    for out in ("out.pt", "out.safetensors"):
        assert message + "--key" in cli("export", uri, out, *words, status=1).stderr
        assert not (tmp_path / out).exists()
    assert message in cli("import", uri, "new", *words, status=1).stderr
    with pytest.raises(ballast.Error, match=message + "`key`"):
        loaded(uri, key=key)


@pytest.mark.parametrize("kept", ["in the state dict's description", "apart"])
def test_extra_state_goes_with_its_module(cli, write, kept):
    teacher = Scaled({"scale": torch.arange(3.0), "count": 7})
    if kept == "apart":
        name = "state/teacher/_extra_state"
        tensors = {f"state/teacher/{key}": each for key, each in teacher.named_parameters()}
        tensors[f"extra_state/{name}/0"] = teacher.extra["scale"]
        value = {"dict": [["scale", {"tensor": "0"}], ["count", 7]]}
        uri = write(tensors, {"extra_state": {name: value}})
    else:
        uri = fit(state={"teacher": teacher}).checkpoint
    assert_same(loaded(uri, Scaled(), key="teacher"), teacher)
    cli("import", uri, "new", "--key", "teacher")
    assert_same(loaded("new", Scaled()), teacher)
    cli("export", uri, "out.pt", "--key", "teacher")
    assert_same(torch.load("out.pt"), teacher)
    refusal = cli("export", uri, "out.safetensors", "--key", "teacher", status=1)
    assert "state/teacher/_extra_state is no tensor" in refusal.stderr


def test_every_optimizer_is_exported_under_its_name(cli, gan):
    uri, parts = gan
    cli("export", uri, "out.pt", "--with-optimizer", "--key", "critic")
    saved = torch.load("out.pt")
    assert set(saved) == {"model", "step", "g", "d", "d_scheduler"}
    assert saved["d_scheduler"] == parts["d_scheduler"].state_dict()
    torch.testing.assert_close(saved["g"]["state"], parts["g"].state_dict()["state"])
    critic = make()
    optimizer = adam(critic)
    critic.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["d"])
    train(critic, optimizer)
    train(parts["critic"], parts["d"])
    assert_same(critic.state_dict(), parts["critic"])


@pytest.mark.parametrize(
    ("names", "message"), [([], "it has none"), (["step"], "two parts would be called step")]
)
def test_optimizers_that_cannot_be_exported_are_refused(cli, write, names, message):
    model = make()
    uri = write(*describe({"model": model}, {name: adam(model) for name in names}))
    assert message in cli("export", uri, "out.pt", "--with-optimizer", status=1).stderr


def test_training_goes_on_with_the_optimizer_of_the_module(gan):
    uri, parts = gan
    result = fit(steps=2, init_from={"path": uri, "key": "generator", "continue_training": True})
    train(parts["generator"], parts["g"])
    torch.testing.assert_close(result.model.state_dict(), parts["generator"].state_dict())


@pytest.mark.parametrize("key", ["model", "head"])
def test_an_optimizer_of_two_modules_gives_each_its_share(write, key):
    modules = {"model": make(), "head": make()}
    optimizer = adam(nn.ModuleDict(modules))
    sum(loss(each, torch.ones(2, 2)) for each in modules.values()).backward()
    optimizer.step()
    uri = write(*describe(modules, {"optimizer": optimizer}))
    result = fit(steps=2, init_from={"path": uri, "key": key, "continue_training": True})
    train(modules[key], optimizer)
    torch.testing.assert_close(result.model.state_dict(), modules[key].state_dict())


def test_training_does_not_go_on_from_a_module_of_two_optimizers(write):
    model = make()
    optimizers = {"optimizer": adam(model[0]), "last": adam(model[1])}
    for each in optimizers.values():
        train(model, each)
    uri = write(*describe({"model": model}, optimizers))
    with pytest.raises(ballast.Error, match="no state of a single optimizer"):
        fit(steps=2, init_from={"path": uri, "continue_training": True})
