"""The CLI's verbs over gRPC. Results are the messages of proto/ballast/v1. It needs no torch.

Timeouts, retries, keepalive and the texts of errors are the C++ client's, through `_native`.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import grpc

from ballast import _native
from ballast._errors import Error
from ballast.v1 import (
    comparison_pb2,
    job_pb2,
    job_service_pb2_grpc,
    node_pb2,
    spec_pb2,
    token_service_pb2_grpc,
    workdir_service_pb2,
    workdir_service_pb2_grpc,
)
from ballast.v1 import job_service_pb2 as api
from ballast.v1 import token_service_pb2 as tokens

Spec = spec_pb2.JobSpec | Mapping[str, Any] | str | os.PathLike[str]
Workers = int | str


def _edited(
    spec: bytes,
    workers: Workers | None,
    workdir: str | os.PathLike[str] | None,
    settings: Mapping[str, Any] | None,
) -> spec_pb2.JobSpec:
    given = {"workers": workers, "workdir": None if workdir is None else os.fspath(workdir)}
    changes = {
        **(settings or {}),
        **{field: value for field, value in given.items() if value is not None},
    }
    words = [
        f"{field}={v if isinstance(v, str) else json.dumps(v)}" for field, v in changes.items()
    ]
    return spec_pb2.JobSpec.FromString(_native.edit_spec(spec, words, "set"))


def _read(spec: Spec) -> bytes:
    if isinstance(spec, spec_pb2.JobSpec):
        return spec.SerializeToString()
    if isinstance(spec, Mapping):
        return _native.parse_spec(json.dumps(dict(spec), default=os.fspath, ensure_ascii=False))
    return _native.load_spec(os.fspath(spec))


class Client:
    """Talks to `address`, or to $BALLAST_SERVER, or to the local cluster.

    `token` and `ca_file` default to $BALLAST_TOKEN, or $BALLAST_TOKEN_FILE, and $BALLAST_CA_FILE.
    A `job` is an id or a name. A call that fails raises `ballast.Error`.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        default_address, default_token = _native.default_connection()
        self.address = address or default_address
        # The local cluster's token is not for another server.
        token = token or (_native.token_from_environment() if address else default_token)
        self._metadata = _native.call_metadata(token)
        self._ca_file = os.fspath(ca_file or "")
        self._closed = False
        options = _native.channel_options()
        roots = _native.tls_roots(self.address, self._ca_file)
        if roots is not None:
            credentials = grpc.ssl_channel_credentials(roots or None)
            self._channel = grpc.secure_channel(self.address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(self.address, options)
        self._tokens = token_service_pb2_grpc.TokenServiceStub(self._channel)
        self._jobs = job_service_pb2_grpc.JobServiceStub(self._channel)
        self._workdirs = workdir_service_pb2_grpc.WorkdirServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def submit(
        self,
        spec: Spec,
        *,
        workers: Workers | None = None,
        workdir: str | os.PathLike[str] | None = None,
        set: Mapping[str, Any] | None = None,
        request_id: str = "",
    ) -> job_pb2.Job:
        """Queues a job from a file, a dict in the file's form, or a message."""
        edited = _edited(_read(spec), workers, workdir, set)
        return self._submit(
            api.SubmitJobRequest(spec=edited, directory=str(Path.cwd()), request_id=request_id)
        )

    def run(self, spec: Spec, **options: Any) -> job_pb2.Job:
        """Submits and waits."""
        return self.wait(self.submit(spec, **options).id)

    def resume(
        self,
        job: str | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        command: Sequence[str] | None = None,
        workers: Workers | None = None,
        workdir: str | os.PathLike[str] | None = None,
        set: Mapping[str, Any] | None = None,
    ) -> job_pb2.Job:
        """Continues a job, or starts a new one from a checkpoint. `command` replaces the job's."""
        if command is not None:
            set = {**(set or {}), "command": [*command]}
        if checkpoint is not None and job is None:
            request = api.SubmitJobRequest.FromString(
                _native.request_from_checkpoint(os.fspath(checkpoint))
            )
            request.spec.CopyFrom(_edited(request.spec.SerializeToString(), workers, workdir, set))
            if archive := _native.original_workdir(request.SerializeToString()):
                self._upload(archive)
            return self._submit(request)
        if checkpoint is not None or job is None:
            raise TypeError("give a job or a checkpoint")
        current = self.status(job)
        spec = _edited(current.spec.SerializeToString(), workers, workdir, set)
        self._send_workdir(spec)
        return self._job(self._jobs.ResumeJob, api.ResumeJobRequest(job=current.id, spec=spec))

    def resize(self, job: str, workers: Workers) -> job_pb2.Job:
        """`workers` is a count, or "MIN:MAX"."""
        request = api.ResizeJobRequest(job=job, workers=_edited(b"", workers, None, None).workers)
        return self._job(self._jobs.ResizeJob, request)

    def pause(self, job: str) -> job_pb2.Job:
        """Returns once the job is saved and its slots are free."""
        request = api.PauseJobRequest(job=self.status(job).id)
        return cast(job_pb2.Job, self._call_patiently(self._jobs.PauseJob, request).job)

    def cancel(self, job: str) -> job_pb2.Job:
        return self._rest(self._job(self._jobs.CancelJob, api.CancelJobRequest(job=job)).id)

    def delete(self, job: str, checkpoints: bool = False) -> job_pb2.Job:
        """Forgets a job that is at rest. Its checkpoints go too only if asked."""
        gone = self._call(
            self._jobs.DeleteJob, api.DeleteJobRequest(job=job), _native.PATIENCE_SECONDS
        )
        if checkpoints:
            _native.delete_saves(gone.checkpoint_folder, list(gone.borrowed))
        return cast(job_pb2.Job, gone.job)

    def wait(self, job: str) -> job_pb2.Job:
        """Returns the job once it has succeeded. If it comes to rest otherwise, raises."""
        final = self._rest(job)
        if final.state != job_pb2.JOB_STATE_SUCCEEDED:
            state = job_pb2.JobState.Name(final.state).removeprefix("JOB_STATE_").lower()
            raise Error(f"job {final.name} {state}: {final.message}".removesuffix(": "), "ABORTED")
        return final

    def watch(self, job: str) -> Iterator[api.WatchJobResponse]:
        """The job and its new events, whenever it changes, until it is at rest."""
        request = api.WatchJobRequest(job=self.status(job).id)
        for news in self._stream(self._jobs.WatchJob, request):
            request.after_event = max(
                [request.after_event, *(each.sequence for each in news.events)]
            )
            yield news

    def logs(
        self, job: str, follow: bool = False, worker: int | None = None, rank: int | None = None
    ) -> Iterator[job_pb2.LogLine]:
        """`worker` is a process's id. A line that is `unfinished` is replaced by its next one."""
        job = self.status(job).id
        request = api.StreamLogsRequest(job=job, follow=follow, worker=worker, rank=rank)
        for batch in self._stream(self._jobs.StreamLogs, request):
            for line in batch.lines:
                request.after_line = line.sequence
                yield line

    def status(self, job: str) -> job_pb2.Job:
        return self._job(self._jobs.GetJob, api.GetJobRequest(job=job))

    def events(self, job: str) -> Sequence[job_pb2.Event]:
        return self._pages(self._jobs.ListEvents, api.ListEventsRequest(job=job), "events")

    def metrics(self, job: str) -> Sequence[job_pb2.Point]:
        return self._pages(self._jobs.ListMetrics, api.ListMetricsRequest(job=job), "points")

    def checkpoints(self, job: str) -> Sequence[job_pb2.Checkpoint]:
        return self._pages(
            self._jobs.ListCheckpoints, api.ListCheckpointsRequest(job=job), "checkpoints"
        )

    def compare(self, *jobs: str, metric: str = "loss") -> comparison_pb2.Comparison:
        """Their differing settings, their metrics, and their curves of `metric`."""
        request = api.CompareJobsRequest(jobs=jobs, curve_metric=metric)
        response = self._call(self._jobs.CompareJobs, request)
        return cast(comparison_pb2.Comparison, response.comparison)

    def list(self) -> Sequence[job_pb2.Job]:
        return self._pages(self._jobs.ListJobs, api.ListJobsRequest(), "jobs")

    def nodes(self) -> Sequence[node_pb2.Node]:
        return self._pages(self._jobs.ListNodes, api.ListNodesRequest(), "nodes")

    def drain(self, node: str, undo: bool = False, slot: str = "") -> node_pb2.Node:
        # A coordinator that was never there is not waited for.
        self._call(self._jobs.ListNodes, api.ListNodesRequest())
        request = api.DrainNodeRequest(node=node, undo=undo, slot=slot)
        return cast(node_pb2.Node, self._call_patiently(self._jobs.DrainNode, request).node)

    def create_token(
        self,
        name: str,
        role: str = "user",
        max_slots: int | None = None,
        max_priority: int | None = None,
    ) -> str:
        """Returns the secret, which cannot be had again."""
        token = tokens.Token(
            name=name, role=f"ROLE_{role.upper()}", max_slots=max_slots, max_priority=max_priority
        )
        request = tokens.CreateTokenRequest(token=token)
        return str(self._call(self._tokens.CreateToken, request).secret)

    def revoke_token(self, name: str) -> None:
        self._call(self._tokens.RevokeToken, tokens.RevokeTokenRequest(name=name))

    def list_tokens(self) -> Sequence[tokens.Token]:
        return [*self._call(self._tokens.ListTokens, tokens.ListTokensRequest()).tokens]

    def _submit(self, request: api.SubmitJobRequest) -> job_pb2.Job:
        request.request_id = request.request_id or uuid.uuid4().hex
        self._send_workdir(request.spec)
        return self._job(self._jobs.SubmitJob, request)

    def _send_workdir(self, spec: spec_pb2.JobSpec) -> None:
        if spec.workdir and not spec.workdir_digest:
            spec.workdir_digest = self._upload(_native.pack_workdir(spec.workdir))

    def _upload(self, archive: bytes) -> str:
        size = _native.WORKDIR_PIECE_BYTES
        pieces = (
            workdir_service_pb2.PutWorkdirRequest(data=archive[start : start + size])
            for start in range(0, len(archive), size)
        )
        return str(self._call(self._workdirs.PutWorkdir, pieces, _native.PATIENCE_SECONDS).digest)

    def _rest(self, job: str) -> job_pb2.Job:
        for news in self.watch(job):
            latest = news.job
        return latest

    def _explained(self, error: grpc.RpcError) -> Error:
        code = error.code()
        if self._closed:
            return Error("the client was closed", code.name)
        details = error.details() or ""
        return Error(
            _native.explain_failure(code.value[0], details, self.address, self._ca_file), code.name
        )

    def _call(
        self, method: Callable[..., Any], request: object, timeout: float = _native.CALL_SECONDS
    ) -> Any:
        try:
            return method(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._explained(error) from None

    def _job(self, method: Callable[..., Any], request: object) -> job_pb2.Job:
        return cast(job_pb2.Job, self._call(method, request).job)

    def _pages(self, method: Callable[..., Any], request: Any, field: str) -> Sequence[Any]:
        items = []
        request.page_size = 2000
        while True:
            page = self._call(method, request)
            items += getattr(page, field)
            request.page_token = page.next_page_token
            if not request.page_token:
                return items

    def _reconnect(self, error: grpc.RpcError) -> None:
        """Returns once a call that has failed is worth making again. Otherwise raises."""
        if _native.is_transient(error.code().value[0]) and not self._closed:
            time.sleep(_native.RETRY_SECONDS)
            ready = grpc.channel_ready_future(self._channel)
            deadline = time.monotonic() + _native.PATIENCE_SECONDS
            try:
                # Closing the channel does not end the future.
                while time.monotonic() < deadline and not self._closed:
                    with contextlib.suppress(grpc.FutureTimeoutError):
                        ready.result(_native.RETRY_SECONDS)
                        return
            finally:
                ready.cancel()
        raise self._explained(error) from None

    def _call_patiently(self, method: Callable[..., Any], request: object) -> Any:
        while True:
            try:
                return method(request, metadata=self._metadata)
            except grpc.RpcError as error:
                self._reconnect(error)

    def _stream(self, method: Callable[..., Any], request: object) -> Iterator[Any]:
        """If the coordinator goes away, waits for it and sends the request as it then is."""
        while True:
            try:
                yield from method(request, metadata=self._metadata)
                return
            except grpc.RpcError as error:
                self._reconnect(error)
