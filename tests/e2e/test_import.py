"""Other tools' files, as PyTorch itself writes and reads them."""

import argparse
import collections
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.cluster import Cluster
from torch import nn

import ballast


def net(seed=0):
    torch.manual_seed(seed)
    layers = {"conv": nn.Conv2d(2, 3, 3), "norm": nn.BatchNorm2d(3), "head": nn.Linear(3, 4)}
    return nn.Sequential(collections.OrderedDict(layers))


RAW, EMA = net(1).state_dict(), net(2).state_dict()


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0, equal_nan=True)


class Files:
    def __init__(self, folder):
        self.folder, self.cli = folder, Cluster(folder).cli
        self.count = 0

    def new(self, suffix=""):
        self.count += 1
        return self.folder / f"{self.count}{suffix}"

    def save(self, value, **options):
        torch.save(value, path := self.new(".pth.tar"), **options)
        return path

    def imported(self, path, *flags):
        """Its tensors after `checkpoint import` and an export, and what the import said."""
        said = self.cli("checkpoint", "import", path, uri := self.new(), *flags).stdout
        self.cli("checkpoint", "export", uri, out := self.new(".pt"))
        return torch.load(out, weights_only=True), said

    def refusal(self, path):
        error = self.cli("checkpoint", "import", path, uri := self.new(), status=1).stderr
        assert not uri.exists()
        return error


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def loaded(path, model=None, **options):
    model = net() if model is None else model
    ballast.load(model, path, **options)
    return model.state_dict()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_layout_in_memory_gives_torch_loads_values(files, zipped, protocol):
    base = torch.randn(1100, 1000)
    tensors = {
        "whole": base,
        "transposed": base.t(),
        "sliced": base[5:50:3, 7::11],
        "expanded": base[0, :4].expand(3, 4),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "empty": torch.zeros(0, 3),
        "scalar": base[3, 3],
        "parameter": nn.Parameter(torch.randn(2)),
    }
    dtypes = [
        torch.half,
        torch.bfloat16,
        torch.double,
        torch.bool,
        torch.int8,
        torch.long,
        torch.cfloat,
    ]
    dtypes += [torch.float8_e4m3fn, torch.uint16] if zipped else []
    tensors |= {str(dtype): (torch.rand(5) * 9).to(dtype) for dtype in dtypes}
    path = files.save(tensors, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    assert_same(files.imported(path)[0], tensors)


@pytest.mark.parametrize("tag", ["cuda:7", "mps"])
def test_the_device_that_saved_a_tensor_does_not_matter(files, monkeypatch, tag):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: tag)
    path = files.save(RAW)
    assert tag.encode() in path.read_bytes()
    assert_same(loaded(path), RAW)


def test_wrappers_names_go_in_any_order_and_place(files):
    state = {
        "_orig_mod.module."
        + name.replace("conv.", "conv._checkpoint_wrapped_module.module."): tensor
        for name, tensor in RAW.items()
    }
    path = files.save(state)
    assert_same(loaded(path), RAW)
    tensors, said = files.imported(path)
    assert_same(tensors, RAW)
    assert "is now conv.weight" in said
    assert_same(
        loaded(path, torch.compile(nn.DataParallel(net()))), prefixed("_orig_mod.module.", RAW)
    )


@pytest.mark.parametrize("name", ["module", "model", "smp_model"])
def test_a_real_submodule_is_not_taken_for_a_wrapper(files, name):
    def make():
        model = nn.Linear(2, 2)
        model.add_module(name, nn.Linear(2, 2))
        return model

    state = make().state_dict()
    for prefix in ("", "module."):
        assert_same(loaded(files.save(prefixed(prefix, state)), make()), state)
    if name == "module":
        assert "the same name without wrappers" in files.refusal(files.save(state))
        with pytest.raises(ballast.Error, match="several tensors are named weight"):
            loaded(
                files.save({"_orig_mod.weight": state["bias"], "module.weight": state["bias"]}),
                nn.Linear(2, 2),
            )


def test_loading_is_strict_but_for_the_patterns(files):
    state = {name.replace("norm.", "nrm."): tensor for name, tensor in RAW.items()}
    path = files.save(state | {"head.weight": torch.ones(9, 3)})
    model = net()
    with pytest.raises(ballast.Error) as caught:
        ballast.load(model, path)
    assert "head.weight is F32 [9, 3] in the file and F32 [4, 3] in the model" in str(caught.value)
    assert "norm.weight is missing from the file (it has nrm.weight)" in str(caught.value)
    assert_same(model.state_dict(), net().state_dict())

    notes = ballast.load(model, path, rename={"nrm.*": "norm.*"}, ignore=["head.weight"])
    assert_same(model.state_dict(), RAW | {"head.weight": net().head.weight.detach()})
    assert "ignored: head.weight" in notes
    old = files.save(
        {k: v for k, v in RAW.items() if k not in ("head.bias", "norm.num_batches_tracked")}
    )
    assert_same(loaded(old, allow_missing="head.*"), RAW | {"head.bias": net().head.bias.detach()})


