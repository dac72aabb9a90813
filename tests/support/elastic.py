"""A job that tests disturb, and the check that nothing came of it."""

from support.cluster import digest, members, probe


def elastic(*options, **fields):
    """It has no end of its own, so that no test races with it."""
    return probe("dropout=0.2", *options, **{"workers": "1:4", "steps": 10**9} | fields)


def with_output(spec):
    """Each of its workers prints a line as it starts."""
    return spec | {"command": ["sh", "-c", 'echo hello; exec "$0" "$@"', *spec["command"]]}


def pids(status):
    return {worker["id"]: worker["pid"] for worker in members(status)}


def losses(cluster, job):
    return [(step, values["loss"]) for step, values in cluster.values(job)]


def assert_undisturbed(cluster, job, restores=0, gaps=False, spec=None):
    """Pauses the job after a further step, and compares it with one worker's run to that step."""
    step = cluster.status(job)["step"]
    cluster.await_job(job, lambda s: s["stepping"] and s["step"] > step, "a step")
    status = cluster.json("pause", job)
    reference = cluster.train(elastic(workers=1, steps=status["step"], spec=spec))
    assert digest(status) == digest(reference)
    assert status["same_bits"]
    ours, expected = losses(cluster, job), losses(cluster, reference["id"])
    assert set(ours) <= set(expected) if gaps else ours == expected
    assert len(cluster.events(job, "RESTORE")) == restores
