"""Sharded training beside ZeroRedundancyOptimizer and FSDP2: speed, memory and a kill."""

import contextlib
import itertools
import json
import math
import statistics
import tempfile
import time
from pathlib import Path

from figures import Figure, paired
from sides import BATCHES, HERE, Ours, Peer, Work, own_cluster
from support.cluster import until
from throughput import taking_turns
from training import first_step

from ballast._speed import pairing

# By their ways in sharded_worker.py.
NAMES = {
    "1": "1 copy",
    "2": "2 copies",
    "none": "unsharded",
    "zero": "ZeRO",
    "fsdp": "FSDP2",
    "fsdp-reshard": "FSDP2 that reshards",
}
PEERS = ("zero", "fsdp")
# Two copies on two workers would shard nothing.
COPIES = {2: ("1",), 4: ("1", "2")}
# Bytes a parameter: two moments in float32.
ADAMW_STATE = 8
STEADY_SECONDS = 3


class Sharded:
    """What the sides share. Each has a `folder`, in which its workers report."""

    def words(self):
        model, way = self.work.model, self.work.way
        measure = "memory" if self.work.returns_memory else "speed"
        return [HERE / "sharded_worker.py", self.folder, model, way, BATCHES[model], measure]

    def reports(self, name):
        """Each worker's figure, in bytes a parameter."""
        paths = list(self.folder.glob("report*"))
        assert len(paths) == self.work.workers, f"{len(paths)} workers reported"
        return [json.loads(path.read_text())[name] for path in paths]

    def require_copies(self, copies):
        """Fails unless the optimizer's state is there that many times, and spread evenly."""
        held, due = self.reports("state"), ADAMW_STATE * copies
        spread = math.isclose(sum(held), due, rel_tol=0.01) and max(held) < 1.25 * due / len(held)
        assert spread, (
            f"{NAMES[self.work.way]}: the workers hold {held} bytes a parameter of AdamW's state, "
            f"where each should hold about {due / len(held)}"
        )


class OursSharded(Sharded, Ours):
    def optimizer(self):
        """The program has its own."""

    def command(self):
        return ["python", *map(str, self.words())]

    @contextlib.contextmanager
    def training(self):
        with tempfile.TemporaryDirectory() as folder:
            self.folder, way = Path(folder), self.work.way
            with super().training():
                self.require_copies(self.work.workers if way == "none" else int(way))
                yield self


class PeerSharded(Sharded, Peer):
    def command(self):
        return self.words()

    @contextlib.contextmanager
    def training(self):
        with super().training():
            self.require_copies(1)
            yield self


def side(way):
    return PeerSharded if way.startswith(PEERS) else OursSharded


def label(workers, ours, theirs):
    return f"{workers} workers, {NAMES[ours]}, beside {NAMES[theirs]}"


def speed(bench, workers):
    """The target is against the faster peer, so it must be met against both."""
    ways = (*COPIES[workers], *PEERS, "none")
    pairs = list(itertools.product(COPIES[workers], (*PEERS, "none")))
    indices = [(ways.index(ours), ways.index(theirs)) for ours, theirs in pairs]
    with taking_turns(bench, [(side(way), Work("gpt", workers, way=way)) for way in ways]) as turns:
        results = pairing.compare_pairs(turns, indices, bench.size(bench.cap, 0))
    return {
        f"{label(workers, *pair)}, samples/s": paired(rounds, 0.95 if pair[1] in PEERS else None)
        for pair, rounds in zip(pairs, results, strict=True)
    }


def memory(bench, workers):
    """The busiest worker's peak, over what it had before it made the model."""
    others, peaks = bench.size((*PEERS, "fsdp-reshard", "none"), ("fsdp-reshard",)), {}
    with own_cluster(workers) as cluster:
        for way in (*COPIES[workers], *others):
            work = Work(bench.size("gpt-large", "gpt"), workers, way=way, returns_memory=True)
            with side(way)(cluster, bench.data, work).training() as run:
                peaks[way] = max(run.reports("peak"))
    return {
        f"{label(workers, ours, theirs)}, bytes a parameter": {
            "ballast": peaks[ours],
            "peer": peaks[theirs],
        }
        for ours, theirs in itertools.product(COPIES[workers], others)
    }


def speed_and_memory(bench):
    figures = {}
    for measure, workers in itertools.product((speed, memory), bench.size(COPIES, (2,))):
        figures |= measure(bench, workers)
    return figures


def steady_step(run, workers):
    """The median seconds of a step on this many workers, from now on."""
    begin = time.time()
    time.sleep(STEADY_SECONDS)

    def times():
        return [each.time for each in run.steps() if each.time > begin and each.workers == workers]

    until(lambda: len(times()) > 3, "some steps")
    return statistics.median(b - a for a, b in itertools.pairwise(times()))


def kill(bench):
    """As in any job, a worker starts on the same cores to replace the one that is killed."""
    work = Work("gpt", 4, save_every=10**9, way="2")
    with own_cluster(4) as cluster, OursSharded(cluster, bench.data, work).training() as run:
        usual, reached = steady_step(run, 4), run.steps()[-1].number
        killed, is_later = run.kill()
        first = first_step(run, is_later)
        second = first_step(run, lambda step: step.number == first.number + 1)
        run.shrink()  # So that the replacement does not join.
        cluster.await_training(run.job, 3)
        survivors = steady_step(run, 3)
        assert not cluster.events(run.job, "RESTORE"), "a checkpoint was restored"
        assert first.number > reached, "the job went back"
    return {
        "kill -9 to the next step on 3 workers, beside a step on 4, seconds": Figure(
            {"ballast": first.time - killed, "peer": usual}, target=3, is_cost=True
        ),
        "the step after, with the save that follows a loss, seconds": {
            "ballast": second.time - first.time,
            "peer": usual,
        },
        "a steady step on the 3, seconds": {"ballast": survivors, "peer": usual},
    }
