"""The gRPC API, from Python stubs generated out of proto/."""

import pytest
from support.api import METHODS, Api
from support.cluster import probe


@pytest.fixture(scope="module")
def api(cluster):
    return Api(cluster)


def test_an_empty_request_is_answered_and_harms_nothing(api):
    for name in METHODS:
        assert api.code(name) != "UNAVAILABLE", name
    assert api("ListNodes").nodes


def test_health_and_reflection(api):
    # Both requests are written by hand, to need no further package.
    assert api.channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\x08\x01"
    info = api.channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    assert b"ballast.v1.JobService" in next(info(iter([b"\x3a\x00"]), timeout=60))


def test_submission_is_idempotent_and_validated(api):
    spec = {"command": ["true"], "node_selector": {"rack": "none"}}
    ids = [api("SubmitJob", spec=spec, request_id=each).job.id for each in ("a", "a", "b")]
    assert ids[0] == ids[1] != ids[2]
    bad = spec | {"workers": {"min": 0}}
    assert api.code("SubmitJob", spec=bad) == "INVALID_ARGUMENT"


def test_lists_are_paged(api, cluster):
    job = cluster.train(probe(checkpoint={"every_steps": 2}))["id"]
    cluster.train(probe())
    cluster.train(probe())
    for name, field, about in [
        ("ListJobs", "jobs", {}),
        ("ListEvents", "events", {"job": job}),
        ("ListMetrics", "points", {"job": job}),
        ("ListCheckpoints", "checkpoints", {"job": job}),
    ]:
        pages = [api(name, page_size=2, **about)]
        while token := pages[-1].next_page_token:
            pages.append(api(name, page_size=2, page_token=token, **about))
        assert len(pages) > 1
        whole = list(getattr(api(name, **about), field))
        assert [item for page in pages for item in getattr(page, field)] == whole


def test_watching_streams_every_event_once_and_ends_with_the_job(api, cluster):
    job = cluster.submit(probe())
    news = api("WatchJob", job=job)
    assert news[-1].job.step == 12
    assert [event.message for each in news for event in each.events] == cluster.events(job)
