"""Who may do what."""

import re
import sys
from pathlib import Path

import grpc
import pytest
from support.api import METHODS, Api
from support.cluster import files_holding, members, until
from support.elastic import elastic

import ballast

NOWHERE = {"command": ["true"], "node_selector": {"rack": "none"}}

# Besides the admin. The job in each request is the owner's and the worker's, and no stranger's.
READERS = {"owner", "stranger", "viewer", "link"}
ALLOWED = {
    "SubmitJob": {"owner", "stranger"},
    "PutWorkdir": {"owner", "stranger"},
    "ResumeJob": {"owner"},
    "DeleteJob": {"owner"},
    **dict.fromkeys(["PauseJob", "ResizeJob", "CancelJob"], frozenset({"owner", "worker"})),
    **dict.fromkeys(
        ["GetJob", "WatchJob", "ListEvents", "ListMetrics", "ListCheckpoints", "StreamLogs"],
        READERS | {"worker"},
    ),
    "ListJobs": READERS,
    "CompareJobs": READERS,
    "ListNodes": READERS,
    "CreateDashboardLink": READERS - {"link"},
    "GetCaller": READERS | {"agent", "worker", "other worker"},
    **dict.fromkeys(["DrainNode", "CreateToken", "ListTokens", "RevokeToken"], frozenset()),
    **dict.fromkeys(
        ["ReportNode", "PollAssignments", "AppendLogs", "GetWorkdir"], frozenset({"agent"})
    ),
    **dict.fromkeys(
        ["Join", "ReportWorker", "PollDirective", "CommitCheckpoint", "Rendezvous"],
        frozenset({"worker"}),
    ),
}


@pytest.fixture(scope="module")
def api(cluster):
    return Api(cluster)


@pytest.fixture(scope="module")
def secrets(cluster):
    roles = {"owner": "user", "stranger": "user", "viewer": "viewer", "agent": "agent"}
    made = {name: cluster.new_token(name, "--role", role) for name, role in roles.items()}
    return made | {"link": cluster.cli("dashboard").stdout.strip().partition("#token=")[2]}


def token_of(pid):
    def read():
        return re.search("BALLAST_TOKEN=([^\0]+)", Path(f"/proc/{pid}/environ").read_text())

    return until(read, "the worker's environment")[1]


def waiting_worker(cluster, api, secret):
    """A new job whose one worker never joins, and that worker's token."""
    job = api("SubmitJob", secret, spec={"command": ["sleep", "600"]}).job.id
    (worker,) = until(lambda: [w for w in api("GetJob", job=job).job.workers if w.pid], "a start")
    return job, token_of(worker.pid)


def call(api, name, secret, job):
    fields = METHODS[name].input_type.fields_by_name
    request = {"job": job} if "job" in fields else {}
    request |= {"key": {"job_id": job}} if "key" in fields else {}
    request |= {"known_generation": -1} if name == "PollDirective" else {}
    request |= {"node": "none"} if name == "PollAssignments" else {}
    if name != "WatchJob":
        return api.code(name, secret, **request)
    stream = api.open(name, secret, **request)
    try:
        next(stream)
    except grpc.RpcError as error:
        return error.code().name
    stream.cancel()
    return "OK"


@pytest.mark.parametrize("name", METHODS)
def test_every_method_with_every_kind_of_token(cluster, api, secrets, name):
    revoked = cluster.new_token(f"revoked-{name}", "--role", "admin")
    api("RevokeToken", name=f"revoked-{name}")
    other_job, other_worker = waiting_worker(cluster, api, secrets["owner"])
    job, worker = waiting_worker(cluster, api, secrets["owner"])
    forged = other_worker.replace(other_job, job)
    for secret in ("", "wrong", revoked, forged, secrets["link"][:-1] + "x"):
        assert call(api, name, secret, job) == "UNAUTHENTICATED"

    # The worker goes first, while its job still runs.
    callers = {"worker": worker, "other worker": other_worker, **secrets, "admin": api.token}
    codes = {who: call(api, name, secret, job) for who, secret in callers.items()}
    assert not {"UNAUTHENTICATED", "UNAVAILABLE", "DEADLINE_EXCEEDED"} & set(codes.values())
    passed = {who for who, code in codes.items() if code != "PERMISSION_DENIED"}
    assert passed == ALLOWED[name] | {"admin"}
    cluster.cancel_all()
    assert call(api, name, worker, job) == "ABORTED"


def test_names_and_request_ids_are_each_users_own(cluster, api, secrets):
    ours, theirs = (
        api("SubmitJob", secrets[who], spec=NOWHERE | {"name": "same"}, request_id="1").job.id
        for who in ("owner", "stranger")
    )
    assert ours != theirs
    owner = cluster.using(secrets["owner"])
    assert owner.json("cancel", "same")["id"] == ours
    assert "belongs to stranger" in owner.cli("cancel", theirs, status=1).stderr
    assert cluster.json("cancel", "same")["id"] == theirs


