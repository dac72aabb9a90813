"""ballast.Client."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support.cluster import Cluster, digest, probe

import ballast
from ballast.v1 import job_pb2, job_service_pb2_grpc
from ballast.v1 import job_service_pb2 as api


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


class Coordinator(job_service_pb2_grpc.JobServiceServicer):
    """Fails the first `failures` calls that change something, as one that restarts does."""

    def __init__(self, code, failures):
        self.code, self.failures, self.requests = code, failures, []
        self.job = job_pb2.Job(id="id", name="name", state=job_pb2.JOB_STATE_SUCCEEDED)

    def note(self, request, context):
        self.requests.append(request)
        if len(self.requests) <= self.failures:
            context.abort(self.code, "restarting")

    def GetJob(self, request, context):
        return api.GetJobResponse(job=self.job)

    def ListNodes(self, request, context):
        return api.ListNodesResponse()

    def SubmitJob(self, request, context):
        self.note(request, context)
        return api.SubmitJobResponse(job=self.job)

    def PauseJob(self, request, context):
        self.note(request, context)
        return api.PauseJobResponse(job=self.job)

    def DrainNode(self, request, context):
        self.note(request, context)
        return api.DrainNodeResponse()

    def WatchJob(self, request, context):
        self.note(request, context)
        yield api.WatchJobResponse(job=self.job)


@contextlib.contextmanager
def serving(coordinator):
    server = grpc.server(ThreadPoolExecutor(2))
    job_service_pb2_grpc.add_JobServiceServicer_to_server(coordinator, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield address
    finally:
        server.stop(None)


def ask(which, address, folder, verb, subject, token="token"):
    """Makes the same call through either client. Returns the error's text, or None."""
    if which == "python":
        with ballast.Client(address, token) as client:
            try:
                getattr(client, verb)(subject)
            except ballast.Error as error:
                return str(error)
        return None
    user = Cluster(folder, BALLAST_SERVER=address, BALLAST_TOKEN=token)
    result = user.cli(verb, user.write(subject) if verb == "submit" else subject, status=None)
    return result.stderr.strip() if result.returncode else None


both = pytest.mark.parametrize("which", ["python", "cli"])


@both
@pytest.mark.parametrize("failures", [3, 4])
def test_a_submission_is_tried_four_times_under_one_id(which, tmp_path, failures):
    coordinator = Coordinator(grpc.StatusCode.UNAVAILABLE, failures)
    # More than gRPC keeps for a retry by default.
    spec = {"command": ["true"], "env": {f"V{i}": "x" * 20_000 for i in range(20)}}
    with serving(coordinator) as address:
        assert bool(ask(which, address, tmp_path, "submit", spec)) == (failures == 4)
    first, *others = (request.request_id for request in coordinator.requests)
    assert first
    assert others == [first] * 3


@both
@pytest.mark.parametrize("verb", ["wait", "pause", "drain"])
@pytest.mark.parametrize("code", [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED])
def test_a_long_call_outlasts_a_restart(which, tmp_path, verb, code):
    coordinator = Coordinator(code, 1)
    with serving(coordinator) as address:
        assert ask(which, address, tmp_path, verb, "name") is None
    first, second = coordinator.requests
    assert first == second
    # By then the name might stand for a newer job.
    assert verb == "drain" or first.job == "id"


@both
def test_an_answer_may_be_of_any_size(which, tmp_path):
    coordinator = Coordinator(None, 0)
    coordinator.job.directory = "x" * (17 << 20)
    with serving(coordinator) as address:
        assert ask(which, address, tmp_path, "wait", "name") is None


@pytest.mark.parametrize("verb", ["status", "pause", "drain"])
@pytest.mark.parametrize("token", [None, "wrong", "wröng"])
def test_both_clients_give_one_reason(cluster, tmp_path, verb, token):
    address = cluster.info["address"] if token else f"unix:{tmp_path}/nobody"
    python, cli = (ask(w, address, tmp_path, verb, "x", token or "t") for w in ("python", "cli"))
    assert ("refused the token" if token else "cannot reach") in python
    assert cli.endswith(python)


def test_closing_the_client_ends_a_wait(cluster):
    with ThreadPoolExecutor(1) as pool, cluster.client() as client:
        news = client.watch(client.submit(probe(workers=99, replicas=99, global_batch=99)).id)
        next(news)
        waiting = pool.submit(list, news)
    assert waiting.exception().code == "CANCELLED"


def test_a_wait_gives_up_on_a_frozen_coordinator(new_cluster, monkeypatch):
    monkeypatch.setattr("ballast._native.PATIENCE_SECONDS", 1)
    cluster = new_cluster().up(0)
    with ThreadPoolExecutor(1) as pool, cluster.client() as client:
        news = client.watch(client.submit(probe()).id)
        next(news)
        os.kill(cluster.info["server_pid"], signal.SIGSTOP)
        try:
            # A ping goes after 10 s of silence, and has 10 s to be answered.
            error = pool.submit(list, news).exception(timeout=40)
        finally:
            os.kill(cluster.info["server_pid"], signal.SIGCONT)
    assert "cannot reach the coordinator" in str(error)
