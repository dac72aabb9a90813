"""Samples a second. Both sides are started once, and each is suspended while the other runs."""

import contextlib
import os
import signal
import time

from figures import paired
from sides import BATCHES, Ours, Peer, Work, own_cluster

from ballast._speed import pairing

# A worker reports its steps four times a second, so a slice ends just after a report.
SLICE_SECONDS = 0.55
FEWEST_STEPS = 2


class Suspended:
    """A running side, which from now on trains only inside `rate`."""

    def __init__(self, run):
        self.run, self.pids, self.seconds = run, run.pids(), SLICE_SECONDS
        self.send(signal.SIGSTOP)

    def send(self, number):
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):  # `check` will say why.
                os.kill(pid, number)

    def close(self):
        self.send(signal.SIGCONT)

    def rate(self):
        """Over the steps that lie wholly inside a slice, which grows until it holds enough."""
        while True:
            self.send(signal.SIGCONT)
            resumed = time.time()
            time.sleep(self.seconds)
            self.send(signal.SIGSTOP)
            self.run.check()
            # The first of these ends the step that the last slice cut in two.
            steps = [step for step in self.run.steps() if step.time > resumed]
            if len(steps) > FEWEST_STEPS:
                assert {step.workers for step in steps} == {self.run.work.workers}
                samples = BATCHES[self.run.work.model] * (steps[-1].number - steps[0].number)
                return samples / (steps[-1].time - steps[0].time)
            self.seconds += 0.25


@contextlib.contextmanager
def taking_turns(bench, sides):
    """Starts each side, which is its class and its work, and gives a function for its slices."""
    with contextlib.ExitStack() as stack:
        slots = sum(work.workers for _, work in sides)
        # It does not take a suspended worker for lost.
        cluster = stack.enter_context(own_cluster(slots, BALLAST_HEARTBEAT_TIMEOUT="3600"))
        slices = []
        for side, work in sides:
            run = stack.enter_context(side(cluster, bench.data, work).training())
            slices.append(stack.enter_context(contextlib.closing(Suspended(run))).rate)
        for rate in slices:  # Finds the length of its slices.
            rate()
        yield slices


def compare(bench, target, *sides):
    """Ballast's column comes first."""
    with taking_turns(bench, sides) as slices:
        return paired(pairing.compare(*slices, bench.size(bench.cap, 0)), target)


def beside_ddp(bench, target, work):
    return compare(bench, target, (Ours, work), (Peer, work))


def on_each_count(model, target, compiled=False):
    def measure(bench):
        return {
            f"{model}{', compiled,' * compiled} on {n} of 2 cores, samples/s": beside_ddp(
                bench, target, Work(model, n, compiled=compiled)
            )
            for n in bench.size((1, 2), (2,))
        }

    return measure


def resnet18(bench):
    """On 2 workers, only the peer with SyncBatchNorm computes what Ballast does."""
    cases = {
        "1 of 2 cores": (1.0, Work("resnet18", 1)),
        "2 of 2 cores": (0.95, Work("resnet18")),
        "2 of 2 cores, beside SyncBatchNorm": (1.2, Work("resnet18", sync_batch_norm=True)),
    }
    return {
        f"resnet18 on {name}, samples/s": beside_ddp(bench, *cases[name])
        for name in list(cases)[bench.size(0, -1) :]
    }


def replicas(bench):
    return {"cnn, 8 replicas on 2 workers, samples/s": beside_ddp(bench, 0.95, Work(shares=4))}


def own_loop(bench):
    """Here the peer is ballast.fit."""
    return {
        f"{model} on {n} of 2 cores, a loop beside fit, samples/s": compare(
            bench, 0.97, *((Ours, Work(model, n, way=way)) for way in ("loop", "fit"))
        )
        for model in bench.size(("cnn", "lm"), ("lm",))
        for n in bench.size((1, 2), (2,))
    }


def control(bench):
    """A check of the method: a side beside itself must give 1."""
    return {
        f"cnn on 2 of 2 cores, {name} beside itself, samples/s": compare(
            bench, None, (side, Work()), (side, Work())
        )
        for name, side in bench.size({"DDP": Peer, "Ballast": Ours}, {"Ballast": Ours}).items()
    }
