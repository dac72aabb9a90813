"""A job that tests disturb, and the check that nothing came of it."""

from support.cluster import digest, members, probe

STEPS = 600
RANGE = {"min": 1, "max": 4}


def elastic(*options, workers=RANGE, **fields):
    return probe("dropout=0.2", *options, workers=workers, **{"steps": STEPS} | fields)


def pids(status):
    return {worker["id"]: worker["pid"] for worker in members(status)}


class Reference:
    """An undisturbed run of `elastic` on one worker."""

    def __init__(self, cluster):
        job = cluster.train(elastic(workers=1))
        self.digest = digest(job)
        self.losses = self.losses_of(cluster, job["id"])

    @staticmethod
    def losses_of(cluster, job):
        return [(step, values["loss"]) for step, values in cluster.values(job)]

    def check(self, cluster, job, faults, restores=0):
        """Lets the job finish. It must have every step's loss once, and end on the same bits."""
        faults.clear()
        status = cluster.wait(job)
        assert digest(status) == self.digest
        assert status["same_bits"]
        assert self.losses_of(cluster, job) == self.losses
        assert len(cluster.events(job, "RESTORE")) == restores
