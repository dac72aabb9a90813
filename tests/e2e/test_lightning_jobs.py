"""The Lightning example, and Lightning jobs that lose and gain workers."""

import csv
import difflib
import os
import re
import runpy
import signal
import sys

import pytest
import torch
from support.cluster import digest, members, until
from support.scripts import EXAMPLES, SUPPORT, Gates, kill_and_resize, python_job

EXAMPLE = EXAMPLES / "lightning_classifier.py"
# An epoch has 28 samples, so its third step is short.
SMALL = ["--pictures=35", "--epochs=2"]
NOT_SET = dict.fromkeys(["global_batch", "steps", "seed"])


def job(*words, **fields):
    return python_job(*words, replicas=3, **NOT_SET | fields)


def rows_in(folder):
    (file,) = folder.glob("lightning_logs/*/metrics.csv")
    with open(file) as lines:
        rows = list(csv.DictReader(lines))
    return [{k: float(v) for k, v in row.items() if v and k != "clock"} for row in rows]


def saved_in(folder):
    return sorted(each.name for each in folder.glob("lightning_logs/*/checkpoints/*"))


def test_the_example_ends_on_one_digest_however_it_is_disturbed(cluster, tmp_path):
    def spec(name):
        return job(EXAMPLE, *SMALL, "--batch-size=4", f"--out={tmp_path / name}")

    steady = cluster.train(spec("steady"))
    disturbed = kill_and_resize(cluster, spec("disturbed"), tmp_path / "gates")
    assert digest(disturbed) == digest(steady)
    assert cluster.values(disturbed["id"]) == cluster.values(steady["id"])
    assert {"val_loss", "train_accuracy_epoch"} <= cluster.values(steady["id"])[2][1].keys()
    assert rows_in(tmp_path / "disturbed") == rows_in(tmp_path / "steady")
    assert saved_in(tmp_path / "disturbed") == saved_in(tmp_path / "steady") != []
    cluster.cli("replay", steady["id"], "--step", steady["step"])
    assert saved_in(tmp_path / "steady") == saved_in(tmp_path / "disturbed")


@pytest.mark.filterwarnings("ignore")
def test_the_example_equals_its_plain_form_on_the_whole_batch(tmp_path, monkeypatch):
    text = EXAMPLE.read_text()
    plain = text.replace("import ballast.lightning\n", "").replace(
        "ballast.lightning.fit(trainer, ", "trainer.fit("
    )
    changes = difflib.ndiff(plain.splitlines(), text.splitlines())
    assert sum(line.startswith("+") for line in changes) <= 3
    assert not re.search(r"^(import ballast|ballast\.)", plain, re.MULTILINE)

    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(EXAMPLES)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that what the script sets is undone.

    def run(name, source, batch_size):
        script = tmp_path / f"{name}.py"
        script.write_text(source)
        words = ["--dropout=0", "--no-shuffle", "--precision=64-true", f"--batch-size={batch_size}"]
        monkeypatch.setattr(sys, "argv", [name, *SMALL, *words, f"--out={tmp_path / name}"])
        return runpy.run_path(str(script), run_name="__main__")["model"].state_dict()

    ours = run("ours", text.replace("datamodule=data)", "datamodule=data, replicas=3)", 1), 4)
    torch.testing.assert_close(ours, run("plain", plain, 12), rtol=0, atol=1e-9)
    rows = rows_in(tmp_path / "ours")
    assert len(rows) > 12
    torch.testing.assert_close(rows, rows_in(tmp_path / "plain"), rtol=1e-6, atol=1e-7)


def probe(folder, *words, **fields):
    folder.mkdir()
    return job(SUPPORT / "lightning_probe.py", folder, *words, **fields)


@pytest.fixture(scope="module")
def steady(cluster, tmp_path_factory):
    """An epoch has 5 steps, and early stopping ends the job after the third."""
    folder = tmp_path_factory.mktemp("lightning") / "steady"
    final = cluster.train(probe(folder))
    assert final["step"] == 15
    return final, folder


def assert_same(cluster, final, folder, steady):
    assert final["same_bits"], cluster.events(final["id"])
    assert digest(final) == digest(steady[0])
    assert rows_in(folder) == rows_in(steady[1])
    assert saved_in(folder) == saved_in(steady[1])
    assert len((folder / "prepared").read_text().splitlines()) == 1
    (expected,) = (each.read_text() for each in steady[1].glob("tested-*"))
    assert {each.read_text() for each in folder.glob("tested-*")} == {expected}


