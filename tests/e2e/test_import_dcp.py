"""Folders of torch.distributed.checkpoint, against the state that PyTorch itself gathers."""

import contextlib
import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import fsdp_run, zoo
from support.cluster import Cluster
from support.s3 import S3
from torch import nn
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.state_dict import get_state_dict

import ballast


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    command = [sys.executable, "-m", "support.fsdp_run", folder]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=300)
    return folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path / "home"))


class Importer:
    def __init__(self, folder, **environment):
        self.folder, self.cli = folder, Cluster(folder, **environment).cli
        self.uri = folder / "imported"

    def run(self, path, *flags):
        """What the import said."""
        shutil.rmtree(self.uri, ignore_errors=True)
        return self.cli("checkpoint", "import", path, self.uri, *flags).stdout

    def weights(self):
        self.cli("checkpoint", "export", self.uri, out := self.folder / "exported.pt")
        return torch.load(out, weights_only=True)

    def assert_same_as(self, state):
        """Compares all tensors and the step with an import of `state` from one plain file."""
        torch.save(state, whole := self.folder / "whole.pt")
        self.cli("checkpoint", "import", whole, expected := self.folder / "expected")
        ours, theirs = (
            json.loads((each / "manifest.json").read_text()) for each in (self.uri, expected)
        )
        assert (ours["tensors"], ours["progress"]) == (theirs["tensors"], theirs["progress"])
        return [each["name"] for each in ours["tensors"]]

    def refusal(self, path):
        error = self.cli("checkpoint", "import", path, self.uri, status=1).stderr
        assert not self.uri.exists()
        return error


@pytest.fixture
def importer(tmp_path):
    return Importer(tmp_path)


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def gathered(path):
    weights, state = torch.load(path, weights_only=True)
    return {"model": weights, "optimizer": state, "step": fsdp_run.STEPS}


def test_tensors_that_are_cut_in_any_way_come_back_whole(saved, importer):
    importer.run(saved / "shapes")
    assert_same(importer.weights(), torch.load(saved / "shapes.pt"))


@pytest.mark.parametrize(
    ("layout", "notes"),
    [
        ("plain", ["step 3 in step"]),
        ("wrapped", ["step 3 in step", "left out wrappers' names"]),
        ("tutorial", ["looked inside app", "step 3 by the optimizer's count"]),
        ("torchtitan", ["step 3 in train_state.step", "left out: dataloader"]),
        ("lightning", ["step 3 in meta.pt"]),
        ("trainer", ["read pytorch_model_fsdp_0", "optimizer state in optimizer_0"]),
        ("fsdp1", []),
    ],
)
def test_each_tools_layout_gives_the_weights_the_optimizer_and_the_step(
    saved, importer, layout, notes
):
    said = importer.run(saved / layout)
    assert [note for note in notes if note not in said] == []
    expected = gathered(saved / ("fsdp1.pt" if layout == "fsdp1" else "fsdp2.pt"))
    assert_same(importer.weights(), expected["model"])
    assert "optimizer/0.weight/exp_avg_sq" in importer.assert_same_as(expected)


@pytest.mark.parametrize("key", [None, "model", "app.model"])
def test_load_fills_a_plain_model(saved, key):
    ballast.load(model := fsdp_run.make(), saved / "tutorial", **{"key": key} if key else {})
    assert_same(model.state_dict(), gathered(saved / "fsdp2.pt")["model"])


def assert_training_goes_on(path, optimizer=fsdp_run.adam):
    result = ballast.fit(
        model=fsdp_run.make,
        data=fsdp_run.DATA,
        loss=zoo.loss,
        optimizer=optimizer,
        steps=6,
        global_batch=fsdp_run.BATCH,
        replicas=3,
        precision="float64",
        shuffle=False,
        init_from={"path": path, "continue_training": True},
    )
    model = fsdp_run.make()
    zoo.train_plainly(model, fsdp_run.DATA, fsdp_run.BATCH, 6, optimizer(model))
    zoo.assert_close(result.model, model)