def test_an_owners_prefix_goes_once_its_other_tensors_are_ignored(files):
    path = files.save({"state_dict": prefixed("model.", RAW) | {"criterion.weight": torch.ones(4)}})
    assert_same(loaded(path, ignore="criterion.*"), RAW)


def test_tied_weights_load_under_one_name_or_both(files):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    for names in (["0.weight"], ["1.weight"], ["0.weight", "1.weight"]):
        value = torch.randn(4, 2)
        state = loaded(files.save({name: value.clone() for name in names}), model)
        assert_same(state, {"0.weight": value, "1.weight": value})
        assert model[1].weight is model[0].weight
    with pytest.raises(ballast.Error, match="tied in the model and differ in the file"):
        loaded(files.save({"0.weight": value, "1.weight": value + 1}), model)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def averaged():
    return torch.optim.swa_utils.AveragedModel(net(2)).state_dict()


LAYOUTS = {
    "torchvision": lambda: {
        "model": RAW,
        "model_ema": averaged(),
        "epoch": 3,
        "args": argparse.Namespace(lr=1.0),
    },
    "timm": lambda: {"state_dict": RAW, "state_dict_ema": EMA, "arch": "net", "version": 2},
    "mmengine": lambda: {
        "meta": {"iter": 9},
        "state_dict": EMA,
        "ema_state_dict": {"steps": torch.tensor(9)} | prefixed("module.", RAW),
        "message_hub": {"loss": argparse.Namespace(history=np.arange(3.0))},
    },
    "lightning": lambda: {"state_dict": EMA, "current_model_state": RAW},
    "own names": lambda: {"unet": RAW, "ema": EMA},
    "yolo": lambda: {"model": net(1), "ema": net(2), "updates": 5, "optimizer": None},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_raw_and_averaged_weights_are_told_apart_and_no_code_runs(files, layout):
    path = files.save(LAYOUTS[layout]() | {"trap": Trap(files.folder / "sprung")})
    for flags, state, choice in [
        ([], RAW, "took the raw"),
        (["--ema"], EMA, "took the moving average"),
    ]:
        tensors, said = files.imported(path, *flags)
        assert_same(tensors, state)
        assert choice in said
        assert "trap" in said.partition("left out: ")[2]
        assert_same(loaded(path, ema=bool(flags)), state)
    assert not (files.folder / "sprung").exists()


PLACES = {
    "torchvision": ("model", "model_ema"),
    "timm": ("state_dict", "state_dict_ema"),
    "mmengine": ("ema_state_dict", "state_dict"),
    "lightning": ("current_model_state", "state_dict"),
    "own names": ("unet", "ema"),
    "yolo": ("model", "ema"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_key_never_swaps_the_raw_weights_and_the_average(files, layout):
    path, (raw, average) = files.save(LAYOUTS[layout]()), PLACES[layout]
    assert_same(loaded(path, key=raw), RAW)
    assert_same(loaded(path, key=raw, ema=True), EMA)
    assert_same(loaded(path, key=average, ema=True), EMA)
    tensors, said = files.imported(path, "--key", average)
    assert_same(tensors, EMA)
    assert f"moving average: 9 tensors in {average}" in said
    assert "took the raw" not in said


def test_key_is_never_ignored(files):
    critic = nn.Linear(2, 2)
    path = files.save({"generator": RAW, "critic": critic.state_dict(), "ema": EMA})
    assert_same(loaded(path, key="generator", ema=True), EMA)
    with pytest.raises(ballast.Error, match="no moving average"):
        loaded(path, key="critic", ema=True)
    path = files.save({"model": {"a": RAW, "b": EMA}, "ema": {"a": EMA, "b": RAW}})
    assert_same(loaded(path, key="model.a", ema=True), EMA)
    files.cli("checkpoint", "import", path, uri := files.new(), "--key", "model.a")
    with pytest.raises(ballast.Error, match="no module called ema, only model"):
        loaded(uri, key="ema")


def test_whatever_is_left_out_is_named(files):
    def left_out(path, **options):
        notes = ballast.load(net(), path, **options)
        return {
            name
            for note in notes
            if note.startswith("left out: ")
            for name in note.removeprefix("left out: ").split(", ")
        }

    odd = {"head.scale": 0.5, "config": {"depth": 3, "names": ["a"]}}
    assert left_out(files.save(RAW | odd)) == {"head.scale", "config"}
    assert left_out(files.save({"model": RAW | odd})) == {"model.head.scale", "model.config"}
    assert left_out(files.save({"nets": [RAW, EMA]}), key="nets.0") == {"nets.1"}
    assert left_out(files.save({"model": net(), "ema": averaged()})) == {"ema.n_averaged"}
    many = {f"note{i}": i for i in range(30)}
    assert left_out(files.save({"model": RAW} | many)) == set(many)
    safetensors.torch.save_file(RAW, path := files.new(), {"format": "pt", "scale": "2"})
    assert left_out(path) == {"__metadata__.scale"}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("prefix", ["", "model."])
def test_the_old_names_of_weight_norm_load_as_in_pytorch(files, prefix):
    def make(norm):
        return nn.Sequential(
            norm(nn.Conv1d(2, 3, 2, bias=False)), norm(nn.GRU(2, 2), "weight_hh_l0")
        )

    old = make(nn.utils.weight_norm).state_dict()
    expected = make(nn.utils.parametrizations.weight_norm)
    expected.load_state_dict(old)
    model = make(nn.utils.parametrizations.weight_norm)
    assert_same(loaded(files.save(prefixed(prefix, old)), model), expected.state_dict())


def test_the_old_names_of_spectral_norm_are_refused_as_in_pytorch(files):
    old = nn.utils.spectral_norm(nn.Linear(2, 3)).state_dict()
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 3))
    with pytest.raises(RuntimeError, match="weight_orig"):
        model.load_state_dict(old)
    with pytest.raises(ballast.Error, match="weight_orig is not in the model"):
        ballast.load(model, files.save(old))


def test_a_whole_half_precision_module_with_no_raw_weights(files):
    module = net(2).half()
    module.register_buffer("cache", torch.ones(1), persistent=False)
    path = files.save({"model": None, "ema": module})
    assert_same(loaded(path), net(2).half().float().state_dict())
    assert "the average stands for them" in files.imported(path)[1]


def test_guided_diffusions_files_side_by_side(files):
    torch.save(RAW, files.folder / "model000120.pt")
    torch.save(torch.optim.Adam(net().parameters()).state_dict(), files.folder / "opt000120.pt")
    torch.save(EMA, files.folder / "ema_0.999_000120.pt")
    assert "step 120 in its name" in files.imported(files.folder / "model000120.pt")[1]
    assert_same(loaded(files.folder / "model000120.pt", ema=True), EMA)


def test_key_chooses_among_several_networks(files):
    path = files.save({"model": RAW, "net": EMA})
    assert "Choose one with `key`" in files.refusal(path)
    assert_same(files.imported(path, "--key", "net")[0], EMA)


def test_what_is_no_checkpoint_is_named(files):
    whole, old = (
        files.save(RAW).read_bytes(),
        files.save(RAW, _use_new_zipfile_serialization=False).read_bytes(),
    )
    at = whole.index(RAW["conv.weight"].numpy().tobytes())
    for content, what in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (whole[:-100], "cut-off download"),
        (old[:-10], "cut-off download"),
        (safetensors.torch.save(RAW)[:-1], "cut-off download"),
        (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], "does not match its checksum"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (tarfile.TarInfo("sys_info").tobuf(), "tar archive"),
        (b"", "empty"),
    ]:
        (path := files.new()).write_bytes(content)
        assert what in files.refusal(path)
    assert "FSDP" in files.refusal(files.save({"layer._flat_param": torch.ones(9)}))
    assert "not a dense tensor" in files.refusal(files.save({"a": torch.eye(2).to_sparse()}))
    torch.jit.save(torch.jit.script(net()), path := files.new())
    assert "TorchScript" in files.refusal(path)


