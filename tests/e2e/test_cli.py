"""The CLI and the local cluster, errors included."""

import contextlib
import gzip
import os
import pty
import re
import shutil
import signal
import socket
import stat
import subprocess

import pytest
from support.cluster import digest, is_alive, probe, until


def one_line(result):
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def stock(data, *flags):
    return probe(workers=2, spec={"command": ["ballast-train", f"--data={data}", *flags]})


def test_run_starts_a_cluster_for_the_duration(new_cluster):
    cluster = new_cluster()
    result = cluster.cli("run", cluster.write(probe(workers=3)))
    assert "succeeded at step 12/12" in result.stdout
    assert "\x1b" not in result.stderr
    assert "succeeded" in cluster.cli("list").stdout
    assert "ballast up" in one_line(cluster.cli("nodes", status=1))


@pytest.mark.parametrize("terminal", [False, True])
def test_ctrl_c_pauses_and_prints_the_command_that_resumes(new_cluster, faults, terminal):
    cluster = new_cluster(TERM="xterm")
    spec = probe(faults.option, workers=2, steps=10**6)
    reader, writer = pty.openpty() if terminal else os.pipe()
    run = cluster.popen("run", cluster.write(spec), stderr=writer)
    os.close(writer)
    shown = b""
    while b" left" not in shown:
        shown += (more := os.read(reader, 4096))
        assert more, shown
    assert b"samples/s" in shown
    assert b"loss" in shown
    assert (b"---] step" in shown) == terminal
    run.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):  # A terminal reports its end as an error.
        while more := os.read(reader, 4096):
            shown += more
    assert run.wait() == 1

    faults.clear()
    command = shown.decode().rpartition("To go on: ballast ")[2].split()
    (saved,) = (cluster.home / "checkpoints").glob("*/step-*")
    spec["training"]["steps"] = steps = cluster.json("checkpoint", "verify", saved)["step"] + 5
    resumed = cluster.json(*command, "--set", f"training.steps={steps}")
    assert digest(resumed) == digest(cluster.json("run", cluster.write(spec)))


def test_what_the_tests_poll_is_what_the_cli_prints(cluster):
    job = cluster.train(probe(steps=2))["id"]
    assert cluster.status(job) == cluster.json("status", job)
    assert cluster.poll([], "ListEvents", job=job) == cluster.json("events", job)
    assert cluster.nodes().keys() == {node["name"] for node in cluster.json("nodes")["nodes"]}


def test_up_is_private_and_repeatable_and_down_loses_nothing(new_cluster, faults):
    cluster = new_cluster().up(2)
    assert cluster.json("up") == cluster.info
    for name in ("token", "ballast.db"):
        assert stat.S_IMODE((cluster.home / name).stat().st_mode) == 0o600
    assert "already up with 2" in one_line(cluster.cli("up", "--cpu-slots", 3, status=1))

    job = cluster.submit(probe(faults.option, workers=2, steps=10**9))
    pids = [worker["pid"] for worker in cluster.await_training(job, 2)["workers"]]
    cluster.cli("down")
    pids += [cluster.info["server_pid"], cluster.info["agent_pid"]]
    until(lambda: not any(map(is_alive, pids)), "every process to end")
    cluster.cli("up")
    cluster.await_training(job, 2)
    paused = cluster.json("pause", job)
    assert digest(paused) == digest(cluster.train(probe(steps=paused["step"])))
    assert len(cluster.events(job, "RESTORE")) == 1


def test_a_home_with_a_long_and_odd_path(new_cluster, tmp_path):
    cluster = new_cluster(BALLAST_HOME=str(tmp_path / ("é 100% " + "x" * 120))).up(1)
    assert cluster.train(probe())["step"] == 12


def test_reports(cluster):
    job = cluster.train(probe(workers=2, spec={"name": "shown"}))
    assert cluster.status("shown")["id"] == job["id"]
    assert job["id"] in cluster.cli("list").stdout
    assert digest(job) in cluster.cli("status", "shown").stdout
    assert digest(job) in cluster.cli("checkpoint", "list", "shown").stdout
    assert "generation 1: 2 workers" in cluster.cli("events", "shown").stdout
    assert len(cluster.cli("metrics", "shown").stdout.splitlines()) == 1 + 12
    assert len(cluster.cli("nodes").stdout.splitlines()) == 1 + 6


def test_a_bad_spec_names_its_line_and_field(cluster):
    file = cluster.folder / "bad.yaml"
    file.write_text("command: [ballast-train]\ntraining:\n  global_bach: 8\n")
    message = one_line(cluster.cli("run", file, status=1))
    assert "bad.yaml:3: training.global_bach: unknown field. Did you mean global_batch?" in message
    assert "No such file" in one_line(cluster.cli("submit", "none.yaml", status=1))


@pytest.mark.parametrize(
    "words",
    [["stauts"], ["status"], ["run"], ["list", "--frob"], ["resize", "a", "many"], ["checkpoint"]],
)
def test_wrong_usage_exits_with_2(cluster, words):
    one_line(cluster.cli(*words, status=2))


