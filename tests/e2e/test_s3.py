"""Checkpoints in a real MinIO."""

import os
import shutil
import signal
import subprocess

import pytest
from support.cluster import Cluster, digest, members, probe, until
from support.s3 import S3, Trickle

# Its largest files take a multipart upload.
LARGE = ("width=3000", "depth=4")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    service = S3(tmp_path_factory.mktemp("s3"))
    yield service
    service.close()


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    shared = Cluster(
        tmp_path_factory.mktemp("cluster"), BALLAST_STORE="s3://bucket/runs/", **s3.env
    ).up(3)
    yield shared
    shared.close()


@pytest.fixture(autouse=True)
def healthy(s3):
    s3.parts = "pass"
    s3.parts_held.clear()
    s3.uploads.clear()
    s3.slow = s3.region = None
    s3.refusals = 0
    s3.copies = True
    s3.traffic.clear()


def test_the_store_contract(s3):
    env = os.environ | s3.env | {"STORE_UNDER_TEST": "s3://bucket/contract"}
    subprocess.run(["client_test", "--gtest_filter=StoreContract.*"], env=env, check=True)
    assert s3.ended["POST"] >= 2


@pytest.mark.parametrize(("refusal", "region"), [(301, None), (400, None), (301, "us-west-2")])
@pytest.mark.parametrize("first", ["GivesBackAnyRange", "TellsWhatIsMissing", "ListsItsOwn"])
def test_the_buckets_region_is_learnt_from_the_service(s3, tmp_path, refusal, region, first):
    s3.region, s3.refusal = "eu-west-3", refusal
    env = {k: v for k, v in (os.environ | s3.env).items() if not k.endswith("_REGION")}
    env |= {"STORE_UNDER_TEST": "s3://bucket/contract", "AWS_CONFIG_FILE": str(tmp_path / "none")}
    env |= {"AWS_REGION": region} if region else {}
    subprocess.run(["client_test", f"--gtest_filter=StoreContract.{first}*"], env=env, check=True)
    assert s3.refusals in (1, 2)


def test_a_job_saves_keeps_resumes_and_exports_there(cluster, s3, new_cluster, tmp_path):
    (tmp_path / "code").mkdir()
    policy = {"every_steps": 2, "keep": 1, "keep_every_steps": 4}
    job = cluster.train(
        probe(workers=3, steps=6, checkpoint=policy, spec={"workdir": str(tmp_path / "code")})
    )
    uri = job["latest_checkpoint"]["uri"]
    assert uri.startswith(f"s3://bucket/runs/{job['id']}/step-")
    assert [
        each["step"] for each in cluster.json("checkpoint", "list", job["id"])["checkpoints"]
    ] == [4, 6]
    swept = cluster.cli("checkpoint", "verify", uri.replace("0006-", "0002-"), status=1)
    assert "there is no checkpoint" in swept.stderr

    other = new_cluster(**s3.env)
    resumed = other.json(
        "resume", "--from", uri, "--follow", "--workers", 2, "--set", "training.steps=12"
    )
    assert digest(resumed) == digest(cluster.train(probe(checkpoint={"store": str(tmp_path)})))
    other.cli("checkpoint", "export", uri, "model.pt")
    other.cli("checkpoint", "import", "model.pt", "s3://bucket/imported")
    started = cluster.train(probe(steps=1, init_from="s3://bucket/imported"))
    assert "loaded the weights only" in cluster.events(started["id"], "RESTORE")[0]


def frozen(**fields):
    """Its part-00001 is most of a frozen weight."""
    policy = {"keep_every_steps": 1}
    return probe("width=1100", "frozen", **{"steps": 3, "checkpoint": policy} | fields)


def test_a_file_that_has_not_changed_is_copied_by_the_service(cluster, s3):
    job = cluster.train(frozen())

    def moved(method, step):
        name = f"step-{step:09}-g1/part-00001"
        return sum(size for verb, path, size in s3.traffic if verb == method and name in path)

    assert [moved("PUT", step) > 4 << 20 for step in (1, 2, 3)] == [True, False, False]
    # The first is compared, and the service vouches for the copies.
    assert [moved("GET", step) > 4 << 20 for step in (1, 2, 3)] == [True, False, False]
    assert cluster.events(job["id"], "WARNING") == []
    uri = job["latest_checkpoint"]["uri"]
    for step in (1, 2):
        shutil.rmtree(s3.data / uri.removeprefix("s3://").replace("0003-", f"000{step}-"))
    cluster.cli("checkpoint", "verify", uri)


def test_a_service_that_cannot_copy_gets_every_file_and_the_user_is_told(cluster, s3):
    s3.copies = False
    job = cluster.train(frozen())
    (warning,) = cluster.events(job["id"], "WARNING")
    assert "have not changed are written again" in warning
    assert "does not implement" in warning
    cluster.cli("checkpoint", "verify", job["latest_checkpoint"]["uri"])


def test_a_store_that_cannot_be_read_never_looks_empty(cluster):
    for spec, cause in [
        ({"checkpoint": {"store": "s3://absent"}}, "no such bucket"),
        ({"env": {"AWS_SECRET_ACCESS_KEY": "wrong"}}, "Check the AWS credentials"),
    ]:
        assert cause in cluster.fail(probe(spec=spec | {"max_restarts": 0}))["message"]


@pytest.mark.parametrize("fault", ["fail", "hang"])
def test_a_part_that_fails_or_is_never_answered_does_not_stop_training(cluster, s3, fault):
    s3.parts = fault
    aborted = s3.ended["DELETE"]
    # These bound a silence. A sound save may take any time.
    spec = {"env": {"BALLAST_S3_TIMEOUT": "3"}, "timeouts": {"save_seconds": 3}}
    job = cluster.submit(
        probe(*LARGE, steps=10**6, replicas=1, checkpoint={"every_steps": 2}, spec=spec)
    )
    assert "s3://bucket/runs" in cluster.await_event(job, "a save failed, and training goes on")
    assert s3.parts_held.is_set()
    cluster.await_training(job, 1)
    until(lambda: s3.ended["DELETE"] > aborted, "the upload to be aborted")
    s3.parts = "pass"
    cluster.await_event(job, "saved step")


def test_a_save_that_makes_progress_outlasts_its_timeout(cluster, s3):
    # One worker's file trickles in, while the other has long been waiting for it.
    s3.slow = Trickle("part-00001", seconds=15)
    spec = {"timeouts": {"save_seconds": 10}}
    job = cluster.train(probe(*LARGE, workers=2, steps=1, replicas=2, spec=spec))
    assert s3.slow.over.is_set()
    assert cluster.events(job["id"], "WARNING") == []
    cluster.cli("checkpoint", "verify", job["latest_checkpoint"]["uri"])


def test_the_upload_of_a_killed_worker_is_aborted(cluster, s3):
    s3.parts = "hang"
    job = cluster.submit(probe(*LARGE, steps=2, replicas=1))
    assert s3.parts_held.wait(120)
    upload = next(iter(s3.uploads))
    os.kill(members(cluster.status(job))[0]["pid"], signal.SIGKILL)
    cluster.await_event(job, "killed by signal 9")
    s3.parts = "pass"
    cluster.cli("checkpoint", "verify", cluster.wait(job)["latest_checkpoint"]["uri"])
    assert upload not in s3.uploads
