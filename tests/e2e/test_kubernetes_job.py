"""deploy/kubernetes/job.yaml, against a real control plane. Its pods run as processes."""

import json

import pytest
import yaml
from support.cluster import Faults, members, until
from support.kube import CHART, ControlPlane, Release
from support.kubelet import JobKubelet, private_network
from support.launch import Run, slow_job

MANIFEST = CHART.parents[1] / "kubernetes/job.yaml"


@pytest.fixture(scope="module")
def isolated():
    with private_network() as made:
        yield made


@pytest.fixture(scope="module")
def plane(isolated, tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        for name in "abc":
            taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]
            plane.add_node(name, {"nvidia.com/gpu": "1"}, taints=taints)
        yield plane
    finally:
        plane.close()


@pytest.fixture
def kubelet(isolated, plane, tmp_path):
    if not isolated:
        pytest.skip("running pods needs the right to make mount and network namespaces")
    release = Release(plane, tmp_path.name.replace("_", "-"), tmp_path)
    release.share("runs", tmp_path / "runs")
    kubelet = JobKubelet(release)
    yield kubelet
    kubelet.close()
    release.close()
    for pod in kubelet.pods.values():
        print((pod.folder / "log").read_text())


def create(release, *words, **fields):
    """The manifest with other words after `--dir`, on nodes of one GPU."""
    job = yaml.safe_load(MANIFEST.read_text())
    job["spec"] |= fields
    (container,) = job["spec"]["template"]["spec"]["containers"]
    container["args"][3:] = words
    container["resources"]["limits"]["nvidia.com/gpu"] = 1
    release.create(job)


def patch(release, **spec):
    release.kubectl("patch", "job/first", "--type=merge", "-p", json.dumps({"spec": spec}))


def await_condition(kubelet, kind):
    def check():
        kubelet.sync()
        conditions = kubelet.release.get("job/first")["status"].get("conditions", [])
        return [each for each in conditions if each["type"] == kind and each["status"] == "True"]

    return until(check, f"the Job to be {kind}")[0]


def test_the_api_server_accepts_it_strictly_and_as_restricted(plane):
    release = Release(plane, "strict", None)
    strictly = ["apply", "--dry-run=server", "--server-side", "--validate=strict"]
    strictly += ["--warnings-as-errors", "-f-"]
    text = MANIFEST.read_text()
    for_kueue = text.replace("  # labels:", "  labels:").replace("  # annot", "  annot")
    assert len(yaml.safe_load(for_kueue)["metadata"]) == 3
    for each in (text, for_kueue):
        assert "job.batch/first" in release.kubectl(*strictly, stdin=each)
    assert "parallelizm" in release.kubectl(
        *strictly, stdin=text.replace("  parallelism", "  parallelizm"), fails=True
    )


def test_pods_come_and_go_and_the_job_completes(kubelet, tmp_path):
    release, run = kubelet.release, Run(tmp_path, tmp_path / "runs/first")
    faults = Faults(tmp_path / "runs/faults")
    faults.folder.chmod(0o777)
    faults.option = "faults=/runs/faults"
    (tmp_path / "runs/job.json").write_text(json.dumps(slow_job(faults)))

    def await_workers(count, without=None):
        def settled(status):
            nodes = [worker["node"] for worker in members(status)] if status else []
            return len(nodes) == count and without not in nodes and status["stepping"] and nodes

        return until(lambda: kubelet.sync() or settled(run.status()), f"{count} workers")

    # As Kueue admits a Job.
    create(release, "--cpu-slots=1", "/runs/job.json", suspend=True, parallelism=1)
    await_condition(kubelet, "Suspended")
    patch(release, suspend=False)
    (coordinator,) = await_workers(1)
    patch(release, parallelism=3)
    await_workers(3)
    release.kubectl("delete", "pod", coordinator, "--wait=false")
    await_workers(3, without=coordinator)
    assert run.events(run.job, "RESTORE") == []

    # As Kueue pre-empts it.
    patch(release, suspend=True)
    until(lambda: kubelet.sync() or len(kubelet.exit_codes) == 4, "the pods to end")
    assert set(kubelet.exit_codes.values()) == {75}
    stopped = run.status()
    assert stopped["latest_checkpoint"]["step"] == stopped["step"]
    patch(release, suspend=False, parallelism=2)
    await_workers(2)

    faults.clear()
    await_condition(kubelet, "Complete")
    assert release.get("job/first")["status"].get("failed", 0) == 0
    assert run.events(run.job, "WORKER_LOST") == []
    run.assert_undisturbed()


def test_a_job_that_fails_is_not_started_again(kubelet):
    create(kubelet.release, "--cpu-slots=1", "--", "true", parallelism=1)
    assert await_condition(kubelet, "Failed")["reason"] == "PodFailurePolicy"
    assert list(kubelet.exit_codes.values()) == [1]