def test_workers_that_join_within_an_epoch_carry_the_job_on_alone(cluster, steady, tmp_path):
    folder, gates = tmp_path / "out", Gates(tmp_path / "gates", 7, 9)
    name = cluster.submit(gates.wrap(probe(folder)))
    with gates.at(cluster, name, 7) as status:
        first = members(status)[0]["pid"]
        cluster.cli("resize", name, "1:3")
        until(lambda: len(members(cluster.status(name))) == 3, "the new generation")
    with gates.at(cluster, name, 9):
        os.kill(first, signal.SIGKILL)
    final = cluster.wait(name)
    assert "killed by signal 9" in cluster.events(name, "FAILURE")[0]
    assert_same(cluster, final, folder, steady)
    assert {"loss", "logged_lr", "loss_step"} <= cluster.values(name)[0][1].keys()


@pytest.mark.long
def test_a_job_that_is_paused_within_an_epoch_resumes_on_other_workers(cluster, steady, tmp_path):
    folder, gates = tmp_path / "out", Gates(tmp_path / "gates", 7)
    name = cluster.submit(gates.wrap(probe(folder, workers=2)))
    with gates.at(cluster, name, 7):
        pausing = cluster.popen("pause", name)
        cluster.await_event(name, "paus")
    pausing.communicate()
    paused = cluster.status(name)
    assert (paused["state"], paused["step"] < 15) == ("JOB_STATE_PAUSED", True)
    assert_same(cluster, cluster.resume(paused, 3), folder, steady)


@pytest.mark.long
def test_the_next_main_worker_writes_the_checkpoint_that_a_dying_one_did_not(
    cluster, steady, tmp_path
):
    folder = tmp_path / "out"
    spec = probe(folder, workers=2) | {"workers": "1:2"}
    (folder / "die-saving").touch()
    final = cluster.train(spec)
    assert "killed by signal 9" in cluster.events(final["id"], "FAILURE")[0]
    assert_same(cluster, final, folder, steady)


@pytest.mark.long
def test_a_job_that_ended_within_an_epoch_can_be_extended(cluster, tmp_path):
    short = cluster.train(probe(tmp_path / "out", steps=7))
    assert cluster.resume(short, 2, "training.steps=9")["step"] == 9
    rows = [row for row in rows_in(tmp_path / "out") if "loss_step" in row]
    assert [(row["step"], row["epoch"]) for row in rows] == [(i, i // 5) for i in range(9)]


@pytest.mark.long
def test_a_job_from_anothers_checkpoint_has_its_digest_and_its_own_folder(cluster, tmp_path):
    def spec(**fields):
        return job(EXAMPLE, *SMALL, "--batch-size=4", f"--out={tmp_path}", **fields)

    whole = cluster.train(spec(checkpoint={"keep_every_steps": 2}, loader_workers=2))
    before = {each: each.read_bytes() for each in tmp_path.rglob("*.*") if each.is_file()}
    saved = cluster.json("checkpoint", "list", whole["id"])["checkpoints"]
    (uri,) = (each["uri"] for each in saved if each["step"] == 2)
    name = cluster.cli("resume", "--from", uri, "--workers", 2).stdout.strip()
    assert digest(cluster.wait(name)) == digest(whole)
    assert {each: each.read_bytes() for each in before} == before
    assert list((tmp_path / "lightning_logs" / name).glob("checkpoints/*.ckpt"))


@pytest.mark.long
def test_the_workers_of_a_script_with_no_seed_train_one_model_on_one_split(cluster, tmp_path):
    (tmp_path / "shapes.py").write_text((EXAMPLES / "shapes.py").read_text())
    script = tmp_path / "unseeded.py"
    script.write_text(EXAMPLE.read_text().replace("L.seed_everything(0)", ""))
    final = cluster.train(job(script, *SMALL, f"--out={tmp_path}", workers=2))
    assert final["same_bits"], cluster.events(final["id"])


@pytest.mark.long
def test_a_job_over_streams_ends_on_one_digest_however_it_is_disturbed(cluster, tmp_path):
    steady = cluster.train(probe(tmp_path / "steady", "stream"))
    final = kill_and_resize(cluster, probe(tmp_path / "out", "stream"), tmp_path / "gates")
    assert_same(cluster, final, tmp_path / "out", (steady, tmp_path / "steady"))
