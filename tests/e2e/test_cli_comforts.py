"""What makes the CLI pleasant: help, lists, colour, completion, init, doctor and delete."""

import contextlib
import json
import os
import pty
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from support.cluster import probe
from support.gpus import Machine

NOWHERE = {"command": ["true"], "node_selector": {"rack": "none"}}


def on_terminal(cluster, *words, **environment):
    ours, theirs = pty.openpty()
    env = cluster.env | {"TERM": "xterm", "NO_COLOR": ""} | environment
    with subprocess.Popen(["ballast", *words], env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        text = b""
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 1 << 16):
                text += piece
    os.close(ours)
    return text.decode()


def complete(cluster, *words):
    """What bash would offer for the last word."""
    script = (
        'source <(ballast completion bash); COMP_WORDS=(ballast "$@"); COMP_CWORD=$#; _ballast; '
        'echo "${COMPREPLY[@]}"'
    )
    command = ["bash", "-c", script, "-", *words]
    return subprocess.check_output(command, env=cluster.env, text=True).split()


def test_every_help_has_an_example_and_the_manual_has_every_command(cluster):
    commands = [[name] for name in complete(cluster, "")]
    commands += [
        [group, name] for group in ("checkpoint", "token") for name in complete(cluster, group, "")
    ]
    assert len(commands) > 30
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    for words in commands:
        assert f"Example: ballast {' '.join(words)}" in cluster.cli(*words, "--help").stdout
        assert f"`{' '.join(words)}" in manual


def test_a_mistyped_word_gets_the_nearest(cluster):
    for words, meant in [
        (["stauts"], "status"),
        (["token", "revok"], "revoke"),
        (["list", "--wach"], "--watch"),
    ]:
        assert f"Did you mean {meant}?" in cluster.cli(*words, status=2).stderr


def test_completion_offers_nothing_that_a_shell_would_run(cluster):
    cluster.submit(NOWHERE | {"name": "tame"})
    wild = cluster.submit(NOWHERE | {"name": "$(touch x) y"})
    assert {"tame", wild} <= set(complete(cluster, "status", ""))
    assert complete(cluster, "status", "$") == []
    assert complete(cluster, "logs", "--f") == ["--follow"]
    cluster.cancel_all()


def test_a_long_list_shows_the_newest_and_the_unfinished_and_can_be_filtered(new_cluster):
    cluster = new_cluster().up(0)
    cluster.using(cluster.new_token("ana")).submit(NOWHERE | {"name": "模型"})
    with cluster.client() as client:
        for i in range(52):
            client.cancel(client.submit(NOWHERE | {"name": f"run{i}"}).id)

    def names(*words):
        return [line.split()[1] for line in cluster.cli("list", *words).stdout.splitlines()[1:]]

    assert names() == [*(f"run{i}" for i in range(51, 1, -1)), "模型"]
    assert len(names("--all")) == len(cluster.json("list")["jobs"]) == 53
    assert names("--state", "queued,running") == names("--owner", "ana") == ["模型"]
    assert names("--name", "run5*", "--mine", "--limit", 2) == ["run51", "run50"]
    heading, *_, wide = cluster.cli("list").stdout.splitlines()
    assert heading.index("OWNER") == wide.index("ana") + 2

    watch = cluster.popen("list", "--watch", "--name", "模型")
    try:
        assert "queued" in watch.stdout.readline() + watch.stdout.readline()
        cluster.cli("cancel", "模型")
        assert any("cancelled" in line for line in watch.stdout)
    finally:
        watch.kill()


def test_colour_and_progress_are_for_terminals(cluster):
    job = cluster.train(probe())
    assert "\x1b[32msucceeded\x1b[0m" in on_terminal(cluster, "list")
    assert "\x1b" not in on_terminal(cluster, "list", NO_COLOR="1") + cluster.cli("list").stdout
    uri, file = job["latest_checkpoint"]["uri"], str(cluster.folder / "out.pt")
    assert "verifying [" in on_terminal(cluster, "checkpoint", "verify", uri)
    assert cluster.cli("checkpoint", "verify", uri).stderr == ""
    cluster.cli("checkpoint", "export", uri, file)
    assert "importing [" in on_terminal(cluster, "checkpoint", "import", file, f"{file}.in")


