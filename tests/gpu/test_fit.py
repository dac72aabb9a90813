"""ballast.fit on real GPUs, through a local cluster."""

import os

import pytest
import torch
from support.cluster import digest
from support.scripts import fit_probe


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_resume_on_every_gpu_gives_the_bits_of_one(new_cluster):
    count = min(4, torch.cuda.device_count())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    cluster = new_cluster(CUDA_VISIBLE_DEVICES=visible).up(0)
    reference = cluster.train(fit_probe(spec={"device": "gpu"}))
    half = cluster.train(fit_probe(steps=6, spec={"device": "gpu"}))
    assert digest(cluster.resume(half, count, "training.steps=12")) == digest(reference)
