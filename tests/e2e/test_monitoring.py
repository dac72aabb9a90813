"""Prometheus, TensorBoard and CSV, each read by its own tool."""

import csv
import io
import json
import os
import re
import signal
import subprocess

import pytest
from support.cluster import members, probe, until
from support.elastic import elastic, losses
from support.gpus import Machine
from support.hostile import ESCAPE, FORMULA, HTML, METRICS, PROGRAM, hostile_job
from support.scripts import python_job
from support.web import fetch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(folder, tag):
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    found = reader.Scalars(tag) if tag in reader.Tags()["scalars"] else []
    return [(each.step, pytest.approx(each.value)) for each in found]


def test_every_page_with_data_wants_a_token_and_changes_nothing(cluster):
    agent = cluster.new_token("nodes", "--role", "agent")
    job = cluster.train(probe(spec={"env": {"KEY": "hunter"}}))["id"]
    for page in ("metrics", "api/jobs", "api/nodes", "api/job", "api/curves", "api/logs"):
        path = f"/{page}?job={job}"
        assert [fetch(cluster, path, each)[0] for each in ("", agent, None)] == [401, 403, 200]
        assert "hunter" not in fetch(cluster, path)[1]
        assert fetch(cluster, path, method="DELETE")[0] == 404
    assert fetch(cluster, "/healthz", "") == (200, "ok\n")
    assert fetch(cluster, "/../token")[0] == fetch(cluster, "/api/job?job=%ff")[0] == 404


def test_prometheus_and_csv_of_a_job_with_hostile_text(new_cluster, tmp_path):
    cluster = new_cluster().up(1)
    cluster.add_node("gpus", "--label", f"x={ESCAPE}", **Machine(tmp_path / "m", ["A"] * 2).env)
    job = cluster.submit(hostile_job(steps=10**9, checkpoint={"every_steps": 5}))
    cluster.submit(probe(workers="3:4", spec={"device": "gpu"}))
    cluster.await_job(job, lambda status: status.get("latest_checkpoint"), "a save")
    text = fetch(cluster, "/metrics")[1]
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    for line in [
        'ballast_jobs{state="queued"} 1',
        'ballast_slots_needed{device="gpu"} 3',
        'ballast_slots_wanted{device="gpu"} 4',
        'ballast_slots_ready{device="gpu"} 2',
        'ballast_slots_busy{device="cpu"} 1',
        f'ballast_job_exact{{job_id="{job}",job_name="{HTML}",owner="admin"}} 1',
    ]:
        assert line in text.split("\n")
    assert r'metric="quote\" back\\ line\nend"' in text
    cluster.cancel_all()

    for words in (["list"], ["nodes"], ["status", job], ["logs", job], ["metrics", job]):
        assert "\x1b" not in cluster.cli(*words).stdout
    heading, *rows = csv.reader(io.StringIO(cluster.cli("metrics", job, "--csv").stdout))
    assert len(heading) == 6 + len(METRICS)
    assert {"'" + FORMULA, r"\x1b]0;title\x07\x1b[2J"} < set(heading)
    assert [(int(row[0]), float(row[heading.index("loss")])) for row in rows] == losses(
        cluster, job
    )


def test_no_control_character_reaches_prometheus_or_a_terminal(new_cluster, tmp_path):
    cluster = new_cluster().up(1)
    cluster.add_node("n\x1bc", **Machine(tmp_path / "m", ["A"]).env)
    names = ["a\x1b", "a\\x1b", "b\0c", "d\r\x7f\x9b"]
    program = PROGRAM.replace(repr(METRICS), repr(names))
    job = cluster.submit(python_job("-c", program, optimizer={"kind": "sgd", "lr": 0}, steps=10**9))
    cluster.await_job(job, lambda status: status.get("metrics"), "metrics")
    text = fetch(cluster, "/metrics")[1]
    cluster.cancel_all()
    series = [line.rpartition(" ")[0] for line in text.splitlines() if line[0] != "#"]
    assert len(set(series)) == len(series)
    assert r'metric="b\\x00c"' in text
    assert r'node="n\\x1bc"' in text
    text += cluster.cli("nodes").stdout
    for words in (["metrics"], ["metrics", "--csv"], ["metrics", "--json"], ["status"], ["events"]):
        text += cluster.cli(*words, job).stdout
    assert not re.search(r"[\0-\t\v-\x1f\x7f-\x9f]", text)

    # Other names never get that far.
    error = cluster.cli("submit", cluster.write(probe(spec={"name": ESCAPE})), status=None).stderr
    assert "control character" in error
    assert "letters, digits" in cluster.cli("token", "create", ESCAPE, status=None).stderr


def test_event_files_are_continuous_through_a_rewind_and_a_restart(new_cluster, faults, tmp_path):
    cluster = new_cluster().up(2)
    spec = elastic(faults.option, workers=2, eval_every_steps=5, spec={"name": "curve"})
    job = cluster.submit(spec)
    cluster.await_training(job, 2)
    saved = cluster.json("pause", job)["step"]
    cluster.cli("down")
    cluster.up(2).cli("resume", job)
    # With all workers gone, it goes back to the checkpoint and takes these steps again.
    workers = members(cluster.await_job(job, lambda s: s["step"] > saved + 10, "more steps"))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for worker in workers:
            os.kill(worker["pid"], number)
    cluster.await_event(job, "restored", count=2)
    cluster.await_training(job, 2)
    cluster.cli("pause", job)

    expected, folder = losses(cluster, job), cluster.home / "tensorboard" / f"curve-{job}"
    until(lambda: scalars(folder, "loss") == expected, "the event files", timeout=30)
    assert [step for step, _ in scalars(folder, "eval_loss")] == [*range(5, len(expected) + 1, 5)]
    cluster.cli("metrics", job, "--tensorboard", tmp_path / "export")
    assert scalars(tmp_path / "export", "loss") == expected


def test_a_thinned_curve_keeps_the_extremes(cluster):
    job = cluster.train(probe(steps=3000, replicas=1))["id"]
    curve = json.loads(fetch(cluster, f"/api/curves?job={job}")[1])["metrics"]["loss"]
    shown, whole = set(zip(curve["x"], curve["y"], strict=True)), losses(cluster, job)
    assert len(shown) <= 2002
    assert {pick(whole, key=lambda point: point[1]) for pick in (min, max)} < shown < set(whole)
    zoomed = json.loads(fetch(cluster, f"/api/curves?job={job}&from=100&to=199")[1])
    assert zoomed["metrics"]["loss"]["y"] == [loss for _, loss in whole[99:199]]
