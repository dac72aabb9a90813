"""`ballast launch` on one machine, over loopback."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import time
from pathlib import Path

import pytest
from support.cluster import digest, files_holding, is_alive, members, probe, until
from support.elastic import pids
from support.gpus import Machine
from support.launch import Run, exits, kill_node, slow_job, takeovers
from support.s3 import S3
from support.scripts import tiny_script

HOST = socket.gethostname()
SECOND, THIRD = f"{HOST}-2", f"{HOST}-3"


@pytest.fixture
def run(tmp_path):
    made = Run(tmp_path)
    yield made
    made.close()


def short_job(*options, **fields):
    return {k: v for k, v in probe(*options, **fields).items() if k != "workers"}


def after(script, spec):
    return spec | {"command": ["sh", "-c", f'{script}; exec "$@"', "-", *spec["command"]]}


def start_in_turn(run, file, count):
    """The first is the coordinator."""
    nodes = []
    for number in range(1, count + 1):
        nodes.append(run.launch(file))
        run.await_training(None, number)
    return nodes


def test_alone_it_runs_a_script_and_a_finished_run_exits_at_once(run):
    before = "print('in', os.getcwd(), os.environ.get('SLURM_PROCID'))"
    command = tiny_script(run.folder, before, steps=3)["command"]
    output = run.finish("--cpu-slots", 2, "--", *command, SLURM_PROCID="5")
    assert f"[1] in {run.folder} None" in output
    assert "job run succeeded at step 3/3" in output
    status = run.status()
    assert digest(status) in output
    assert [(p["step"], p["workers"]) for p in run.points(run.job)] == [(1, 2), (2, 2), (3, 2)]
    assert run.cli("logs", run.job, "--worker", 0).stdout.startswith(f"in {run.folder}")
    assert run.json("checkpoint", "list", run.job)["checkpoints"] == [status["latest_checkpoint"]]
    assert run.wait(run.job) == status
    assert list(run.directory.glob("tensorboard/*/events.*"))
    assert not list(run.directory.rglob("*.db*"))
    assert [path.suffix for path in (run.folder / "tmp").glob("ballast-launch-*/*")] == [".lock"]

    events = run.events(run.job)
    assert "the job had finished" in run.finish("--", *command)
    assert run.events(run.job) == events

    run.finish("--result", "--", *command)
    longer = ["--set", "training.steps=5", "--", *command]
    assert "has not finished" in run.finish("--result", *longer, status=1)
    # One that is stopped before it has resumed the job must not give the old result as its own.
    waiting = run.launch("--nodes", 2, *longer)
    until(lambda: takeovers(waiting), "the launch")
    waiting.terminate()
    exits(waiting, 75)
    run.finish(*longer)
    assert [p["workers"] for p in run.points(run.job)] == [2, 2, 2, 1, 1]


def test_a_setting_that_is_no_longer_given_is_the_scripts_again(run):
    command = tiny_script(run.folder, steps=4)["command"]
    logs = run.popen("logs", "-f", run.job)
    assert logs.stderr.readline().startswith("waiting for a job to start")
    run.finish("--set", "training.steps=2", "--", *command)
    assert logs.wait(timeout=60) == 0
    output = run.finish("--", *command)
    assert "has a job at step 2" in output
    assert "succeeded at step 4/4" in output
    assert "took no step in this launch" in run.finish("--", *command, "--lr=3")


def test_a_run_moves_from_a_cluster_into_a_directory(run, new_cluster):
    saved = new_cluster().up(1).train(probe("dropout=0.2", steps=4))["latest_checkpoint"]["uri"]
    file = run.write(short_job("dropout=0.2", steps=8))
    origin = [f"training.init_from.{each}" for each in (f"path={saved}", "continue_training=true")]
    run.finish(file, "--set", origin[0], "--set", origin[1])
    run.finish(file, "--set", "training.steps=12")
    assert digest(run.status()) == digest(new_cluster().up(1).train(probe("dropout=0.2")))


def test_the_replicas_are_the_slots_of_the_expected_nodes(run):
    file = run.write(short_job(replicas=None))
    for node in [run.launch(file, "--nodes", 2, "--cpu-slots", slots) for slots in (1, 3)]:
        exits(node, 0)
    assert run.status()["training"]["replicas"] == 4
    assert {point["workers"] for point in run.points(run.job)} == {4}


def test_a_failure_is_every_nodes_result_and_the_next_launch_tries_again(run):
    script = 'echo "out of luck"; test -e mended || exit 3'
    file = run.write(after(script, short_job(spec={"max_restarts": 0})))
    for node in [run.launch(file, "--nodes", 2) for _ in range(2)]:
        assert "exited with status 3" in exits(node, 1)
    status = run.cli("status", run.job).stdout
    assert "out of luck" in status
    assert f"ballast logs --dir {run.directory}" in status
    run.cli("wait", run.job, status=1)
    (run.folder / "mended").touch()
    run.finish(file)


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_on_a_signal_to_every_process_it_saves_and_goes_on_with_other_nodes(run, faults, sent):
    file = run.write(slow_job(faults, steps=600))
    nodes = start_in_turn(run, file, 2)
    status = run.status()
    # Slurm signals the workers too. A terminal does not, as they are in sessions of their own.
    workers = [] if sent == signal.SIGINT else pids(status).values()
    for pid in (*(node.pid for node in nodes), *workers):
        os.kill(pid, sent)
    for node in nodes:
        exits(node, 75)
    stopped = run.status()
    assert stopped["latest_checkpoint"]["step"] == stopped["step"] >= status["step"]
    assert run.events(run.job, "FAILURE") == run.events(run.job, "WORKER_LOST") == []
    run.cli("wait", run.job, status=75)

    faults.clear()
    run.finish(file, "--cpu-slots", 3)
    assert run.events(run.job, "RESTORE")[0].startswith(f"restored step {stopped['step']} ")
    run.assert_undisturbed()


def test_a_coordinator_that_leaves_or_freezes_hands_over_and_the_workers_stay(run, faults):
    first, second, third = start_in_turn(run, run.write(slow_job(faults, steps=1500)), 3)
    before = pids(run.status())
    first.terminate()
    assert "this node has left the run" in exits(first, 75)
    left = pids(run.await_nodes(SECOND, THIRD))
    assert left.items() < before.items()
    assert run.events(run.job, "WORKER_LOST") == []

    leader, other = (second, third) if takeovers(second) else (third, second)
    os.kill(leader.pid, signal.SIGSTOP)
    until(lambda: takeovers(other), "a takeover")
    run.await_training(None, 1)
    os.kill(leader.pid, signal.SIGCONT)
    until(lambda: "is no longer the coordinator: another node" in leader.log(), "the old one")
    assert len(pids(run.await_nodes(SECOND, THIRD)).items() & left.items()) == 1

    faults.clear()
    for node in (leader, other):
        assert "succeeded" in exits(node, 0)
    generations = [int(e.split()[1][:-1]) for e in run.events(run.job, "GENERATION")]
    assert generations == sorted(set(generations))
    assert run.events(run.job, "RESTORE") == []
    run.assert_undisturbed()


def test_after_every_node_is_killed_it_goes_on_even_with_other_settings(run, faults):
    file = run.write(after("echo hello", slow_job(faults, checkpoint={"every_steps": 10})))
    node = run.launch(file)
    run.await_job(None, lambda status: "latest_checkpoint" in status, "a checkpoint")
    follower = run.popen("logs", "-f", run.job)
    refused = run.finish(file, "--set", "training.seed=2", status=1)
    assert f"in use by a launch on {HOST} with other settings: here training.seed" in refused
    workers = pids(run.await_training(None, 1))

    kill_node(node)
    until(lambda: not any(map(is_alive, workers.values())), "the workers to die")
    assert follower.communicate(timeout=60)[0] == "[0] hello\n"
    assert run.status()["message"].startswith("no launch has run it for")
    faults.clear()
    assert "has not renewed its lease" in run.finish(file, "--set", "training.steps=500")
    assert len(run.events(run.job, "RESTORE")) == 1
    run.assert_undisturbed()

    refused = run.finish(file, "--set", "training.optimizer.momentum=0", status=1)
    assert "momentum: cannot be turned on or off" in refused


def test_it_saves_before_the_end_time_of_the_allocation(run, faults):
    end = time.time() + 16
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(int(end)), "SLURMD_NODENAME": "n1"}
    # No real cluster may be asked.
    (run.folder / "bin").mkdir()
    (run.folder / "bin/squeue").symlink_to(shutil.which("false"))
    slurm["PATH"] = f"{run.folder / 'bin'}:{os.environ['PATH']}"
    output = run.finish(run.write(slow_job(faults)), status=75, **slurm)
    assert "n1 is the coordinator" in output
    assert "the allocation ends in" in output
    status = run.status()
    assert (status["state"], status["latest_checkpoint"]["step"]) == (
        "JOB_STATE_PAUSED",
        status["step"],
    )

    machine = Machine(run.folder / "gpus", ["Model A"] * 4)
    run.env = {k: v for k, v in run.env.items() if k != "CUDA_VISIBLE_DEVICES"}
    slurm |= {k: v for k, v in machine.env.items() if k != "CUDA_VISIBLE_DEVICES"}
    del slurm["SLURM_JOB_END_TIME"]
    script = ["--set", "launch=per_node", "--", "sh", "-c", "echo given=$CUDA_VISIBLE_DEVICES"]
    for name, given, count in [
        ("none", {}, 0),
        ("listed", {"SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "3"}, 1),
        ("unlisted", {"SLURM_GPUS_ON_NODE": "2", "SLURM_STEP_GPUS": "1,2"}, 2),
    ]:
        run.job = f"--dir={name}"
        output = run.finish(*script, **slurm, **given)
        assert output.count("GPU-") == count
        assert ("none of the GPUs" in output) == (count == 0)
    run.job = "--dir=short"
    assert "can use 4 GPUs" in run.finish(*script, status=69, SLURM_GPUS_ON_NODE="8", **slurm)
    tasks = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}
    assert "--ntasks-per-node=1" in run.finish(*script, status=1, **slurm, **tasks)


def test_only_the_user_can_read_the_secrets_and_nobody_gets_in_without_them(run, faults):
    node = run.launch(run.write(slow_job(faults, spec={"env": {"KEY": "very-secret"}})))
    (worker,) = members(run.await_training(None, 1))
    lines = Path(f"/proc/{worker['pid']}/environ").read_text().split("\0")
    given = dict(line.split("=", 1) for line in lines if line.startswith("BALLAST_"))
    reach = {name: given[name] for name in ("BALLAST_SERVER", "BALLAST_CA_FILE", "BALLAST_TOKEN")}
    own = run.env
    for change, status, text in [
        ({}, 0, "running"),
        ({"BALLAST_TOKEN": "guess"}, 1, "refused the token"),
        ({"BALLAST_CA_FILE": ""}, 1, "cannot reach"),
    ]:
        run.env = own | reach | change
        result = run.cli("status", given["BALLAST_JOB_ID"], status=status)
        assert text in result.stdout + result.stderr
    node.terminate()
    exits(node, 75)

    state = run.directory / "ballast-state"
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    assert {stat.S_IMODE(p.stat().st_mode) for p in state.rglob("*") if p.is_file()} == {0o600}
    assert files_holding(run.directory, "very-secret") == files_holding(state, "very-secret")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_directory_is_refused(run):
    (run.directory / "ballast-state").mkdir(parents=True)
    os.chown(run.directory / "ballast-state", 12345, 12345)
    assert "belongs to another user" in run.finish("--", "true", status=1)


def test_a_copy_of_a_directory_leaves_the_original_alone(run):
    file = run.write(short_job("dropout=0.2", checkpoint={"keep": 1}))
    run.finish(file)
    original, before = run.directory, sorted(run.directory.rglob("*"))
    run.directory = shutil.copytree(original, run.folder / "a copy é")
    run.job = f"--dir={run.directory}/"
    run.finish(file, "--set", "training.steps=20")
    assert run.events(run.job, "RESTORE")[0].startswith(f"restored step 12 from {run.directory}/")
    assert sorted(original.rglob("*")) == before
    run.assert_undisturbed()


def test_long_histories_are_read_whole_and_the_log_stays_short(run):
    run.finish(run.write(after("seq -f %0200g 5000", short_job("dropout=0.2", steps=3000))))
    state = run.directory / "ballast-state"
    assert len(list(state.glob("log/*"))) == 8
    assert list(state.glob("metrics/*"))
    assert list(state.glob("output/*"))
    output = run.cli("logs", run.job, "--worker", 0).stdout.splitlines()
    assert output[:5000] == [f"{number:0200}" for number in range(1, 5001)]
    run.assert_undisturbed()

    newest = max(state.glob("log/*"))
    newest.write_bytes(newest.read_bytes()[:-1])
    assert f"{newest} is damaged" in run.cli("status", run.job, status=1).stderr
    newest.unlink()
    assert run.status()["step"] == 3000


def test_a_run_on_s3_survives_its_coordinator(tmp_path, faults):
    s3 = S3(tmp_path / "s3")
    run = Run(tmp_path, "s3://bucket/runs/a", **s3.env)
    try:
        first, second = start_in_turn(run, run.write(slow_job(faults, steps=1000)), 2)
        kill_node(first)
        run.await_nodes(SECOND)
        faults.clear()
        exits(second, 0)
        assert run.status()["latest_checkpoint"]["uri"].startswith(
            "s3://bucket/runs/a/checkpoints/"
        )
        assert run.events(run.job, "RESTORE") == []
        run.assert_undisturbed()

        s3.conditional = False
        run.job = "--dir=s3://bucket/runs/b"
        assert "ignores If-None-Match" in run.finish("--", "true", status=1)
        run.job = "--dir=s3://missing/b"
        assert "no such bucket" in run.finish("--", "true", status=1)
    finally:
        run.close()
        s3.close()


def test_a_node_gives_up_on_a_directory_that_hangs_and_on_a_full_disk(run, faults):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces cannot be made here")
    small = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$TMPDIR" && exec "$@"',
    ]
    file = run.write(slow_job(faults))
    full = run.finish("--interface=lo", file, wrapper=[*small, "-"], status=69)
    assert "disk is full" in full

    # Reading a pipe that has no writer never ends.
    os.mkfifo(run.directory / "ballast-state/log/000099999999")
    assert "has not answered for 5s" in run.finish("--patience", 5, file, status=69)


def test_mistakes_are_named(run):
    (run.folder / "file").touch()
    for words, status, text in [
        (["launch", "--", "true"], 2, "--dir is required"),
        (["launch", "--dir", "", "--", "true"], 2, "is empty"),
        (["launch", "--dir", "gs://bucket/a", "--", "true"], 2, "a folder or an s3:// URI"),
        (["launch", "--dir", "a", "train.py"], 2, "-- python train.py"),
        (["launch", "--dir", "a"], 2, "a command after --"),
        (["launch", "--dir", "file", "--", "true"], 1, "Not a directory"),
        (["launch", "--dir", "a", "--interface", "no0", "--", "true"], 69, "no interface no0"),
        (["launch", "--dir", "a", "--requeue", "--", "true"], 1, "is for Slurm"),
        (["launch", "--dir", "a", "--set", "workdir=.", "--", "true"], 1, "sends no code"),
        (["status"], 2, "JOB is required"),
        (["status", "job", "--dir", "a"], 2, "excludes"),
        (["logs", "--dir", "elsewhere"], 1, "no job has been started in"),
    ]:
        assert text in run.cli(*words, status=status).stderr, words
    assert not (run.folder / "elsewhere").exists()


def test_the_first_format_of_a_directory_opens_and_goes_on(run):
    fixture = Path(__file__).parents[1] / "formats/run-v1"
    shutil.copytree(fixture / "run", run.directory)
    status = run.status()
    assert (status["state"], status["step"]) == ("JOB_STATE_PAUSED", 4)
    assert [point["step"] for point in run.points(run.job)] == [1, 2, 3, 4]
    assert run.events(run.job)[0] == "submitted"
    assert run.cli("logs", run.job).stdout == "[0] hello\n"
    run.finish(run.write(json.loads((fixture / "job.json").read_text())))
    assert run.events(run.job, "RESTORE")[0].startswith("restored step 4 ")
    assert run.status()["step"] == 12
