"""What nodes and the coordinator keep of a job, and for how long."""

import os

from support.cluster import probe, until
from support.elastic import elastic

TWO_SECONDS = str(2 / 86400)


def with_code(cluster, spec, name):
    folder = cluster.folder / name
    folder.mkdir()
    (folder / "train.py").write_text(f"# {name}")
    command = ["sh", "-c", 'echo hello; exec "$@"', "-", *spec["command"]]
    return spec | {"workdir": str(folder), "command": command}


def on_node(cluster, job):
    return {path.parent.name for path in (cluster.home / "agent").glob(f"*/{job}")} - {"last-used"}


def age_archives(cluster):
    """One of the last hour may be on its way to a job."""
    for path in (cluster.home / "workdirs").iterdir():
        os.utime(path, (0, 0))


def test_a_deleted_job_leaves_nothing_on_its_node(new_cluster):
    cluster = new_cluster().up(1)
    kept, deleted = (cluster.train(with_code(cluster, probe(), name))["id"] for name in "ab")
    assert on_node(cluster, deleted) == {"logs", "work"}
    age_archives(cluster)
    cluster.cli("delete", deleted)
    agent = cluster.home / "agent"
    until(
        lambda: not on_node(cluster, deleted) and not (agent / "jobs-to-delete").exists(),
        "the node",
    )
    assert on_node(cluster, kept) == {"logs", "work"}
    assert len(list((cluster.home / "workdirs").iterdir())) == 1


def test_output_and_code_expire_once_a_job_is_over(new_cluster, faults):
    cluster = new_cluster(BALLAST_KEEP_DAYS=TWO_SECONDS, BALLAST_NODE_KEEP_DAYS=TWO_SECONDS).up(2)
    running = cluster.submit(with_code(cluster, elastic(faults.option, workers=1), "a"))
    paused = cluster.submit(with_code(cluster, probe(spec={"pause_at_step": 2}), "b"))
    cluster.cli("wait", paused, status=1)
    finished = cluster.train(with_code(cluster, probe(), "c"))
    age_archives(cluster)

    until(lambda: "the output was deleted" in cluster.logs(finished["id"]), "the coordinator")
    until(lambda: not on_node(cluster, finished["id"]) | on_node(cluster, paused), "the node")
    until(lambda: len(list((cluster.home / "workdirs").iterdir())) == 2, "the archive to go")
    assert len(cluster.logs(finished["id"]).splitlines()) == 1
    assert len(cluster.points(finished["id"])) == 12
    assert on_node(cluster, running) == {"logs", "work"}
    assert cluster.logs(running) == cluster.logs(paused) == "[0] hello\n"

    assert cluster.resume({"id": paused}, 1)["step"] == 12
    cluster.cli("resume", finished["id"], "--set", "max_restarts=0")
    assert "resume --from" in cluster.json("wait", finished["id"], status=1)["message"]
    uri = finished["latest_checkpoint"]["uri"]
    cluster.cli("resume", "--from", uri, "--follow", "--set", "training.steps=14")


def test_what_an_earlier_release_left_gets_the_whole_time(new_cluster):
    cluster = new_cluster()
    result = cluster.home / "agent/work/j012345678/code/model.pt"
    result.parent.mkdir(parents=True)
    result.touch()
    (result.parents[2] / "notes").touch()
    for path in (result, *result.parents[:2]):
        os.utime(path, (0, 0))
    cluster.up(1).cli("down")
    assert result.exists()
    os.utime(cluster.home / "agent/last-used/j012345678", (0, 0))
    cluster.up(1)
    until(lambda: not result.exists(), "the folder to go")
    assert [path.name for path in cluster.home.glob("agent/*/notes")] == ["notes"]
