"""The engine against plain PyTorch."""

import pytest
import torch
from safetensors.torch import load_file
from support import oracle
from support.cluster import probe

TOLERANCE = 1e-9
SGD = {"kind": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}


def assert_matches(cluster, model, loss, spec):
    spec["training"] |= {"precision": "float64", "shuffle": False, "steps": 20}
    training = spec["training"]
    # A step that moves nothing gives the initial weights.
    still = {"steps": 1, "optimizer": {"kind": "sgd", "lr": 0}}
    start = cluster.train(spec | {"workers": 1, "training": training | still})
    initial = oracle.read_checkpoint(start["latest_checkpoint"]["uri"])
    model.double()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(initial[f"model/{name}"])
    expected, losses = oracle.train(model, loss, training)

    job = cluster.train(spec)
    actual = oracle.read_checkpoint(job["latest_checkpoint"]["uri"])
    for name, value in expected.items():
        assert (actual.pop(name).double() - value.double()).abs().max() <= TOLERANCE, name
    # PyTorch makes no optimizer state for a parameter that never had a gradient.
    assert all(name.startswith("optimizer/never/") and not t.any() for name, t in actual.items())
    reported = [values["loss"] for _, values in cluster.values(job["id"])]
    assert reported == pytest.approx(losses, abs=TOLERANCE, rel=0)


def stock(model, images, **options):
    command = ["ballast-train", f"--model={model}", "--dropout=0", f"--data={images[0]}"]
    return probe(spec={"command": command}, **options)


@pytest.mark.parametrize(
    "training",
    [
        {"optimizer": SGD | {"lr": 0.01}},
        {
            "optimizer": SGD | {"lr": 0.01, "nesterov": True},
            "accumulation": 2,
            "schedule": {"kind": "step", "step_size": 7, "gamma": 0.5},
        },
        {
            "optimizer": {"kind": "adam", "lr": 0.001, "weight_decay": 0.01, "eps": 1e-6},
            "schedule": {"kind": "linear", "warmup_steps": 3, "final_factor": 0.1},
        },
        {
            "optimizer": {
                "kind": "adamw",
                "lr": 0.001,
                "betas": [0.8, 0.95],
                "eps": 1e-6,
                "groups": [{"match": ["*.bias", "bn*"], "weight_decay": 0, "lr": 0.002}],
            },
            "schedule": {"kind": "cosine", "warmup_steps": 3},
            "clip_grad_norm": 1.0,
            "ema_decay": 0.9,
        },
    ],
    ids=["sgd", "nesterov-accumulation", "adam", "adamw-groups-clip-ema"],
)
def test_cnn_with_channels_last_gradients_in_fused_optimizers(cluster, images, training):
    spec = stock("cnn", images, workers=3, global_batch=27, **training)
    assert_matches(cluster, oracle.Cnn(), oracle.classifier_loss(*images[1]["train"]), spec)


def test_mlp(cluster, images):
    spec = stock("mlp", images, workers=2, optimizer=SGD)
    assert_matches(cluster, oracle.Mlp(), oracle.classifier_loss(*images[1]["train"]), spec)


@pytest.mark.parametrize(
    ("options", "training"),
    [
        pytest.param([], {"global_batch": 4}, id="one-row-each"),
        pytest.param([], {"global_batch": 5, "replicas": 3}, id="shares-of-2-2-1"),
        pytest.param(["detections"], {"global_batch": 20}, id="a-layer-with-uneven-rows"),
        pytest.param(["detections"], {"global_batch": 10, "replicas": 5}, id="a-layer-with-0-rows"),
        pytest.param(["unused"], {"global_batch": 4}, id="parameters-that-none-or-one-uses"),
        pytest.param(["tokens"], {"global_batch": 8, "replicas": 8}, id="token-weights"),
        pytest.param(["twice", "tied", "instance-norm"], {}, id="reuse-and-instance-norm"),
    ],
)
def test_awkward_models(cluster, options, training):
    spec = probe(*options, workers=3, optimizer=SGD, **training)
    assert_matches(cluster, oracle.Probe(*options), oracle.Probe.loss, spec)


def test_an_exported_model_loads_strictly_and_scores_what_the_job_reported(
    cluster, images, tmp_path
):
    sgd = {"kind": "sgd", "lr": 0.01, "momentum": 0.9}
    job = cluster.train(stock("cnn", images, workers=4, steps=30, optimizer=sgd, ema_decay=0.5))
    pixels, labels = (torch.from_numpy(array) for array in images[1]["t10k"])
    for flags, metric in (([], "eval_accuracy"), (["--ema"], "eval_ema_accuracy")):
        out = tmp_path / "model.safetensors"
        cluster.cli("checkpoint", "export", job["latest_checkpoint"]["uri"], out, *flags)
        model = oracle.Cnn().eval()
        model.load_state_dict(load_file(out), strict=True)
        right = (model(pixels.unsqueeze(1) / 255).argmax(1) == labels).sum().item()
        assert right / len(labels) == job["metrics"][metric]
        assert 0.5 < right / len(labels) < 1