@pytest.mark.parametrize("layout", ["tutorial", "torchtitan", "by_position"])
def test_a_job_goes_on_as_plain_pytorch_would(saved, layout):
    assert_training_goes_on(saved / layout)


def test_a_job_goes_on_from_the_import(saved, importer):
    importer.run(saved / "tutorial")
    assert_training_goes_on(importer.uri)


def save(state, folder, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return folder


def test_a_job_goes_on_with_an_optimizer_that_has_no_state(tmp_path):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.01)

    optimizer = sgd(model := fsdp_run.make())
    zoo.train_plainly(model, fsdp_run.DATA, fsdp_run.BATCH, 3, optimizer)
    weights, state = get_state_dict(model, optimizer)
    folder = save({"model": weights, "optim": state, "step": 3}, tmp_path / "dcp")
    assert_training_goes_on(folder, sgd)


class Calibrated(nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_the_average_other_networks_and_extra_state_are_found(tmp_path, importer):
    raw, average, critic = (Calibrated(2, 3) for _ in range(3))
    raw.extra = {"ranges": [torch.ones(2), 5], "pair": (torch.zeros(1), 2), "long": [0.5] * 999}
    average.extra = critic.extra = None
    state = {"model": raw, "ema": average, "nets": [critic.state_dict()]}
    folder = save(state, tmp_path / "dcp", single_file_per_rank=False)
    for options, expected in [({}, raw), ({"ema": True}, average), ({"key": "nets.0"}, critic)]:
        (model := Calibrated(2, 3)).extra = "fresh"
        ballast.load(model, folder, **options)
        assert_same(model.state_dict(), expected.state_dict())
    assert "left out: nets" in importer.run(folder)


def test_memory_does_not_grow_with_the_checkpoint(tmp_path, importer):
    def peak(tensors):
        state = dict.fromkeys(map(str, range(tensors)), torch.ones(2 << 20))
        folder = save(state, tmp_path / f"dcp{tensors}", sync_files=False)
        # A child of this process would inherit its peak.
        script = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        command = ["ballast", "checkpoint", "import", folder, tmp_path / f"out{tensors}"]
        return int(subprocess.check_output([sys.executable, "-c", script, *command]).split()[-1])

    assert peak(32) - peak(2) < 32 << 10  # KiB, for 240 MiB more.


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved / "plain", tmp_path / "copy")


