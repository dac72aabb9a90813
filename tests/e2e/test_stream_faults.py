"""Streams in real jobs, with prefetching, through kills, resizes and resumes at random steps."""

import os
import random
import re
import signal

import pytest
from support import streams
from support.cluster import digest, members, until
from support.marks import long_except
from support.scripts import SUPPORT, Gates, python_job, script


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = streams.write(tmp_path_factory.mktemp("streams"))
    streams.write_one(made)
    return made


def job_over(folder, kind, front_end, **fields):
    words = SUPPORT / "stream_probe.py", folder, kind, front_end
    return python_job(
        *words, replicas=3, global_batch=11, loader_workers=2, **{"steps": 24} | fields
    )


def disturb(cluster, spec, draw, folder):
    """Kills a worker and shrinks the job. Then a second job resumes one of its checkpoints."""
    kill, shrink, kept = draw.randint(1, 8), draw.randint(11, 20), draw.randint(1, 22)
    gates = Gates(folder, kill, shrink)
    fields = {"workers": "1:3", "checkpoint": {"keep_every_steps": kept}}
    job = cluster.submit(gates.wrap(spec) | fields)
    with gates.at(cluster, job, kill) as status:
        os.kill(draw.choice(members(status))["pid"], signal.SIGKILL)
    with gates.at(cluster, job, shrink):
        cluster.cli("resize", job, 1)
        until(lambda: len(members(cluster.status(job))) == 1, "the new generation")
    disturbed = cluster.wait(job)
    assert "killed by signal 9" in cluster.events(job, "FAILURE")[0]
    assert cluster.points(job)[-1]["workers"] == 1

    saved = cluster.json("checkpoint", "list", job)["checkpoints"]
    (uri,) = (each["uri"] for each in saved if each["step"] == kept)
    resumed = cluster.wait(cluster.cli("resume", "--from", uri, "--workers", 2).stdout.strip())
    first = cluster.points(resumed["id"])[0]
    assert (first["step"], first["workers"]) == (kept + 1, 2)
    return disturbed, resumed


IN_FIT = {"generator", "interleaved", "json lines", "resampled", "tables", "uneven with state"}


@pytest.mark.parametrize("kind", long_except(streams.KINDS, "webdataset", "generator"))
def test_a_job_sees_the_undisturbed_samples(cluster, folder, tmp_path, kind):
    spec = job_over(folder, kind, "fit" if kind in IN_FIT else "loop")
    steady = cluster.train(spec)
    ids = {step: values["ids"] for step, values in cluster.values(steady["id"])}
    assert len(ids) == 24
    disturbed, resumed = disturb(cluster, spec, random.Random(kind), tmp_path / "gates")
    for job in (disturbed, resumed):
        assert all(values["ids"] == ids[step] for step, values in cluster.values(job["id"]))
        assert (digest(job), job["same_bits"]) == (digest(steady), True)
    replays = [
        each for each in cluster.events(disturbed["id"], "WARNING") if "again to reach" in each
    ]
    if kind == "generator":
        assert re.search(
            r"read \d+ samples again to reach step \d+, which took [\d.]+ s", replays[0]
        )
    elif kind == "webdataset":
        assert replays == []


def test_a_worker_that_dies_while_the_streams_are_read_costs_no_sample(cluster, tmp_path):
    text = """
        import signal

        worker = os.getpid()

        def numbers(replica, replicas):
            for n in range(replica, 10 + 6 * replica, replicas):
                if n == 11 and len(sys.argv) > 1 and not os.path.exists(sys.argv[1]):
                    open(sys.argv[1], "w").close()
                    os.kill(worker, signal.SIGKILL)
                yield torch.tensor([float(n)])

        run = ballast.init(global_batch=3, replicas=3, epochs=2, loader_workers=0)
        model, seen = nn.Linear(1, 1), {"sum": 0.0}
        run.track(model=model, seen=seen)
        for step in run.steps(ballast.Stream(numbers)):
            mean = step.backward(lambda x: x.mean() + 0 * model(x).sum())
            seen["sum"] += step.samples * float(mean)
        assert round(seen["sum"]) == 2 * sum([*range(0, 10, 3), *range(1, 16, 3), *range(2, 22, 3)])
    """
    spec = script(tmp_path, text)
    spec["command"].append(str(tmp_path / "fired"))
    final = cluster.train(spec | {"workers": "1:3"})
    assert (tmp_path / "fired").exists()
    assert "killed by signal 9" in cluster.events(final["id"], "FAILURE")[0]
    assert (final["step"], final["total_steps"], final["same_bits"]) == (14, 14, True)
