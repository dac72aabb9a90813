"""Plain scripts, which know nothing of Ballast."""

import json
import os
import signal

from support.cluster import is_alive, until
from support.gpus import Machine

# It records its environment and any SIGTERM, and runs until a file tells it how to exit.
SCRIPT = """
import json, os, pathlib, signal, socket, sys, time
folder = pathlib.Path(os.environ["BALLAST_CHECKPOINT_DIR"])
rank = os.environ.get("RANK", os.environ["GROUP_RANK"])
me = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") + "-" + rank
def on_term(*_):
    (folder / f"{me}.term").touch()
    if "stubborn" not in sys.argv:
        sys.exit(0)
signal.signal(signal.SIGTERM, on_term)
if me.endswith("-0"):
    server = socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
(folder / me).write_text(json.dumps(dict(os.environ, pid=os.getpid())))
(folder / me).rename(folder / f"{me}.json")
while not (told := list(folder.glob(f"{me}.exit*"))):
    time.sleep(0.01)
sys.exit(int(told[0].name[-1]))
"""


class Script:
    def __init__(self, cluster, folder, *words, **spec):
        usual = {"launch": "torchrun", "checkpoint": {"store": str(folder)}}
        self.id = cluster.submit({"command": ["python", "-c", SCRIPT, *words]} | usual | spec)
        self.folder = folder / self.id

    def started(self, attempt, count):
        """Each process's environment, by rank."""
        files = [self.folder / f"{attempt}-{rank}.json" for rank in range(count)]
        until(lambda: all(file.exists() for file in files), f"attempt {attempt}")
        return [json.loads(file.read_text()) for file in files]

    def exit(self, attempt, ranks, status=0):
        for rank in ranks:
            (self.folder / f"{attempt}-{rank}.exit{status}").touch()

    def terminated(self):
        return sorted(file.stem for file in self.folder.glob("*.term"))


def column(environments, name):
    return [each.get(name) for each in environments]


def test_the_environment_is_torchruns_across_nodes_with_gpus(new_cluster, tmp_path):
    two, one = (Machine(tmp_path / f"m{count}", ["Model A"] * count) for count in (2, 1))
    cluster = new_cluster().up(1)
    cluster.add_node("a", **two.env)
    cluster.add_node("b", **one.env)
    job = Script(cluster, tmp_path, workers=3)
    seen = job.started(0, 3)
    expected = {
        "LOCAL_RANK": "010",
        "WORLD_SIZE": "333",
        "LOCAL_WORLD_SIZE": "221",
        "GROUP_RANK": "001",
        "GROUP_WORLD_SIZE": "222",
        "ROLE_RANK": "012",
        "ROLE_WORLD_SIZE": "333",
        "TORCHELASTIC_MAX_RESTARTS": "333",
        "OMP_NUM_THREADS": "111",
    }
    assert {name: "".join(column(seen, name)) for name in expected} == expected
    assert len(set(column(seen, "MASTER_PORT"))) == 1
    assert column(seen, "BALLAST_TOKEN") == [None] * 3
    slots = {worker["pid"]: worker["slot"] for worker in cluster.status(job.id)["workers"]}
    for each in seen:
        assert (
            each["CUDA_VISIBLE_DEVICES"].split(",")[int(each["LOCAL_RANK"])] == slots[each["pid"]]
        )
    cluster.cli("cancel", job.id)
    assert job.terminated() == ["0-0", "0-1", "0-2"]

    job = Script(cluster, tmp_path, workers=3, launch="per_node")
    seen = job.started(0, 2)
    assert [len(each.split(",")) for each in column(seen, "CUDA_VISIBLE_DEVICES")] == [2, 1]
    assert column(seen, "BALLAST_FIRST_RANK") == ["0", "2"]
    assert column(seen, "LOCAL_RANK") == [None, None]
    job.exit(0, [0, 1])
    assert cluster.wait(job.id)["workers"] == []


def test_a_failure_restarts_the_whole_group_until_max_restarts(cluster, tmp_path):
    job = Script(cluster, tmp_path, workers=3, max_restarts=1)
    first = job.started(0, 3)
    job.exit(0, [1], status=7)
    second = job.started(1, 3)
    assert job.terminated() == ["0-0", "0-2"]
    assert not any(is_alive(each["pid"]) for each in first)
    os.kill(second[0]["pid"], signal.SIGKILL)
    message = cluster.json("wait", job.id, status=1)["message"]
    assert "exited with status 7 (gave up after 1 restart)" in message


