"""Jobs with sharded state, and their unsharded twins."""

import functools

from support.cluster import digest, probe
from support.scripts import SUPPORT, python_job

SHARDED = {"sharding": "optimizer"}
SIZE = {"steps": 6, "replicas": 5, "global_batch": 13, "eval_every_steps": 2, "ema_decay": 0.9}
ADAMW = {"kind": "adamw", "lr": 0.01}


def transformer(form, optimizer, *options, **fields):
    usual = SIZE | {"loader_workers": 0}
    if form == "fit":
        usual["clip_grad_norm"] = 0.1
    if optimizer == "job":
        usual["optimizer"] = ADAMW
    return python_job(SUPPORT / "sharding_probe.py", form, optimizer, *options, **usual | fields)


def task(*options, **fields):
    usual = SIZE | {"clip_grad_norm": 0.1, "optimizer": ADAMW}
    return probe("dropout=0.2", *options, **usual | fields)


def cpp_loop(*options, **fields):
    return probe("loop", "depth=1", "dropout=0.2", *options, **SIZE | fields)


@functools.cache
def unsharded(cluster, make, *options, **fields):
    job = cluster.train(make(*options, sharding="none", **fields))
    return digest(job), cluster.values(job["id"])


def assert_same(cluster, job, expected, restores=0):
    assert (digest(job), cluster.values(job["id"])) == expected
    assert job["same_bits"]
    assert len(cluster.events(job["id"], "RESTORE")) == restores
