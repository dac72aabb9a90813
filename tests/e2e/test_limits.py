"""The coordinator's stated limits, and what a request cannot make it touch."""

import grpc
import pytest
from support.api import Api
from support.cluster import probe, until

NOWHERE = {"command": ["true"], "node_selector": {"rack": "none"}}


@pytest.fixture
def small(new_cluster):
    limits = {"BALLAST_MAX_JOBS": "3", "BALLAST_MAX_STREAMS": "8", "BALLAST_MAX_LOG_MIB": "1"}
    return new_cluster(**limits).up(1)


def test_jobs_and_message_size(small):
    jobs = [small.submit(NOWHERE) for _ in range(3)]
    assert "--max-jobs" in small.cli("submit", small.write(NOWHERE), status=1).stderr
    small.cli("cancel", jobs[0])
    small.submit(NOWHERE)
    assert "--max-jobs" in small.cli("resume", jobs[0], status=1).stderr
    assert Api(small).code("GetJob", job="x" * (17 << 20)) == "RESOURCE_EXHAUSTED"


def test_one_tokens_streams_leave_room_for_the_others(small):
    api, job, greedy = Api(small), small.submit(NOWHERE), small.new_token("greedy")
    streams = []
    for _ in range(8):
        streams.append(api.open("WatchJob", greedy, job=job))
        next(streams[-1])
    with pytest.raises(grpc.RpcError, match="--max-streams"):
        api("ListJobs", greedy)
    assert api.code("ListJobs") == "OK"
    streams[0].cancel()
    until(lambda: api.code("ListJobs", greedy) == "OK", "the stream to be freed")


def test_a_flood_of_output_keeps_its_newest_lines(small):
    job = small.train({"command": ["seq", "100000"], "launch": "torchrun"})["id"]
    lines = small.cli("logs", job, "--worker", 0).stdout.split()
    assert 10_000 < len(lines) < (1 << 20) / 64
    assert lines == [str(n) for n in range(100_001 - len(lines), 100_001)]


def test_no_request_reaches_a_path_of_its_choosing(small):
    api, outside = Api(small), small.folder / "outside"
    outside.mkdir()
    (outside / "file").write_text("private")
    for digest in ("../../outside/file", str(outside / "file"), "../token"):
        assert api.code("GetWorkdir", digest=digest) == "INVALID_ARGUMENT"
    job = small.train(probe(spec={"name": "../../outside"}))["id"]
    until(lambda: list(small.home.glob(f"tensorboard/*outside-{job}/*")), "its event file")
    origin = {"checkpoint": {"uri": str(outside)}, "spec": small.status(job)["spec"]}
    spec = origin["spec"] | NOWHERE | {"checkpoint": {"store": str(outside)}}
    other = api("SubmitJob", spec=spec, origin=origin, directory=str(outside)).job.id
    small.cli("cancel", other)
    for each in (other, job):
        small.cli("delete", each, "--checkpoints")
    until(lambda: not list(small.home.glob("tensorboard/*")), "the event files to go")
    assert [path.name for path in outside.iterdir()] == ["file"]
