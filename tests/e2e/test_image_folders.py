"""Which files of an image folder are read, and as what pixels."""

import struct
import zlib

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from support.cluster import probe

SIDE, CROP = 16, 14


def add(folder, count=2, ending="png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image = Image.new("RGB", (SIDE, SIDE), (index, 9, 9))
        image.save(folder / f"{index}.{ending}", "PNG" if ending == "png" else "JPEG")


def add_classes(folder, count=2):
    for name in ("ant", "bee", "cat"):
        add(folder / name, count)


def spec(data):
    command = ["ballast-train", "--model=mlp", f"--data={data}", f"--image-size={CROP}"]
    still = {"kind": "sgd", "lr": 0}
    return probe(spec={"command": command}, steps=1, global_batch=2, replicas=1, optimizer=still)


def weights(cluster, job, folder):
    out = folder / ".weights.safetensors"
    cluster.cli("checkpoint", "export", job["latest_checkpoint"]["uri"], out)
    return load_file(out)


def classes(cluster, job, folder):
    return len(weights(cluster, job, folder)["fc3.bias"])


@pytest.mark.parametrize(
    "splits",
    [
        ("Train", "Test"),
        ("training", "testing"),
        ("train", "valid", "test"),
        ("TRAIN", "validation"),
        ("training_set", "test_set"),
        ("seg_train", "seg_test", "seg_pred"),
    ],
    ids="-".join,
)
def test_the_usual_names_of_splits_are_not_classes(cluster, tmp_path, splits):
    for count, name in enumerate(splits, 1):
        add_classes(tmp_path / name, count)
    job = cluster.train(spec(tmp_path))
    assert classes(cluster, job, tmp_path) == 3
    assert job["metrics"]["eval_count"] == 6


def test_a_class_may_be_called_train(cluster, tmp_path):
    for name in ("bus", "car", "plane", "train"):
        add(tmp_path / name)
    job = cluster.train(spec(tmp_path))
    assert classes(cluster, job, tmp_path) == 4
    assert cluster.events(job["id"], "WARNING") == []


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["Train", "Test"], "Train has no class folders"),
        (["val/ant", "test/ant"], "no folder for training"),
        (["unzipped/train/ant", "unzipped/val/ant"], "only one class, unzipped"),
        (["Train/ant", "training/ant"], "several folders for training: Train, training"),
    ],
)
def test_splits_that_cannot_be_used_are_refused(cluster, tmp_path, folders, message):
    for name in folders:
        add(tmp_path / name)
    assert message in cluster.fail(spec(tmp_path))["message"]


def test_what_is_left_out_is_counted_beside_the_classes(cluster, tmp_path):
    data = tmp_path / "data"
    add(tmp_path / "elsewhere", 4)
    for split in (data / "train", data / "val"):
        add_classes(split)
        add(split / "__MACOSX/ant")
        add(split / "ant/__MACOSX")
        add(split / "ant/.ipynb_checkpoints")
        (split / "empty").mkdir()
        add(split / "bee", 1, "jfif")
        (split / "bee/photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
        (split / "cat/more").symlink_to(tmp_path / "elsewhere")
        (split / "cat/loop").symlink_to(split)
    job = cluster.train(spec(data))
    assert classes(cluster, job, tmp_path) == 3
    assert job["metrics"]["eval_count"] == 11
    (event,) = cluster.events(job["id"], "WARNING")
    assert "train has 11 images in 3 classes: ant 2, bee 3, cat 6" in event
    for left_out in ("2 .heic files", "train/empty", "train/cat/loop"):
        assert left_out in event.partition("Left out")[2]


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(colour, depth, *chunks, interlaced=False):
    """Pillow cannot write most of these."""
    random = np.random.default_rng([colour, depth])
    bits = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour] * depth
    adam7 = [(2, 2), (2, 2), (4, 2), (4, 4), (8, 4), (8, 8), (16, 8)]
    rows = b"".join(
        b"\0" + random.bytes((width * bits + 7) // 8)
        for width, height in (adam7 if interlaced else [(SIDE, SIDE)])
        for _ in range(height)
    )
    header = struct.pack(">IIBBBBB", SIDE, SIDE, depth, colour, 0, 0, interlaced)
    parts = [chunk(b"IHDR", header), *chunks, chunk(b"IDAT", zlib.compress(rows))]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts) + chunk(b"IEND", b"")


LINEAR = chunk(b"gAMA", struct.pack(">I", 100_000))
PALETTE = chunk(b"PLTE", np.random.default_rng(0).bytes(768))
CLEAR = chunk(b"tRNS", bytes(range(0, 200, 2)))
PNGS = {
    "gamma": [png(0, 8, LINEAR), png(2, 8, LINEAR), png(3, 8, LINEAR, PALETTE), png(6, 8, LINEAR)],
    "16 bits": [png(2, 16), png(4, 16), png(6, 16), png(2, 16, LINEAR, interlaced=True)],
    "16 bits of grey": [png(0, 16), png(0, 16, interlaced=True)],
    "palette and alpha": [
        *(png(0, depth) for depth in (1, 2, 4)),
        png(3, 4, chunk(b"PLTE", bytes(range(0, 240, 5)))),
        png(3, 8, PALETTE, CLEAR),
        png(0, 8, chunk(b"tRNS", b"\0\7")),
        png(4, 8),
        png(6, 8, interlaced=True),
    ],
}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("kind", PNGS)
def test_a_png_gives_torchvisions_pixels(cluster, tmp_path, kind):
    add_classes(tmp_path / "train")
    (tmp_path / "val/ant").mkdir(parents=True)
    for index, content in enumerate(PNGS[kind]):
        (tmp_path / f"val/ant/{index}.png").write_bytes(content)
    job = cluster.train(spec(tmp_path))

    steps = torchvision.transforms
    normalize = steps.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    transform = steps.Compose([steps.CenterCrop(CROP), steps.ToTensor(), normalize])
    images, labels = zip(
        *torchvision.datasets.ImageFolder(tmp_path / "val", transform), strict=True
    )
    state, values = weights(cluster, job, tmp_path), torch.stack(images).flatten(1)
    for name in ("fc1", "fc2", "fc3"):
        values = values if name == "fc1" else values.relu()
        values = values @ state[f"{name}.weight"].T + state[f"{name}.bias"]
    loss = torch.nn.functional.cross_entropy(values, torch.tensor(labels))
    assert job["metrics"]["eval_loss"] == pytest.approx(loss.item(), rel=1e-6)
    warnings = cluster.events(job["id"], "WARNING")
    assert ["above 255" in each for each in warnings] == [True] * (kind == "16 bits of grey")
