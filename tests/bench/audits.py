"""What audits and fingerprints cost, from the times of single steps."""

import itertools
import statistics
import time

from sides import Ours, Work
from support.scripts import tiny_script

EVERY, DEFAULT_EVERY = 10, 200
FROZEN_MB = 100


class OftenAudited(Ours):
    def settings(self):
        return {"audit_every_steps": EVERY}


def step_times(points):
    """By step. Each includes the boundary before it."""
    ends = {each.step: each.time.ToNanoseconds() / 1e9 for each in points}
    return {step: ends[step] - ends[step - 1] for step in ends if step - 1 in ends}


def cost_in_percent(bench, work):
    """Sets each audit, with the comparison of states that follows it, against nearby steps."""
    with OftenAudited(bench.cluster, bench.data, work).training() as run:
        while run.client.status(run.job).step < (bench.size(15, 1) + 1) * EVERY:
            run.check()
            time.sleep(1)  # Asking takes a core.
        times = step_times(run.client.metrics(run.job))
    costs = []
    for step in itertools.takewhile(lambda each: each + 5 in times, itertools.count(EVERY, EVERY)):
        usual = statistics.median(times[step + offset] for offset in (-3, -2, -1, 2, 3, 4))
        costs.append((times[step] + times[step + 1]) / usual - 2)
    return 100 * statistics.median(costs) / DEFAULT_EVERY


def fingerprint_milliseconds(bench):
    """A parameter that is frozen and unused costs a step nothing else."""

    def seconds(megabytes):
        before = f"""
            def make():
                model = nn.Linear(1, 1)
                model.bulk = nn.Parameter(torch.rand({megabytes} * 250_000), requires_grad=False)
                return model
        """
        spec = tiny_script(bench.cluster.folder, before, model="make", steps=bench.size(150, 5))
        with bench.cluster.client() as client:
            return statistics.median(step_times(client.metrics(client.run(spec).id)).values())

    return 1000 * (seconds(FROZEN_MB) - seconds(0))


def audits(bench):
    works = [Work(model, n) for model in ("cnn", "mlp", "resnet18", "lm") for n in (1, 2)]
    works += [Work("cnn", shares=4)]
    figures = {
        f"{work.model}, {work.shares * work.workers} replicas on {work.workers} of 2 cores, "
        "audits, % of the time": {"ballast": cost_in_percent(bench, work)}
        for work in works[bench.size(0, -1) :]
    }
    name = f"fingerprints of {FROZEN_MB} MB of parameters, ms a step"
    return figures | {name: {"ballast": fingerprint_milliseconds(bench)}}