def test_files_that_are_missing_or_damaged_are_named(saved, copied, importer):
    assert "Name the folder" in importer.refusal(copied / "__0_0.distcp")
    assert "Name the folder" in importer.refusal(copied / ".metadata")
    whole = (part := copied / "__2_0.distcp").read_bytes()
    values = gathered(saved / "fsdp2.pt")["model"]["1.weight"][4].numpy().tobytes()
    assert values in whole
    for content, message in [
        (whole[: len(whole) // 2], "__2_0.distcp is cut short"),
        (whole.replace(values, values[::-1]), "1.weight: __2_0.distcp: its entry data/0 does not"),
        (bytes(len(whole)), "__2_0.distcp: it has no torch.save data"),
    ]:
        part.write_bytes(content)
        assert message in importer.refusal(copied)
    part.unlink()
    assert "__2_0.distcp is missing" in importer.refusal(copied)
    for content, message in [
        ((copied / ".metadata").read_bytes()[:999], "cut short"),
        (pickle.dumps({}), "not the Metadata"),
    ]:
        (copied / ".metadata").write_bytes(content)
        assert message in importer.refusal(copied)
    os.truncate(copied / ".metadata", 1 << 30)
    assert "limit of 128 MiB" in importer.refusal(copied)
    (copied / ".metadata").rename(copied / ".metadata.tmp")
    assert "The save did not finish" in importer.refusal(copied)


def test_an_index_that_does_not_add_up_is_refused(copied, importer):
    original = (copied / ".metadata").read_bytes()

    def refusal(part, **changes):
        metadata = pickle.loads(original)
        tensor = metadata.state_dict_metadata["model.1.weight"]
        place = metadata.storage_data[MetadataIndex("model.1.weight", (0, 0))]
        parts = {"tensor": tensor, "type": tensor.properties, "chunk": tensor.chunks[0]}
        vars((parts | {"place": place})[part]).update(changes)
        (copied / ".metadata").write_bytes(pickle.dumps(metadata))
        return importer.refusal(copied)

    assert "model.1.weight has gaps" in refusal("chunk", sizes=(1, 8))
    assert "chunks that overlap, at [0, 0] and [2, 0]" in refusal("chunk", sizes=(3, 8))
    assert "has a chunk of [2, 9] at [0, 0]" in refusal("chunk", sizes=(2, 9))
    assert "has a chunk of [16] at [0, 0]" in refusal("chunk", sizes=(16,))
    assert "in no file" in refusal("chunk", offsets=(1, 0))
    assert "bad shape" in refusal("chunk", offsets=(-1, 0))
    assert "has gaps" in refusal("tensor", size=(1 << 40, 8))
    assert "cannot store" in refusal("tensor", size=(1 << 62, 8))
    assert "torch.qint8" in refusal("type", dtype=torch.qint8)
    assert "is F64 [2, 8] where .metadata says F32" in refusal("type", dtype=torch.float32)
    assert "128 bytes that is stored in 9" in refusal("place", length=9)
    assert "cut short" in refusal("place", length=(1 << 63) - 1)
    assert "impossible place" in refusal("place", offset=-1)
    size = (copied / "__0_0.distcp").stat().st_size
    assert "share bytes" in refusal("place", offset=0, length=size)
    for path in ("../copy/__0_0.distcp", str(copied / "__0_0.distcp"), "..", ""):
        assert "not a file of its folder" in refusal("place", relative_path=path)


class Marker:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_is_run(tmp_path, importer):
    marker = Marker(tmp_path / "ran")
    folder = save({"model": {"w": torch.ones(2)}, "config": marker}, tmp_path / "dcp")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    index = pickle.dumps(dataclasses.replace(metadata, storage_meta=marker))
    (folder / ".metadata").write_bytes(index)
    assert "left out: config" in importer.run(folder)
    assert not marker.path.exists()
    pickle.loads(index)
    assert marker.path.exists()


class Unchanged(StreamTransformExtension):
    """Stands in for ZStandard, whose library is not installed."""

    registry_name = staticmethod(lambda: "stream.unchanged")
    from_descriptor = staticmethod(lambda _: Unchanged())

    def get_descriptor(self):
        return "stream.unchanged/1"

    def transform_to(self, output):
        return output

    def transform_from(self, stream):
        return stream


def test_options_that_are_not_supported_are_named(tmp_path, importer):
    state = {"w": torch.ones(2)}
    folder = save(state, tmp_path / "a", serialization_format=SerializationFormat.SAFETENSORS)
    assert "SerializationFormat.SAFETENSORS" in importer.refusal(folder)
    folder = save(state, tmp_path / "b", _extensions=[Unchanged()])
    assert "extension stream.unchanged/1" in importer.refusal(folder)
    dcp.save(state, checkpoint_id=tmp_path / "c", no_dist=True, use_collectives=False)
    assert "use_collectives=False" in importer.refusal(tmp_path / "c")


@pytest.mark.long
def test_a_folder_on_s3_is_read(saved, tmp_path):
    (tmp_path / "s3").mkdir()
    with contextlib.closing(S3(tmp_path / "s3")) as s3:
        put = ["curl", "-fsS", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user"]
        put += ["{AWS_ACCESS_KEY_ID}:{AWS_SECRET_ACCESS_KEY}".format_map(s3.env)]
        put += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        for file in (saved / "shapes").iterdir():
            url = f"http://127.0.0.1:{s3.minio_port}/bucket/dcp/{file.name}"
            subprocess.run([*put, "-T", file, url], check=True)
        importer = Importer(tmp_path, **s3.env)
        importer.run("s3://bucket/dcp")
    assert_same(importer.weights(), torch.load(saved / "shapes.pt"))
