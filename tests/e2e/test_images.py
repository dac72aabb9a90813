"""resnet18 and the image-folder reader."""

import shutil

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from support.cluster import digest, probe

KINDS = [("RGB", "jpg"), ("L", "JPEG"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png")]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for split in ("train", "val"):
        for label, name in enumerate(("cat", "chien d'été", "eel")):
            (root / split / name).mkdir(parents=True)
            (root / split / name / "notes.txt").touch()
            for index, (mode, ending) in enumerate(KINDS):
                pixels = random.integers(0, 128, (64, 64 + 8 * index, 3), dtype=np.uint8)
                pixels[..., label] += 127
                Image.fromarray(pixels).convert(mode).save(
                    root / split / name / f"{index}.{ending}"
                )
    return root


def resnet(data, **fields):
    command = ["ballast-train", "--model=resnet18", f"--data={data}", "--image-size=40"]
    sgd = {"kind": "sgd", "lr": 0.001}
    return probe(
        spec={"command": command}, steps=2, global_batch=9, replicas=3, optimizer=sgd, **fields
    )


def test_augmented_training_gives_the_same_bits_and_torchvisions_model(cluster, pictures, tmp_path):
    job = cluster.train(resnet(pictures, loader_workers=0))
    assert digest(cluster.train(resnet(pictures, workers=2, loader_workers=3))) == digest(job)

    out = tmp_path / "model.safetensors"
    cluster.cli("checkpoint", "export", job["latest_checkpoint"]["uri"], out)
    model = torchvision.models.resnet18(num_classes=3).eval()
    model.load_state_dict(load_file(out), strict=True)
    steps = torchvision.transforms
    normalize = steps.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    transform = steps.Compose([steps.CenterCrop(56), steps.ToTensor(), steps.Resize(40), normalize])
    images, labels = zip(
        *torchvision.datasets.ImageFolder(pictures / "val", transform), strict=True
    )
    loss = torch.nn.functional.cross_entropy(model(torch.stack(images)), torch.tensor(labels))
    assert job["metrics"]["eval_count"] == 15
    assert job["metrics"]["eval_loss"] == pytest.approx(loss.item(), rel=1e-3)


def test_augmentation_differs_from_one_epoch_to_the_next(cluster, pictures):
    command = ["ballast-train", "--model=mlp", f"--data={pictures}", "--image-size=8"]
    still = {"kind": "sgd", "lr": 0}
    spec = probe(
        spec={"command": command}, global_batch=15, steps=3, shuffle=False, optimizer=still
    )
    assert len({values["loss"] for _, values in cluster.values(cluster.train(spec)["id"])}) == 3


@pytest.mark.parametrize("name", ["0.jpg", "3.png", "4.png"])
def test_an_unreadable_image_is_named(cluster, pictures, tmp_path, name):
    bad = shutil.copytree(pictures, tmp_path / "copy") / "train/cat" / name
    whole = bad.read_bytes()
    bad.write_bytes(b"<html>" if name == "4.png" else whole[: len(whole) // 2])
    assert f"cannot read the image {bad}" in cluster.fail(resnet(tmp_path / "copy"))["message"]