def test_env_is_shown_to_its_owner_only_and_outlives_an_admins_resume(cluster, secrets):
    owner = cluster.using(secrets["owner"])
    check = ["sh", "-c", 'test "$KEY" = "$(echo retnuh | rev)"']
    job = owner.train({"command": check, "launch": "torchrun", "env": {"KEY": "hunter"}})
    assert job["spec"]["env"] == {"KEY": "hunter"}
    for secret in (secrets["stranger"], secrets["viewer"], secrets["link"], Api(cluster).token):
        other = cluster.using(secret)
        assert other.status(job["id"])["spec"]["env"] == {"KEY": "(hidden)"}
        assert "hunter" not in other.cli("list", "--json").stdout
    assert "hunter" not in str(cluster.resume(job, 1)) + str(cluster.events(job["id"]))
    assert owner.status(job["id"])["spec"]["env"] == {"KEY": "hunter"}


def test_a_token_caps_the_slots_of_all_its_jobs_and_their_priority(cluster, faults):
    user = cluster.using(cluster.new_token("capped", "--max-slots", 3, "--max-priority", 1))
    for spec, cause in [({"priority": 2}, "at most 1"), ({"workers": 4}, "at most 3 slots")]:
        assert cause in user.cli("submit", user.write(elastic(spec=spec)), status=1).stderr
    first = user.submit(elastic(faults.option))
    user.await_training(first, 3)
    assert "at most 3 slots" in user.cli("resize", first, 4, status=1).stderr
    second = user.submit(elastic(faults.option, workers=2))
    user.await_training(second, 2)
    user.await_training(first, 1)
    third = user.submit(elastic(faults.option))
    user.await_job(third, lambda job: "capped's token has left" in job["message"], "the reason")
    user.cli("pause", second)
    assert "at most 1" in user.cli("resume", second, "--set", "priority=5", status=1).stderr
    user.await_training(third, 1)
    user.await_training(first, 2)
    cluster.cancel_all()


def test_revoking_ends_streams_and_links_and_a_new_token_takes_over(cluster, api):
    with cluster.client() as admin:
        secret = admin.create_token("ana")
        job = api("SubmitJob", secret, spec=NOWHERE).job.id
        link = api("CreateDashboardLink", secret).url.partition("#token=")[2]
        with pytest.raises(ballast.Error, match="revoke it first"):
            admin.create_token("ana")
        stream = api.open("WatchJob", secret, job=job)
        next(stream)
        admin.revoke_token("ana")
        with pytest.raises(grpc.RpcError, match="revoked"):
            list(stream)
        assert [token.revoked for token in admin.list_tokens() if token.name == "ana"] == [True]
        assert api.code("CancelJob", admin.create_token("ana"), job=job) == "OK"
    assert {api.code("ListJobs", old) for old in (secret, link)} == {"UNAUTHENTICATED"}


def test_tokens_outlast_a_restart_and_are_in_no_log_process_list_or_checkpoint(new_cluster, faults):
    cluster = new_cluster().up(0)
    secret = cluster.new_token("ana")
    cluster.cli("down")
    # As when `up` is run in a shell that has a token.
    cluster.using(secret).cli("up", "--cpu-slots", 1)
    user = cluster.using(secret)
    script = (
        "import ballast, os, sys; print(os.environ, ballast.Client().status(sys.argv[1]).name, "
        "flush=True); os.execvp(sys.argv[2], sys.argv[2:])"
    )
    spec = elastic(faults.option, workers=1, spec={"name": "mine"}, checkpoint={"every_steps": 2})
    spec["command"] = [sys.executable, "-c", script, "mine", *spec["command"]]
    job = user.submit(spec)
    (worker,) = members(user.await_job(job, lambda s: s.get("latest_checkpoint"), "a save"))
    own = token_of(worker["pid"])
    pids = (worker["pid"], *map(cluster.json("up").get, ["server_pid", "agent_pid"]))
    guard = Path(f"/proc/{pids[0]}/stat").read_text().rpartition(")")[2].split()[1]
    shown = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in (*pids, guard))
    user.cli("pause", job)
    assert "'BALLAST_TOKEN': '*****" in user.cli("logs", job).stdout
    admin = Path(cluster.info["token_file"]).read_text()
    assert not [each for each in (secret, own, admin) if each in shown]
    assert files_holding(cluster.folder, admin) == {"token"}
    assert files_holding(cluster.folder, secret) == files_holding(cluster.folder, own) == set()