def test_init_writes_a_job_that_a_dry_run_and_the_schema_accept(new_cluster):
    cluster = new_cluster()
    cluster.cli("init")
    assert "File exists" in cluster.cli("init", status=1).stderr
    assert "is valid" in cluster.cli("submit", "--dry-run", "job.yaml").stdout
    refused = cluster.cli("submit", "--dry-run", "job.yaml", "--workdir", "gone", status=1)
    assert "workdir gone" in refused.stderr
    assert not cluster.home.exists()

    # The lines that are commented out are right too.
    text = (cluster.folder / "job.yaml").read_text()
    for field in (
        "device",
        "priority",
        "env",
        "precision",
        "clip_grad_norm",
        "eval_every",
        "store",
    ):
        text = text.replace(f"# {field}", field)
    (cluster.folder / "job.yaml").write_text(text)
    assert cluster.json("submit", "--dry-run", "job.yaml")["device"] == "DEVICE_GPU"
    schema = json.loads(cluster.cli("schema").stdout)
    jsonschema.validate(yaml.safe_load(text), schema)
    jsonschema.validate({"command": "python train.py", "workers": "1:4", "x-base": {}}, schema)
    assert schema["properties"]["priority"]["description"] == "Higher wins."
    for wrong in ({"device": "tpu"}, {"training": {"stpes": 1}}, {"workers": {"min": 1.5}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


def test_doctor(cluster, new_cluster, tmp_path):
    def verdicts(patient, *words, status=0):
        findings = patient.json("doctor", *words, status=status)["findings"]
        return {each["subject"]: each["verdict"].removeprefix("VERDICT_") for each in findings}

    found = verdicts(cluster)
    assert found.pop("/dev/shm") != "FAILED"
    assert found == {"driver": "WARNING", "server": "OK", "nodes": "OK", "store": "OK"}
    assert not list(cluster.home.rglob(".doctor*"))
    assert verdicts(cluster, "--store", "/proc/none", status=1)["store"] == "FAILED"
    assert verdicts(cluster.using("wrong"), status=1)["server"] == "FAILED"
    machine = Machine(tmp_path / "m", ["Model A"])
    assert "Model A: 0 B of 16.0 GiB" in new_cluster(**machine.env).cli("doctor").stdout
    (machine.folder / "gpus").unlink()
    assert "version mismatch" in new_cluster(**machine.env).cli("doctor", status=1).stdout


def test_delete_keeps_checkpoints_unless_asked_and_those_that_others_need(new_cluster):
    cluster = new_cluster().up(1)
    kept, gone, lender = (cluster.train(probe(checkpoint={"every_steps": 6})) for _ in range(3))
    uris = [Path(job["latest_checkpoint"]["uri"]) for job in (kept, gone, lender)]
    borrower = cluster.cli("resume", "--from", uris[2], "--set", "node_selector.rack=none").stdout
    assert "Cancel it first" in cluster.cli("delete", borrower.strip(), status=1).stderr
    assert str(uris[0].parent) in cluster.cli("delete", kept["id"]).stdout
    with cluster.client() as client:
        client.delete(gone["id"], checkpoints=True)
    assert "another job" in cluster.cli("delete", lender["id"], "--checkpoints").stderr
    assert uris[0].exists()
    assert not uris[1].parent.exists()
    assert list(uris[2].parent.iterdir()) == [uris[2]]
    cluster.cli("down")
    assert [job["id"] for job in cluster.up(1).json("list")["jobs"]] == borrower.split()
    assert cluster.rows("SELECT count(*) FROM points") == [(0,)]
