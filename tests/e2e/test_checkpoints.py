"""Checkpoints as a user meets them."""

import json
import shutil
from pathlib import Path

import pytest
from support.cluster import digest, probe


def uris(cluster, job):
    return [
        Path(each["uri"]) for each in cluster.json("checkpoint", "list", job["id"])["checkpoints"]
    ]


def damage(uri):
    file = uri / "part-00000.safetensors"
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def test_the_files_do_not_depend_on_the_workers(cluster):
    def files(workers):
        job = cluster.train(probe("width=1100", workers=workers, steps=1))
        return {f.name: f.read_bytes() for f in uris(cluster, job)[0].glob("*.safetensors")}

    alone = files(1)
    assert len(alone) >= 3
    assert files(3) == alone


def test_a_tensor_of_several_chunks_is_restored(cluster):
    job = cluster.resume(
        cluster.train(probe("width=1100", workers=3, steps=1)), 2, "training.steps=2"
    )
    manifest = cluster.json("checkpoint", "inspect", job["latest_checkpoint"]["uri"])
    assert max(len(tensor["chunks"]) for tensor in manifest["tensors"]) == 2
    assert digest(job) == digest(cluster.train(probe("width=1100", steps=2)))


def test_only_the_newest_are_kept_and_no_secret_is_in_them(cluster):
    policy = {"every_steps": 2, "keep": 2, "store": "my store"}
    job = cluster.train(probe(workers=2, checkpoint=policy, spec={"env": {"KEY": "hunter2"}}))
    kept = uris(cluster, job)
    assert sorted((cluster.folder / "my store" / job["id"]).glob("step-*")) == kept
    manifests = [(uri / "manifest.json").read_text() for uri in kept]
    assert [json.loads(text)["progress"]["step"] for text in manifests] == [10, 12]
    assert "hunter2" not in "".join(manifests)


def test_verify_diff_and_export_need_no_server(cluster, new_cluster, tmp_path):
    first, second = uris(cluster, cluster.train(probe(checkpoint={"every_steps": 6})))
    offline = new_cluster()
    assert "whole: step 6" in offline.cli("checkpoint", "verify", first).stdout
    assert "model/fc0.weight" in offline.cli("checkpoint", "inspect", first).stdout
    assert "same bits" in offline.cli("checkpoint", "diff", first, first).stdout
    assert "values differ" in offline.cli("checkpoint", "diff", first, second, status=1).stdout

    damage(first)
    out = tmp_path / "out.safetensors"
    for words in (["verify", first], ["diff", first, first], ["export", first, out]):
        if words[0] == "export":  # It reads the model's bytes only, which the flip has missed.
            (first / "part-00000.safetensors").write_bytes(b"")
        message = offline.cli("checkpoint", *words, status=1).stderr
        assert "is damaged" in message
        assert "part-00000.safetensors" in message
        assert message.count("\n") == 1
    assert not out.exists()
    assert "no checkpoint at" in offline.cli("checkpoint", "verify", tmp_path, status=1).stderr


def test_all_workers_fall_back_from_a_damaged_checkpoint(cluster):
    job = cluster.train(probe(steps=6, checkpoint={"every_steps": 3}))
    damage(uris(cluster, job)[-1])
    job = cluster.resume(job, 3, "training.steps=12")
    assert digest(job) == digest(cluster.train(probe()))
    assert "is damaged" in cluster.events(job["id"], "WARNING")[0]
    assert "restored step 3" in cluster.events(job["id"], "RESTORE")[0]


def test_with_no_whole_checkpoint_the_job_fails_and_never_starts_over(cluster, tmp_path):
    job = cluster.train(probe(steps=6))
    (uri,) = uris(cluster, job)
    shutil.move(uri, tmp_path / "away")
    for _ in range(2):
        cluster.cli("resume", job["id"], "--workers", 3, "--set", "training.steps=12")
        assert "there is no checkpoint at" in cluster.cli("wait", job["id"], status=1).stderr
    shutil.move(tmp_path / "away", uri)
    assert digest(cluster.resume(job, 2)) == digest(cluster.train(probe()))


def test_a_checkpoint_that_another_job_goes_on_from_is_kept(cluster):
    job = cluster.train(probe(steps=3, checkpoint={"keep": 1}))
    (uri,) = uris(cluster, job)
    # The borrower waits in the queue while its source moves on.
    words = ("--from", uri, "--set", "node_selector.rack=none")
    borrower = cluster.cli("resume", *words).stdout.strip()
    cluster.resume(job, 1, "training.steps=6")
    cluster.cli("checkpoint", "verify", uri)
    cluster.cli("cancel", borrower)


def test_a_checkpoint_that_a_waiting_job_starts_from_is_kept(cluster):
    job = cluster.train(probe(steps=3, checkpoint={"keep": 1}))
    (uri,) = uris(cluster, job)
    borrower = cluster.submit(probe(init_from=str(uri), spec={"node_selector": {"rack": "none"}}))
    cluster.resume(job, 1, "training.steps=6")
    cluster.cli("checkpoint", "verify", uri)
    cluster.cli("cancel", borrower)
    cluster.resume(job, 1, "training.steps=9")
    assert not uri.exists()


def test_init_from_reaches_every_worker_and_only_the_first_start(cluster):
    source = uris(cluster, cluster.train(probe(steps=3)))[0]
    reference = cluster.train(probe(init_from=str(source), ema_decay=0.9))
    assert digest(reference) != digest(cluster.train(probe(ema_decay=0.9)))
    half = cluster.train(probe(init_from=str(source), ema_decay=0.9, workers=3, steps=6))
    assert digest(cluster.resume(half, 2, "training.steps=12")) == digest(reference)
    going_on = {"path": str(source), "continue_training": True}
    assert digest(cluster.train(probe(init_from=going_on, workers=2))) == digest(
        cluster.train(probe())
    )


@pytest.mark.parametrize("best", ["lowest", "highest"])
def test_the_best_and_the_milestones_stay_beside_the_newest(cluster, best):
    policy = {
        "keep": 1,
        "keep_every_steps": 7,
        "keep_best": {"metric": "eval_loss", "best": best, "count": 2},
    }
    job = cluster.train(probe(workers=2, steps=20, eval_every_steps=3, checkpoint=policy))
    scores = {
        step: values["eval_loss"]
        for step, values in cluster.values(job["id"])
        if "eval_loss" in values
    }
    winners = sorted(scores, key=scores.get, reverse=best == "highest")[:2]
    kept = uris(cluster, job)
    assert [int(uri.name.split("-")[1]) for uri in kept] == sorted({7, 14, 20, *winners})
    assert sorted(kept[0].parent.glob("step-*")) == kept
