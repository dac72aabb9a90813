"""What earlier releases stored. Each new version adds to tests/formats and changes nothing."""

import json
import shutil
import sqlite3
from pathlib import Path

import pytest
import torch
from support.cluster import digest, probe
from support.web import fetch

FORMATS = sorted((Path(__file__).parents[1] / "formats").glob("v*"))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_checkpoint_verifies_and_resumes(new_cluster, folder):
    cluster = new_cluster()
    saved = cluster.json("checkpoint", "verify", folder / "checkpoint")
    assert (saved["step"], saved["digest"]) == (4, (folder / "digest").read_text().strip())
    words = ["--from", folder / "checkpoint", "--follow", "--set"]
    assert digest(cluster.json("resume", *words, "training.steps=4")) == saved["digest"]
    # It may have been made on another kind of processor.
    resumed = cluster.json("resume", *words, "training.steps=12")
    fresh = cluster.json("run", cluster.write(probe()))
    assert resumed["metrics"]["loss"] == pytest.approx(fresh["metrics"]["loss"], abs=1e-4)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_python_programs_state_still_reads(new_cluster, folder):
    cluster = new_cluster()
    cluster.cli("checkpoint", "export", folder / "python-checkpoint", "out.pt", "--with-optimizer")
    saved = torch.load(cluster.folder / "out.pt")
    assert saved["scheduler"]["milestones"] == {2: 1, 9: 1}
    assert saved["optimizer"]["state"][0]["step"] == saved["step"] == 4
    script = Path(__file__).parents[1] / "support/fit_probe.py"
    words = ["--from", folder / "python-checkpoint", "--follow", "--set", "training.steps=10"]
    job = cluster.json("resume", *words, "--set", f"command=[python, {script}]")
    assert job["metrics"]["lr"] == 0.002 / 4


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_database_opens_whole_and_a_newer_one_is_refused(new_cluster, folder):
    cluster = new_cluster()
    cluster.home.mkdir()
    shutil.copy(folder / "ballast.db", cluster.home)
    cluster.up(1)
    states = {job["name"]: job["state"] for job in cluster.json("list")["jobs"]}
    assert states == {
        "done": "JOB_STATE_SUCCEEDED",
        "broken": "JOB_STATE_FAILED",
        "waiting": "JOB_STATE_QUEUED",
    }
    assert digest(cluster.status("done")) == (folder / "digest").read_text().strip()
    assert [point["step"] for point in cluster.points("done")] == [1, 2, 3, 4]
    assert json.loads(fetch(cluster, "/api/curves?job=done")[1])["workers"]["x"] == [1, 2, 3, 4]
    assert cluster.status("done")["owner"] == "admin"
    assert cluster.events("done")[0] == "submitted"
    assert "out of luck" in cluster.cli("logs", "broken").stdout

    cluster.cli("down")
    with sqlite3.connect(cluster.home / "ballast.db") as database:
        database.execute("PRAGMA user_version = 999")
    database.close()
    assert "version 999" in cluster.cli("up", status=1).stderr
