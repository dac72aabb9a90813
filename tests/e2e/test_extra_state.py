"""What a module's get_extra_state adds to its state dict."""

import collections
import math
import os

import pytest
import torch
from support.cluster import Cluster
from torch import nn

import ballast


class Scaled(nn.Linear):
    def __init__(self, extra="fresh"):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra.clone() if isinstance(self.extra, torch.Tensor) else self.extra

    def set_extra_state(self, state):
        self.extra = state


def described(value):
    """With its types, which == ignores."""
    if isinstance(value, dict):
        return type(value), [(described(k), described(v)) for k, v in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    return type(value), repr(value)


@pytest.fixture
def cli(tmp_path):
    return Cluster(tmp_path).cli


STATES = {
    "dict": {"temperature": 0.5},
    "none": None,
    "tensor": torch.arange(5, dtype=torch.uint8),
    "mixed": {
        "plain": [True, 1, 1.0, -(2**63), math.inf, math.nan, "é🚀", None, (), (1, (2,))],
        "tensor": torch.eye(2).half(),
        3: [b"\0\xff", b"", {7}, torch.bfloat16],
        (1, "a"): collections.OrderedDict(b=torch.ones(()), a=collections.Counter("aab")),
    },
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("kind", STATES)
def test_extra_state_is_restored_as_pytorch_restores_it(cli, tmp_path, kind, protocol):
    def make(*extra):
        model = Scaled(*extra)
        model.inner = Scaled(*extra)
        return model

    source = make(STATES[kind])
    state = nn.DataParallel(source).state_dict()
    torch.save({"model": state, "step": 1}, tmp_path / "in.pt", pickle_protocol=protocol)
    cli("checkpoint", "import", tmp_path / "in.pt", tmp_path / "saved")
    cli("checkpoint", "import", tmp_path / "saved", tmp_path / "again")
    cli("checkpoint", "export", tmp_path / "again", tmp_path / "out.pt")
    models = [make() for _ in range(3)]
    ballast.load(models[0], tmp_path / "in.pt")
    ballast.load(models[1], tmp_path / "saved")
    models[2].load_state_dict(torch.load(tmp_path / "out.pt", weights_only=True))
    for model in models:
        assert described(model.state_dict()) == described(source.state_dict())


def test_the_average_has_its_own_and_safetensors_cannot_hold_it(cli, tmp_path):
    torch.save({"model": Scaled(1).state_dict(), "ema": Scaled(2).state_dict()}, tmp_path / "in.pt")
    cli("checkpoint", "import", tmp_path / "in.pt", tmp_path / "saved")
    ballast.load(model := Scaled(), tmp_path / "saved", ema=True)
    assert model.extra == 2
    error = cli("checkpoint", "export", tmp_path / "saved", tmp_path / "x.safetensors", status=1)
    assert "_extra_state is no tensor" in error.stderr


def test_the_patterns_apply_to_it(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "without.pt")
    with pytest.raises(ballast.Error, match="_extra_state is missing from the file"):
        ballast.load(model := Scaled(), tmp_path / "without.pt")
    ballast.load(model, tmp_path / "without.pt", allow_missing="_extra_state")
    assert model.extra == "fresh"

    torch.save(nn.Sequential(Scaled(5)).state_dict(), tmp_path / "with.pt")
    ballast.load(nn.ModuleDict({"head": model}), tmp_path / "with.pt", rename={"0.*": "head.*"})
    assert model.extra == 5
    notes = ballast.load(nn.Sequential(nn.Linear(2, 2)), tmp_path / "with.pt")
    assert "left out extra state that the model does not take: 0._extra_state" in notes


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def endless():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "cause"),
    [(Trap, "posix.mkdir"), (lambda _: 2**64, "64 bits"), (lambda _: endless(), "levels")],
)
def test_what_cannot_be_rebuilt_is_named_and_no_code_runs(cli, tmp_path, make, cause):
    torch.save(Scaled({"a": make(tmp_path / "sprung")}).state_dict(), tmp_path / "in.pt")
    model = Scaled()
    before = described(model.state_dict())
    with pytest.raises(ballast.Error, match=f"_extra_state .*{cause}"):
        ballast.load(model, tmp_path / "in.pt")
    assert described(model.state_dict()) == before
    assert "ignored: _extra_state" in ballast.load(model, tmp_path / "in.pt", ignore="_extra_state")
    said = cli("checkpoint", "import", tmp_path / "in.pt", tmp_path / "saved").stdout
    assert cause in said.partition("left out _extra_state")[2]
    assert not (tmp_path / "sprung").exists()