def test_an_archive_that_was_zipped_again_still_reads(files):
    with (
        zipfile.ZipFile(files.save(RAW)) as old,
        zipfile.ZipFile(path := files.new(), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(loaded(path), RAW)


SAMPLES = Path(os.environ.get("BALLAST_SAMPLE_CHECKPOINTS", "/nonexistent"))
WITHOUT_WEIGHTS = (
    "SOURCES",
    "optimizer",
    "rng_state",
    "scheduler",
    "trainer_state",
    "training_args",
)


def flattened(value, prefix=""):
    if isinstance(value, torch.Tensor):
        return {prefix.removesuffix(".").removeprefix("module.") or "tensor": value.detach()}
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else []
    )
    return {k: v for key, item in items for k, v in flattened(item, f"{prefix}{key}.").items()}


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="BALLAST_SAMPLE_CHECKPOINTS names no folder")
def test_real_files_from_public_repositories(files):
    paths = [
        path for path in SAMPLES.rglob("*.*") if path.is_file() and path.stem not in WITHOUT_WEIGHTS
    ]
    assert paths
    for path in paths:
        if path.suffix == ".safetensors":
            expected = safetensors.torch.load_file(path)
        else:
            expected = torch.load(path, map_location="cpu", weights_only=True)
        tensors, said = files.imported(path)
        key = said.partition("\n")[0].partition(" in ")[2]
        assert_same(tensors, flattened(expected[key] if key else expected))
