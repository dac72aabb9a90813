"""Every dtype that a file can hold is imported, exported, saved and restored."""

import json
import struct

import pytest
import safetensors.torch
import torch
from support.cluster import Cluster
from support.scripts import python_job
from torch import nn

import ballast

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

UNSAVEABLE = {f"torch.{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)}
DTYPES = {
    str(each).removeprefix("torch."): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype) and str(each) not in UNSAVEABLE
    if not str(each).startswith("torch.q")
}
NOT_IN_SAFETENSORS = ("bits", "complex32", "complex128")


@pytest.fixture
def cli(tmp_path):
    return Cluster(tmp_path).cli


def tensors(seed, names=DTYPES):
    random = torch.Generator().manual_seed(seed)
    return {
        f"a_{name}": torch.randint(2 if name == "bool" else 60, (3, 32), generator=random)
        .byte()
        .view(DTYPES[name])
        for name in names
    }


def holder(state):
    model = nn.Linear(1, 1)
    for name, tensor in state.items():
        model.register_buffer(name, tensor)
    return model


def content(state):
    return {
        name: (each.dtype, each.shape, each.view(torch.uint8).tolist())
        for name, each in state.items()
        if name.startswith("a_")
    }


def loaded(path, names=DTYPES):
    model = holder(tensors(9, names))
    ballast.load(model, path, allow_missing=["weight", "bias"])
    return model.state_dict()


def write_safetensors(path, dtype, shape, data):
    header = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + data)


def test_every_dtype_of_torch_save_goes_through_a_checkpoint(cli, tmp_path):
    large = {"large": torch.randn(300_000, dtype=torch.complex128)}
    torch.save(tensors(0), tmp_path / "in.pt")
    assert content(loaded(tmp_path / "in.pt")) == content(tensors(0))
    torch.save(tensors(0) | large, tmp_path / "in.pt")
    cli("checkpoint", "import", tmp_path / "in.pt", tmp_path / "saved")
    cli("checkpoint", "export", tmp_path / "saved", tmp_path / "out.pt")
    back = torch.load(tmp_path / "out.pt", weights_only=True)
    assert content(back) == content(tensors(0))
    assert torch.equal(back["large"], large["large"])
    parts = [safetensors.torch.load_file(each) for each in (tmp_path / "saved").glob("part-*")]
    assert sum(map(len, parts)) == len(DTYPES) + 2
    error = cli("checkpoint", "export", tmp_path / "saved", tmp_path / "x.safetensors", status=1)
    assert "which safetensors lacks. Export to a .pt file" in error.stderr


def test_every_dtype_of_safetensors_goes_through_a_checkpoint(cli, tmp_path):
    names = [each for each in DTYPES if not each.startswith(NOT_IN_SAFETENSORS)]
    names = [each for each in names if not each.endswith("fnuz")]
    safetensors.torch.save_file(tensors(0, names), tmp_path / "in.safetensors")
    assert content(loaded(tmp_path / "in.safetensors", names)) == content(tensors(0, names))
    cli("checkpoint", "import", tmp_path / "in.safetensors", tmp_path / "saved")
    cli("checkpoint", "export", tmp_path / "saved", tmp_path / "out.safetensors")
    back = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert content(back) == content(tensors(0, names))


@pytest.mark.parametrize("name", ["E4M3FNUZ", "E5M2FNUZ"])
def test_the_float8s_that_only_newer_safetensors_name(cli, tmp_path, name):
    write_safetensors(tmp_path / "in.safetensors", f"F8_{name}", [2], b"\x30\x41")
    model = holder({"a": torch.zeros(2)})
    ballast.load(model, tmp_path / "in.safetensors", allow_missing=["weight", "bias"])
    expected = torch.tensor([0x30, 0x41]).byte().view(DTYPES[f"float8_{name.lower()}"])
    assert torch.equal(model.a, expected.float())
    cli("checkpoint", "import", tmp_path / "in.safetensors", tmp_path / "saved")
    cli("checkpoint", "export", tmp_path / "saved", tmp_path / "out.safetensors")
    assert f'"F8_{name}"'.encode() in (tmp_path / "out.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [("F6_E2M3", [4], "a has the unknown dtype F6_E2M3"), ("F4", [2, 3], "in pairs")],
)
def test_what_pytorch_cannot_hold_is_refused_by_name(cli, tmp_path, dtype, shape, message):
    write_safetensors(path := tmp_path / "in.safetensors", dtype, shape, b"abc")
    assert message in cli("checkpoint", "import", path, tmp_path / "saved", status=1).stderr


def test_only_numbers_of_one_kind_are_converted(tmp_path):
    def load(source, target):
        torch.save({"a": source}, tmp_path / "in.pt")
        ballast.load(holder({"a": target}), tmp_path / "in.pt", allow_missing=["weight", "bias"])
        return target

    wide = torch.randn(3, dtype=torch.complex128)
    assert torch.equal(load(wide, torch.zeros(3, dtype=torch.cfloat)), wide.cfloat())
    packed = torch.ones(3).byte().view(torch.float4_e2m1fn_x2)
    for source, target in [(wide, torch.zeros(3).long()), (packed, torch.zeros(3))]:
        with pytest.raises(ballast.Error, match=r"in the file and .* in the model"):
            load(source, target)


PROGRAM = """
import ballast, sys, torch

def model():
    module = torch.nn.Linear(1, 1)
    module.wide = torch.nn.Parameter(torch.ones(2, dtype=torch.complex128))
    for name, tensor in torch.load(sys.argv[1]).items():
        module.register_buffer(name, tensor)
    return module

def loss(module, batch):
    return module(batch).mean() + module.wide.real.sum()

def optimizer(module):
    return torch.optim.SGD(module.parameters(), 0.25)

ballast.fit(model=model, data=torch.ones(2, 1), loss=loss, optimizer=optimizer)
"""


def test_a_job_saves_and_restores_every_dtype(cluster, tmp_path):
    torch.save(tensors(0), path := tmp_path / "buffers.pt")
    job = cluster.train(python_job("-c", PROGRAM, path, steps=1, global_batch=2, replicas=1))
    torch.save(tensors(1), path)  # The first values can now come from the checkpoint alone.
    job = cluster.resume(job, 1, "training.steps=2")
    cluster.cli("checkpoint", "export", job["latest_checkpoint"]["uri"], tmp_path / "out.pt")
    state = torch.load(tmp_path / "out.pt", weights_only=True)
    assert content(state) == content(tensors(0))
    assert torch.equal(state["wide"], torch.full([2], 0.5, dtype=torch.complex128))
