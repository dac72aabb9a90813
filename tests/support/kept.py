"""Checks of what a job has kept."""

from pathlib import Path


def saved_steps(cluster, job):
    """Of the whole checkpoints in the store, recorded or not."""
    return {
        int(path.parent.name.split("-")[1])
        for path in cluster.home.glob(f"*/{job}/*/manifest.json")
    }


def assert_kept(cluster, job):
    """For a job at rest: it has all that its policy names, and its store has nothing else."""
    status = cluster.status(job)
    policy, last = status["spec"]["checkpoint"], status["step"]
    values = dict(cluster.values(job))
    assert [step for step in values if "loss" in values[step]] == list(range(1, last + 1))

    every, best = policy["keep_every_steps"], policy["keep_best"]
    scores = {step: each[best["metric"]] for step, each in values.items() if best["metric"] in each}
    ranking = sorted(scores, key=scores.get, reverse=best.get("best") == "BEST_HIGHEST")
    wanted = {*range(every, last + 1, every), *ranking[: best.get("count", 1)], last}
    kept = cluster.json("checkpoint", "list", job)["checkpoints"]
    steps = [each["step"] for each in kept]
    assert wanted <= set(steps)
    assert set(steps[: -policy.get("keep", 3)]) <= wanted
    assert not status.get("missed_checkpoints")

    folders = [Path(each["uri"]) for each in kept]
    (other,) = set(folders[0].parent.iterdir()) - set(folders)
    assert other.name.startswith(".witness-")
    for folder in folders:
        files = cluster.json("checkpoint", "inspect", folder)["files"]
        assert {path.name for path in folder.iterdir()} == {
            "manifest.json",
            *(each["name"] for each in files),
        }
        cluster.cli("checkpoint", "verify", folder)
