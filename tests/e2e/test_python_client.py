"""ballast.Client."""

import subprocess

import pytest
from support.cluster import digest, probe

import ballast
from ballast.v1 import job_pb2


def test_it_finds_the_local_cluster_and_needs_no_torch(cluster):
    code = "import sys; sys.modules['torch'] = None\n"
    code += "import ballast; print(len(ballast.Client().nodes()))"
    assert subprocess.check_output(["python", "-c", code], env=cluster.env, text=True) == "1\n"


def test_it_steers_a_job_as_the_cli_does(cluster, faults, tmp_path):
    with cluster.client() as client:
        job = client.submit(
            cluster.write(probe(faults.option, steps=10**6)), workers="1:2", workdir=tmp_path
        )
        next(news for news in client.watch(job.id) if news.job.step > 0)
        assert client.resize(job.name, 3).spec.workers.max == 3
        paused = client.pause(job.id)
        assert paused.state == job_pb2.JOB_STATE_PAUSED
        steps = paused.step + 3
        client.resume(job.id, workers=1, set={"training.steps": steps})
        final = client.wait(job.id)
        assert [point.step for point in client.metrics(job.id)] == list(range(1, steps + 1))
        assert client.checkpoints(job.id)[-1] == final.latest_checkpoint
        assert "asked to pause" in [event.message for event in client.events(job.id)]

        again = client.resume(
            checkpoint=paused.latest_checkpoint.uri, set={"training.steps": steps}
        )
        expected = digest(cluster.train(probe(steps=steps)))
        assert (
            client.wait(again.id).latest_checkpoint.digest
            == expected
            == final.latest_checkpoint.digest
        )
        assert again.id in [each.id for each in client.list()]


def test_logs_cancel_and_drain(cluster):
    with cluster.client() as client:
        job = client.submit(
            {"command": "sh -c 'echo héllo; exec sleep 1000'", "launch": "torchrun"}
        )
        assert next(client.logs(job.id, follow=True)).text == "héllo"
        assert client.cancel(job.id).state == job_pb2.JOB_STATE_CANCELLED
        with pytest.raises(ballast.Error, match="cancelled"):
            client.wait(job.id)
        name = client.nodes()[0].name
        assert client.drain(name).state != client.drain(name, undo=True).state


def test_errors_name_their_cause(cluster):
    with cluster.client() as client:
        with pytest.raises(ballast.Error, match="Did you mean workers"):
            client.submit({"command": ["true"], "wrokers": 2})
        with pytest.raises(ballast.Error) as caught:
            client.status("nobody")
        assert caught.value.code == "NOT_FOUND"
    with (
        ballast.Client(cluster.info["address"], "wrong") as client,
        pytest.raises(ballast.Error) as caught,
    ):
        client.list()
    assert caught.value.code == "UNAUTHENTICATED"
