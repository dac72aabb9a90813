"""The gRPC API, from Python stubs generated out of proto/."""

import importlib
from pathlib import Path

import grpc
import pytest
from google.protobuf import message_factory
from google.protobuf.json_format import ParseDict
from support.cluster import probe

PROTO = Path(__file__).parents[2] / "proto"


class Api:
    def __init__(self, cluster):
        files = sorted(PROTO.glob("ballast/v1/*.proto"))
        modules = [importlib.import_module(f"ballast.v1.{file.stem}_pb2") for file in files]
        services = [s for module in modules for s in module.DESCRIPTOR.services_by_name.values()]
        self.methods = {method.name: method for s in services for method in s.methods}
        self.channel = grpc.insecure_channel(cluster.info["address"])
        self.token = Path(cluster.info["token_file"]).read_text()

    def __call__(self, name, token=None, **fields):
        method = self.methods[name]
        request = ParseDict(fields, message_factory.GetMessageClass(method.input_type)())
        make = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        response = make(
            f"/{method.containing_service.full_name}/{name}",
            type(request).SerializeToString,
            message_factory.GetMessageClass(method.output_type).FromString,
        )(request, metadata=[("authorization", f"Bearer {token or self.token}")], timeout=60)
        return list(response) if method.server_streaming else response


@pytest.fixture(scope="module")
def api(cluster):
    return Api(cluster)


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def test_every_method_wants_the_token(api):
    assert len(api.methods) > 20
    for name in api.methods:
        assert code_of(lambda n=name: api(n, token="wrong")) == grpc.StatusCode.UNAUTHENTICATED


def test_an_empty_request_is_answered_and_harms_nothing(api):
    for name in api.methods:
        assert code_of(lambda n=name: api(n)) != grpc.StatusCode.UNAVAILABLE, name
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
    assert code_of(lambda: api("SubmitJob", spec=bad)) == grpc.StatusCode.INVALID_ARGUMENT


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