def test_an_unknown_job(cluster):
    for command in ("status", "wait", "pause", "resume", "cancel", "logs", "events", "metrics"):
        assert 'no job has the id or name "x"' in one_line(cluster.cli(command, "x", status=1))


def test_an_unreachable_server_or_a_wrong_token(cluster, new_cluster):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for words in (["list"], ["wait", "x"], ["run", cluster.write(probe())]):
            assert address in one_line(new_cluster(BALLAST_SERVER=address).cli(*words, status=1))
    stranger = new_cluster(BALLAST_SERVER=cluster.info["address"], BALLAST_TOKEN="wrong")
    assert "refused the token" in one_line(stranger.cli("list", status=1))


def test_a_missing_program_or_data_file_fails_at_once(cluster, images, tmp_path):
    data = shutil.copytree(images[0], tmp_path / "data")
    cut = shutil.copytree(images[0], tmp_path / "cut") / "train-images-idx3-ubyte.gz"
    cut.write_bytes(gzip.compress(gzip.decompress(cut.read_bytes())[:-5]))
    (data / "train-labels-idx1-ubyte.gz").unlink()
    for spec, cause in [
        ({"command": ["no-such-program"], "workers": 3}, "cannot run no-such-program"),
        ({"command": ["true"]}, "launch: torchrun"),
        (stock("nowhere", "--model=cnn"), f"no folder {cluster.folder}/nowhere"),
        (stock(data, "--model=cnn"), "has no train-labels-idx1-ubyte"),
        (stock(cut.parent, "--model=cnn"), f"{cut} is cut short"),
        (stock(data, "--model=vgg"), "--model: vgg"),
    ]:
        job = cluster.fail(spec)
        assert cause in job["message"]
        assert cluster.events(job["id"], "FAILURE") == []
        assert cause in one_line(cluster.cli("wait", job["id"], status=1))


def test_status_shows_the_first_cause_with_its_last_lines(cluster):
    script = (
        r'echo "try $BALLAST_WORKER_ID"; printf "\033[2J\377 end"; exit $((7+BALLAST_WORKER_ID))'
    )
    job = cluster.fail({"command": ["sh", "-c", script], "max_restarts": 1})
    shown = cluster.cli("status", job["id"]).stdout
    assert re.search(r"exited with status 7 .*\(gave up after 1 restart\)", shown)
    assert "  try 0\n  \\x1b[2J? end\n" in shown
    assert cluster.cli("logs", job["id"], "--worker", 1).stdout == "try 1\n\\x1b[2J? end\n"


def test_long_output_arrives_whole(cluster):
    job = cluster.submit({"command": ["sh", "-c", "seq 50000; exit 1"], "max_restarts": 0})
    lines = cluster.cli("logs", "-f", job, "--worker", 0).stdout.split()
    assert lines == [str(i) for i in range(1, 50001)]


def test_a_job_waits_for_all_its_slots_and_says_why(cluster, faults):
    first = cluster.submit(probe(faults.option, workers=4, steps=10**9))
    second = cluster.submit(probe(workers=4))
    too_big = cluster.submit(probe(workers=7, replicas=7))
    cluster.await_training(first, 4)
    waiting = cluster.status(second)
    assert (waiting["state"], waiting["workers"]) == ("JOB_STATE_QUEUED", [])
    assert "needs 4 slots" in waiting["message"]
    assert "the cluster has only 6" in cluster.status(too_big)["message"]
    for job in (first, too_big):
        assert cluster.json("cancel", job)["state"] == "JOB_STATE_CANCELLED"
    cluster.wait(second)


def test_a_killed_job_restarts_from_its_newest_checkpoint(cluster, faults):
    job = cluster.submit(probe(faults.option, steps=10**9, checkpoint={"every_steps": 5}))
    cluster.await_event(job, "saved step 5")
    faults.set("backward.kill")
    faults.await_fired("backward.kill")
    cluster.await_event(job, "restored step")
    cluster.await_training(job, 1)
    paused = cluster.json("pause", job)
    assert "killed by signal 9" in cluster.events(job, "FAILURE")[0]
    assert len(cluster.events(job, "RESTORE")) == 1
    # Only a job that reaches its end is evaluated there.
    steps = paused["step"] + 2
    reference = cluster.train(probe(steps=steps))
    assert digest(cluster.resume(paused, 1, f"training.steps={steps}")) == digest(reference)
    assert cluster.values(job) == cluster.values(reference["id"])


def test_the_server_refuses_an_address_that_others_could_reach(cluster, tmp_path):
    words = ["--state", tmp_path, "--token-file", cluster.home / "token", "--listen", "0.0.0.0:0"]
    result = subprocess.run(["ballast-server", *words], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "without TLS" in one_line(result)


def test_an_agent_refuses_an_address_with_a_port(cluster, tmp_path):
    words = ["--server", cluster.info["address"], "--token-file", cluster.info["token_file"]]
    command = ["ballast-agent", *words, "--state", tmp_path, "--address", "127.0.0.1:7000"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "with no port" in result.stderr