def test_it_succeeds_only_when_every_rank_has(cluster, tmp_path):
    job = Script(cluster, tmp_path, workers=2)
    early = job.started(0, 2)[0]
    job.exit(0, [0])
    until(lambda: not is_alive(early["pid"]), "rank 0 to end")
    Script(cluster, tmp_path, workers=5).started(0, 5)
    job.exit(0, [1])
    assert cluster.wait(job.id)["generation"] == 1
    assert job.terminated() == []


def test_resize_pause_and_preemption_restart_it_in_the_same_folder(cluster, tmp_path):
    job = Script(cluster, tmp_path, workers=2, max_restarts=0)
    job.started(0, 2)
    cluster.cli("resize", job.id, "1:6")
    assert column(job.started(1, 6), "WORLD_SIZE") == ["6"] * 6
    urgent = Script(cluster, tmp_path, workers=3, priority=1)
    assert column(job.started(2, 3), "WORLD_SIZE") == ["3"] * 3
    urgent.started(0, 3)
    assert cluster.json("pause", job.id)["state"] == "JOB_STATE_PAUSED"
    assert len(job.terminated()) == 2 + 6 + 3
    cluster.cli("resume", job.id, "--workers", 1)
    job.started(3, 1)
    job.exit(3, [0])
    cluster.wait(job.id)


def test_a_script_that_ignores_sigterm_is_killed_after_the_grace_period(cluster, tmp_path):
    job = Script(cluster, tmp_path, "stubborn", timeouts={"stop_seconds": 2})
    (seen,) = job.started(0, 1)
    cluster.cli("pause", job.id)
    assert job.terminated() == ["0-0"]
    assert not is_alive(seen["pid"])


def test_it_runs_on_through_a_restart_of_the_coordinator(new_cluster, tmp_path):
    cluster = new_cluster().up(2)
    job = Script(cluster, tmp_path, workers=2)
    job.started(0, 2)
    os.kill(cluster.info["server_pid"], signal.SIGKILL)
    until(lambda: not is_alive(cluster.info["server_pid"]), "the coordinator to die")
    job.exit(0, [0, 1])
    assert cluster.up(2).wait(job.id)["generation"] == 1


def test_training_fields_are_refused(cluster):
    spec = {"command": ["true"], "launch": "torchrun", "training": {"steps": 3}}
    assert (
        "means nothing with `launch: torchrun`"
        in cluster.cli("submit", cluster.write(spec), status=1).stderr
    )


def test_a_script_behind_a_shell_gets_its_grace_period(cluster, tmp_path):
    wrapped = ["sh", "-c", 'python -c "$0" stubborn; true', SCRIPT]
    job = Script(cluster, tmp_path, command=wrapped)
    (seen,) = job.started(0, 1)
    shell = cluster.await_job(job.id, lambda s: s["workers"][0]["pid"], "its pid")["workers"][0][
        "pid"
    ]
    pause = cluster.popen("pause", job.id)
    until(lambda: job.terminated() and not is_alive(shell), "SIGTERM")
    assert cluster.status(job.id)["state"] == "JOB_STATE_RUNNING"
    assert is_alive(seen["pid"])
    job.exit(0, [0])
    assert pause.wait() == 0


def test_a_script_that_signals_itself_is_not_restarted_for_ever(cluster):
    job = cluster.fail({"command": ["sh", "-c", "kill 0"], "launch": "torchrun", "max_restarts": 1})
    assert "killed by signal 15" in job["message"]


def test_a_lost_node_is_not_counted_although_the_other_ranks_fail_first(new_cluster, tmp_path):
    cluster = new_cluster(BALLAST_HEARTBEAT_TIMEOUT="5").up(1)
    agent = cluster.add_node("zz", "--cpu-slots", 1)
    job = Script(cluster, tmp_path, workers="1:2", max_restarts=0)
    job.started(0, 2)
    agent.kill()
    job.exit(0, [0], status=1)
    assert job.started(1, 1)[0]["WORLD_SIZE"] == "1"
    assert "exited with status 1" in cluster.events(job.id, "FAILURE")[0]


def test_a_script_that_its_agent_stopped_has_not_succeeded(new_cluster, tmp_path):
    cluster = new_cluster().up(1)
    job = Script(cluster, tmp_path)
    job.started(0, 1)
    os.kill(cluster.info["server_pid"], signal.SIGKILL)
    os.kill(cluster.info["agent_pid"], signal.SIGTERM)
    until(lambda: job.terminated() and not is_alive(cluster.info["agent_pid"]), "the agent to stop")
    cluster.up(1)
    job.started(1, 1)
