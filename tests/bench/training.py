"""Throughput, start-up and recovery. Asking takes a core, so these sleep while they measure."""

import time

from sides import BATCHES, WARM_STEPS, Ours, Peer, Torchft, Work
from support.cluster import until


def compare(bench, work, measure, peer=Peer):
    results = {}
    for name, side in (("ballast", Ours), ("peer", peer)):
        with side(bench, work).training() as run:
            results[name] = measure(run)
    return results


def speed(bench, run):
    time.sleep(bench.size(5, 0))
    steps = until(lambda: (s := run.steps()[WARM_STEPS - 1 :])[1:] and s, "a further step")
    assert {step.workers for step in steps} == {run.work.workers}
    return BATCHES[run.work.model] * (len(steps) - 1) / (steps[-1].time - steps[0].time)


def samples_per_second(bench, work):
    return compare(bench, work, lambda run: speed(bench, run))


def own_loop(bench):
    """Here the peer is ballast.fit."""
    results = {}
    for model in bench.size(("cnn", "lm"), ("lm",)):
        for workers in bench.size((1, 2), (2,)):
            row = results[f"{model} on {workers} of 2 cores, a loop beside fit, samples/s"] = {}
            for side, way in (("ballast", "loop"), ("peer", "fit")):
                with Ours(bench, Work(model, workers, way=way)).training() as run:
                    row[side] = speed(bench, run)
    return results


def throughput(model):
    def measure(bench):
        return {
            f"{model} on {n} of 2 cores, samples/s": samples_per_second(bench, Work(model, n))
            for n in bench.size((1, 2), (2,))
        }

    return measure


def replicas(bench):
    return {"cnn, 8 replicas on 2 workers, samples/s": samples_per_second(bench, Work(shares=4))}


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
    return {"kill -9 to the next step, s": compare(bench, Work(save_every=100), recovery)}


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
    with Ours(bench, work).training() as run:
        undisturbed = steps_gained(run, killing=False)
    return {
        f"steps in {period * periods} s with a kill every {period} s": killed,
        "the same with no kill": {"ballast": undisturbed},
    }
