"""A job's checkpoints by name, and the program's own checkpoint policy."""

import re
import signal
import subprocess

import pytest
import torch
from support.cluster import digest, probe
from support.scripts import tiny_script
from torch import nn

import ballast

# The weight falls by 0.25 in each step, from 0. It is nearest to -0.5 after step 2.
VALLEY = """
    def make():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model
    def loss(model, batch):
        return model(batch).mean() if model.training else (model(batch) + 0.5).square().mean()
"""


def valley(folder, checkpoint):
    arguments = {"model": "make", "loss": "loss", "eval_data": "torch.ones(2, 1)", "steps": 6}
    return tiny_script(folder, VALLEY, eval_every_steps=1, checkpoint=checkpoint, **arguments)


def test_a_job_stands_for_its_checkpoints_after_a_plain_run(new_cluster, tmp_path, monkeypatch):
    user = new_cluster()
    policy = {"keep_best": "eval_loss", "keep": 1, "keep_every_steps": 5, "store": "saved"}
    spec = valley(tmp_path, policy) | {"name": "a@b", "checkpoint": {"keep_every_steps": 4}}
    job = user.json("run", user.write(spec))
    assert job["best_checkpoint"]["uri"].startswith(f"{user.folder}/saved/{job['id']}/")
    rows = [row.split()[:3] for row in user.cli("checkpoint", "list", "a@b").stdout.splitlines()]
    assert rows[:2] == [["STEP", "eval_loss", "SAVED"], ["2", "0", "(best)"]]
    assert [row[:2] for row in rows[2:]] == [["4", "0.25"], ["6", "1"]]

    monkeypatch.setenv("BALLAST_HOME", str(user.home))
    for reference, step in [("a@b", 6), ("a@b@best", 2), (f"{job['id']}@4", 4)]:
        assert user.json("checkpoint", "verify", reference)["step"] == step
        model = nn.Linear(1, 1, bias=False)
        ballast.load(model, reference)
        assert model.weight.item() == -0.25 * step
    with pytest.raises(ballast.Error, match="keeps no checkpoint of step 3, only of 2, 4, 6"):
        ballast.load(model, "a@b@3")
    said = user.cli("checkpoint", "inspect", "nothing@best", status=1).stderr
    assert re.search('no such file or folder. .*no job has the id or name "nothing"', said)

    # What was started to answer has gone again, even if the reader did not read to the end.
    subprocess.run("ballast metrics a@b | true", shell=True, env=user.env, check=True)
    assert user.cli("down").stdout == "no local cluster was running\n"

    user.cli("checkpoint", "import", "a@b@4", "a@b")
    assert user.json("checkpoint", "verify", "a@b")["uri"] == "a@b"


def test_an_edited_program_keeps_its_best_checkpoint_and_its_changes_are_recorded(
    cluster, tmp_path
):
    spec = valley(tmp_path, {"keep_best": "eval_loss", "keep": 1, "every_steps": 3})
    job = cluster.train(spec | {"checkpoint": {"every_steps": 2}})["id"]
    edited = valley(tmp_path, {"keep": 2, "every_steps": 3})["command"]
    cluster.cli("resume", job, "--set", "training.steps=9", "--", *edited)
    assert cluster.wait(job)["best_checkpoint"]["step"] == 2
    kept = cluster.json("checkpoint", "list", job)["checkpoints"]
    assert [each["step"] for each in kept] == [2, 8, 9]
    events = "\n".join(cluster.events(job))
    assert "checkpoint.keep changed from 1 to 2" in events
    assert "win over the program's, so checkpoint.every_steps changed from 3 to 2" in events


def test_new_jobs_start_from_a_named_checkpoint(cluster):
    first = cluster.train(probe(checkpoint={"keep_every_steps": 4}, spec={"name": "first"}))
    again = cluster.json("resume", "--from", "first@4", "--set", "name=again", "--follow")
    assert digest(again) == digest(first)
    assert "same bits" in cluster.cli("checkpoint", "diff", "first", "again").stdout
    tuned = cluster.train(probe(init_from="first@8"))
    path = cluster.cli("checkpoint", "path", "first@8").stdout.strip()
    assert tuned["training"]["init_from"]["path"] == path
    said = cluster.cli("submit", cluster.write(probe(init_from="first@best")), status=1).stderr
    assert "has no checkpoint.keep_best" in said
    said = cluster.cli("submit", cluster.write(probe(init_from="frist@8")), status=1).stderr
    assert 'no job has the id or name "frist"' in said


def test_ctrl_c_pauses_a_job_that_starts_from_a_named_checkpoint(cluster):
    cluster.train(probe(spec={"name": "source"}))
    words = ["--from", "source", "--set", "name=endless", "--set", "training.steps=1000000000"]
    command = ["ballast", "resume", *words, "--follow"]
    with subprocess.Popen(command, env=cluster.env, stderr=subprocess.PIPE, text=True) as follower:
        assert "has the id" in follower.stderr.readline()
        cluster.await_training("endless", 1)
        follower.send_signal(signal.SIGINT)
        assert "job endless paused" in follower.stderr.read()


def test_reading_a_cluster_that_is_down_runs_no_job(new_cluster):
    user = new_cluster().up(1)
    job = user.submit(probe(workers=2))
    user.cli("down")
    (user.home / "cpu-slots").write_text("2")
    log = (user.home / "agent.log").read_text()
    assert user.json("status", job)["state"] == "JOB_STATE_QUEUED"
    assert (user.home / "agent.log").read_text() == log


def test_the_policy_holds_with_no_cluster_too(tmp_path):
    spec = valley(tmp_path, {"keep_best": "eval_loss", "keep": 1, "store": str(tmp_path / "s")})
    done = subprocess.run(spec["command"], capture_output=True, text=True, check=True)
    assert [path.name[:14] for path in sorted(tmp_path.glob("s/*/step-*"))] == [
        "step-000000002",
        "step-000000006",
    ]
    assert re.search(r"the best eval_loss, 0, is in \S+/step-000000002", done.stderr)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ("runs/a", "takes the spec's fields as a dict"),
        ({"evry_steps": 1}, "Did you mean every_steps"),
        ({"keep": 0}, "checkpoint.keep: must be at least 1"),
    ],
)
def test_a_wrong_policy_is_refused(checkpoint, message):
    with pytest.raises(ballast.Error, match=message):
        ballast.fit(
            model=lambda: nn.Linear(1, 1),
            data=torch.ones(2, 1),
            loss=lambda model, batch: model(batch).mean(),
            optimizer={"kind": "sgd", "lr": 0.1},
            checkpoint=checkpoint,
            global_batch=2,
            steps=1,
        )
