"""Workers' output, as people write it and read it."""

import os
import pty
import re
import signal

import pytest
from support.cluster import members, probe, until
from support.elastic import elastic
from support.scripts import tiny_script

BAR = """
import os, sys, time, tqdm
def wait_for(name):
    while not os.path.exists(os.path.join(sys.argv[1], name)):
        time.sleep(0.01)
print("before")
bar = tqdm.tqdm(total=100, mininterval=0, miniters=1, bar_format="{bar:20}| {n} of {total}")
for count in range(100):
    bar.update()
    if count in (9, 49):
        wait_for(str(count + 1))
bar.close()
for epoch in tqdm.trange(2, mininterval=0, bar_format="epoch {n}"):
    for _ in tqdm.trange(50, mininterval=0, leave=False, bar_format="batch {n}"):
        pass
    tqdm.tqdm.write(f"loss {epoch}")
"""


def bar_job(folder):
    return {"command": ["python", "-c", BAR, str(folder)], "launch": "torchrun"}


def assert_only_last_states(text):
    lines = [line.removeprefix("[0]").strip() for line in text.splitlines()]
    assert lines[:2] == ["before", "█" * 20 + "| 100 of 100"]
    assert [line for line in lines if line.startswith("loss")] == ["loss 0", "loss 1"]
    assert "\\x" not in text
    assert len(lines) < 16


def test_a_bar_is_one_line_that_updates(cluster, tmp_path, monkeypatch):
    job = cluster.submit(bar_job(tmp_path))
    to_a_file = cluster.popen("logs", "-f", job)
    screen, terminal = pty.openpty()
    monkeypatch.setitem(cluster.env, "TERM", "xterm")
    watching = cluster.popen("logs", "-f", job, stdout=terminal, stderr=terminal)
    shown = b""
    for count in (10, 50):
        expected = re.compile(rf"\[0\] before\n\[0\] █+ +\| {count} of 100\n")
        until(lambda pattern=expected: pattern.fullmatch(cluster.logs(job)), f"the bar at {count}")
        while f"| {count} of 100".encode() not in shown:
            shown += os.read(screen, 4096)
        (tmp_path / str(count)).touch()
    assert re.search(rb"10 of 100(\r\x1b\[K[^\n]*)+50 of 100", shown)
    cluster.wait(job)
    assert watching.wait() == 0
    assert_only_last_states(cluster.logs(job))
    assert_only_last_states(to_a_file.communicate()[0])
    os.close(screen)
    os.close(terminal)


def test_a_launch_keeps_a_bars_last_state_too(new_cluster, tmp_path):
    user = new_cluster()
    (tmp_path / "10").touch()
    job = user.write(bar_job(tmp_path))
    launch = user.popen("launch", "--dir", "run", job)
    until(lambda: "50 of 100" in user.cli("logs", "--dir", "run", status=None).stdout, "the bar")
    (tmp_path / "50").touch()
    assert_only_last_states(launch.communicate()[0])
    assert_only_last_states(user.cli("logs", "--dir", "run").stdout)


def test_gloos_own_lines_stay_out(cluster):
    code = "import torch.distributed as d; d.init_process_group('gloo'); print('mine'); d.barrier()"
    job = cluster.train({"command": ["python", "-c", code], "launch": "torchrun", "workers": 2})
    assert "[Gloo] Rank" in (cluster.home / f"agent/logs/{job['id']}/worker-0.log").read_text()
    assert sorted(cluster.logs(job["id"]).splitlines()) == ["[0] mine", "[1] mine"]


def test_a_worker_is_called_by_its_rank(cluster, faults):
    spec = elastic(faults.option, workers=2)
    spec["command"] = [
        "sh",
        "-c",
        'echo "I am $BALLAST_WORKER_ID"; exec "$@"',
        "sh",
        *spec["command"],
    ]
    job = cluster.submit(spec)
    for victim in (1, 2):
        by_id = {worker["id"]: worker for worker in members(cluster.await_training(job, 2))}
        assert (by_id[0]["rank"], by_id[victim]["rank"]) == (0, 1)
        os.kill(by_id[victim]["pid"], signal.SIGKILL)
        assert cluster.await_event(job, "killed by signal 9", victim).startswith("rank 1 on ")
    cluster.await_training(job, 2)
    table = cluster.cli("status", job).stdout.partition("RANK")[2].splitlines()[1:3]
    assert [row.split()[0] for row in table] == ["0", "1"]
    until(lambda: "[1] I am 3" in cluster.logs(job), "the last worker's line")
    assert re.findall(r"I am (\d)", cluster.cli("logs", job, "--rank", 1).stdout) == ["1", "2", "3"]
    assert re.findall(r"I am (\d)", cluster.cli("logs", job, "--worker", 2).stdout) == ["2"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python train.py --config other.py", "train"),
        ("/opt/env/bin/python3 -u scripts/fine_tune.py", "fine_tune"),
        ("python -m lab.pretrain --config base.py", "pretrain"),
        ("python -m torch.distributed.run --nnodes=1 gpt.py", "gpt"),
        ("uv run main.py", "main"),
        ("bash run.sh", "run"),
        ("./sine -m fast", "sine"),
        ("python -c pass x.py", "python"),
    ],
)
def test_a_job_is_named_after_its_script(cluster, command, name):
    assert cluster.cli("submit", "--dry-run", "--", *command.split()).stdout.split()[0] == name


def test_replicas_are_noted_only_where_nobody_sets_them(cluster, tmp_path):
    done = cluster.cli("run", cluster.write(tiny_script(tmp_path, steps=1) | {"name": "own"}))
    assert "replicas" not in done.stderr + "".join(cluster.events("own", "NOTE"))
    unset = cluster.train(probe(replicas=None, workers=2))
    assert "training.replicas is not set, so it is 2" in cluster.events(unset["id"], "NOTE")[0]
