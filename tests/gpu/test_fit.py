"""Whole jobs on real GPUs, through a local cluster."""

import os

import numpy as np
import pytest
import torch
from support import zoo
from support.cluster import Cluster, digest, probe
from support.scripts import fit_probe, kill_and_resize, tiny_script

import ballast

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

WORKERS = 3
ON_GPU = {"device": "gpu"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It has at least three GPU slots. With fewer GPUs, three nodes share them."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    shared = Cluster(tmp_path_factory.mktemp("cluster")).up(0)
    try:
        if count >= WORKERS:
            shared.add_node("all", CUDA_VISIBLE_DEVICES=",".join(visible))
        else:
            # NCCL lets ranks share a GPU only if it takes them for different hosts.
            shared.env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            for i in range(WORKERS):
                name = f"node{i}"
                shared.add_node(name, CUDA_VISIBLE_DEVICES=visible[i % count], NCCL_HOSTID=name)
        yield shared
    finally:
        shared.close()


def test_the_agent_finds_the_gpus_that_cuda_does(cluster):
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    slots = [slot for node in cluster.nodes().values() for slot in node["slots"]]
    assert {(s["id"], s["model"]) for s in slots} == {(f"GPU-{g.uuid}", g.name) for g in gpus}
    assert all(int(slot["memory_total_bytes"]) > 0 and not slot["fault"] for slot in slots)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_resume_on_three_workers_gives_the_bits_of_one(cluster, precision):
    reference = cluster.train(fit_probe(precision=precision, spec=ON_GPU))
    half = cluster.train(fit_probe(precision=precision, steps=6, workers=2, spec=ON_GPU))
    resumed = cluster.resume(half, WORKERS, "training.steps=12")
    assert [point["workers"] for point in cluster.points(half["id"])] == [2] * 6 + [WORKERS] * 6
    # A step that is skipped has no norm, and float16 starts with some.
    assert "grad_norm" in cluster.values(half["id"])[-1][1]
    assert digest(resumed) == digest(reference)
    assert resumed["same_bits"]


def test_a_kill_and_a_resize_change_no_bit(cluster, tmp_path):
    spec = fit_probe(eval_every_steps=5, spec=ON_GPU)
    reference = cluster.train(spec)
    job = kill_and_resize(cluster, spec, tmp_path / "gates")
    assert digest(job) == digest(reference)
    assert cluster.values(job["id"]) == cluster.values(reference["id"])
    assert cluster.events(job["id"], "RESTORE") == []


def test_every_feature_at_once_equals_plain_pytorch_on_the_cpu(cluster):
    fields = {"workers": WORKERS, "steps": 5, "precision": "float64", "shuffle": False}
    job = cluster.train(fit_probe("everything", spec=ON_GPU, **fields))
    expected = zoo.make(*zoo.FEATURES).double()
    zoo.train_plainly(expected, zoo.rows(50), 16, 5, zoo.adam(expected))
    ours = zoo.make(*zoo.FEATURES).double()
    ballast.load(ours, job["latest_checkpoint"]["uri"])
    zoo.assert_close(ours, expected)


@pytest.mark.parametrize(("model", "precision"), [("cnn", "float32"), ("resnet18", "bfloat16")])
def test_a_stock_model_on_every_worker_count(cluster, images, model, precision):
    spec = ON_GPU | {"command": ["ballast-train", f"--model={model}", f"--data={images[0]}"]}
    fields = {"global_batch": 37, "steps": 6, "precision": precision, "spec": spec}
    jobs = [cluster.train(probe(workers=n, **fields)) for n in range(1, WORKERS + 1)]
    assert len({digest(job) for job in jobs}) == 1
    assert all(job["same_bits"] for job in jobs)


def test_a_step_that_runs_out_of_memory_is_offloaded_and_keeps_its_bits(cluster):
    # Its activations are 3.6 GB, and all else is under 1 GB.
    options = ("width=512", "depth=48")
    fields = {"global_batch": 16384, "steps": 2, "loader_workers": 0}
    reference = cluster.train(fit_probe(*options, spec=ON_GPU, **fields))
    fraction = 2e9 / torch.cuda.get_device_properties(0).total_memory
    capped = ON_GPU | {"env": {"PYTORCH_ALLOC_CONF": f"per_process_memory_fraction:{fraction:f}"}}
    job = cluster.train(fit_probe(*options, spec=capped, **fields))
    assert "offloads its replicas' activations" in cluster.events(job["id"], "WARNING")[0]
    assert digest(job) == digest(reference)


ODD_TENSORS = """
    def make():
        model = nn.Linear(1, 1, bias=False).cuda()
        noise = torch.randint(256, (700_000,), dtype=torch.uint8, device="cuda")
        # Empty, shorter than a word, not aligned, and of several chunks with a tail.
        for i, part in enumerate([noise[:0], noise[:5], noise[3:4100], noise[8:]]):
            model.register_parameter(f"odd{i}", nn.Parameter(part, requires_grad=False))
        torch.save([each.detach().cpu().clone() for each in model.parameters()], sys.argv[1])
        return model
"""


def gpu_hash(place, tensor):
    raw = tensor.view(-1).view(torch.uint8).numpy()
    whole = len(raw) // 8 * 8
    x = np.concatenate([raw[:whole].view(np.uint64), raw[whole:].astype(np.uint64)])
    x += (np.arange(len(x), dtype=np.uint64) + (place << 40) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return int((x ^ (x >> 31)).sum())


def test_the_fingerprint_is_the_hash_that_the_kernel_describes(cluster, tmp_path):
    spec = tiny_script(tmp_path, ODD_TENSORS, model="make", steps=1) | ON_GPU
    job = cluster.train(spec | {"command": [*spec["command"], str(tmp_path / "first.pt")]})
    expected = sum(gpu_hash(*each) for each in enumerate(torch.load(tmp_path / "first.pt")))
    assert cluster.points(job["id"])[0]["fingerprint"] == f"{expected % 2**64:016x}"
