"""Start-up and recovery. Asking takes a core, so these sleep while they measure."""

import time

from figures import Figure
from sides import Ours, Peer, Torchft, Work
from support.cluster import until


def compare(bench, work, measure, peer=Peer):
    results = {}
    for name, side in (("ballast", Ours), ("peer", peer)):
        with side(bench.cluster, bench.data, work).training() as run:
            results[name] = measure(run)
    return results


def first_step(run, wanted):
    time.sleep(1)
    return until(lambda: next(filter(wanted, run.steps()), None), "a step")


def start(bench):
    times = compare(bench, Work(), lambda run: run.steps()[0].time - run.launched)
    return {"submission to the first step, s": times}


def recovery(run):
    killed, is_later = run.kill()
    return first_step(run, is_later).time - killed


def kill(bench):
    ways = {"kill -9 to the next step, s": "", "kill -9 to the next step of a Python job, s": "fit"}
    return {
        name: Figure(compare(bench, Work(save_every=100, way=way), recovery), target=26)
        for name, way in ways.items()
    }


def kill_beside_torchft(bench):
    times = compare(bench, Work(save_every=100), recovery, Torchft)
    return {"kill -9 to the next step, beside torchft, s": times}


def resize(bench):
    def measure(run):
        run.shrink()
        after = first_step(run, lambda step: step.workers == 1)
        return after.time - max(step.time for step in run.steps() if step.workers == 2)

    times = compare(bench, Work(resizable=True), measure)
    return {"last step on 2 workers to the first on 1, s": times}


def faults(bench):
    period, periods = 10, bench.size(12, 1)

    def steps_gained(run, killing=True):
        begin = time.time()
        for number in range(periods):
            time.sleep(max(0, begin + (number + 0.5) * period - time.time()))
            if killing:
                run.kill()
        end = begin + periods * period
        time.sleep(end + 0.5 - time.time())
        steps = run.steps()
        # Steps that are taken again count once.
        return max(s.number for s in steps if s.time < end) - max(
            s.number for s in steps if s.time < begin
        )

    work = Work(save_every=100)
    killed = compare(bench, work, steps_gained)
    with Ours(bench.cluster, bench.data, work).training() as run:
        undisturbed = steps_gained(run, killing=False)
    return {
        f"steps in {period * periods} s with a kill every {period} s": killed,
        "the same with no kill": {"ballast": undisturbed},
    }
