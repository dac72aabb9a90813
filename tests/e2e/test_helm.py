"""The Helm chart, against a real control plane. Its pods run as processes."""

import itertools
import json
import re

import pytest
import yaml
from support.cluster import Cluster, digest, members, until
from support.elastic import assert_undisturbed, elastic
from support.gpus import PLENTY
from support.kube import CHART, ControlPlane, Release, resource, run
from support.kubelet import Kubelet, private_network
from support.s3 import S3

COORDINATOR = "ballast-coordinator-0"
GPU_TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
GPU_POOL = {"gpus": 2, "tolerations": [GPU_TAINT | {"operator": "Exists"}]}
BASE = {"image": {"repository": "ballast"}, "store": {"claim": "checkpoints"}}
PLACEMENT = {
    "image": {"repository": "other", "tag": "2", "pullPolicy": "Always"},
    "nodeSelector": {"zone": "a"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"podAffinity": {}},
    "priorityClassName": "high",
    "podAnnotations": {"note": "1"},
    "podLabels": {"team": "2"},
    "podSecurityContext": {"supplementalGroups": [3]},
    "resources": {"limits": {"memory": "1Gi", "rdma/hca": 1}},
}


def mounted(claim, path, **options):
    return {
        "volumes": [{"name": claim, "persistentVolumeClaim": {"claimName": claim}}],
        "volumeMounts": [{"name": claim, "mountPath": path, **options}],
    }


EVERYTHING = {
    "image": {"repository": "ballast"},
    "imagePullSecrets": [{"name": "pull"}],
    "store": {"s3": "s3://bucket/prefix", "s3Secret": "s3"},
    "tokens": {"existingSecret": "tokens"},
    "tls": {"existingSecret": "tls"},
    "networkPolicy": {"clients": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]},
    "coordinator": PLACEMENT
    | {
        "extraArgs": ["--heartbeat-timeout=30"],
        "storage": {"size": "1Gi", "className": "fast"},
        "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
    },
    "poolDefaults": {"gpus": 8, "env": {"A": "1", "B": "2"}, **mounted("data", "/data")},
    "pools": {
        "gpu": PLACEMENT
        | {
            "replicas": 0,
            "labels": {"fabric": "ib"},
            "env": {"B": "3"},
            "envFrom": [{"configMapRef": {"name": "nccl"}}],
            "sharedMemory": "1Gi",
            "graceSeconds": 600,
            "serviceAccountName": "trainer",
            "runtimeClassName": "nvidia",
        },
        "cpu": {"gpus": 0, "cpuSlots": 4},
    },
}

namespaces = (f"test{i}" for i in itertools.count())


@pytest.fixture(scope="module")
def isolated():
    with private_network() as made:
        yield made


@pytest.fixture(scope="module")
def plane(isolated, tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        plane.add_node("plain")
        plane.add_node("gpus", {"nvidia.com/gpu": "4"}, taints=[GPU_TAINT])
        devices = {"nvidia.com/gpu": "2", "rdma/hca": "1"}
        plane.add_node("rdma", devices, {"fabric": "ib"}, [GPU_TAINT, GPU_TAINT | {"key": "rdma"}])
        yield plane
    finally:
        plane.close()


@pytest.fixture(scope="module")
def unused(plane):
    """A release that is only rendered."""
    return Release(plane, next(namespaces), None)


@pytest.fixture
def release(plane, tmp_path):
    release = Release(plane, next(namespaces), tmp_path)
    release.provision(f"state-{COORDINATOR}", tmp_path / "state")
    release.share("checkpoints", tmp_path / "checkpoints")
    yield release
    release.close()


@pytest.fixture
def kubelet(isolated, release):
    if not isolated:
        pytest.skip("running pods needs the right to make mount and network namespaces")
    kubelet = Kubelet(release)
    yield kubelet
    kubelet.close()


@pytest.fixture
def s3(isolated, tmp_path):
    s3 = S3(tmp_path / "s3")
    yield s3
    s3.close()


def validate(release, values, fails=False):
    """Helm alone accepts a misspelt field, and only warns of a pod that is not restricted."""
    strictly = ["--dry-run=server", "--server-side", "--validate=strict", "--warnings-as-errors"]
    return release.kubectl("apply", *strictly, "-f-", stdin=release.render(values), fails=fails)


def connect(release, tokens="ballast-tokens", tls="ballast-tls"):
    """The CLI, as it reaches the coordinator through a forwarded port."""
    ca_file = release.folder / "client-ca.crt"
    ca_file.write_text(release.secret(tls)["ca.crt"])
    return Cluster(
        release.folder,
        BALLAST_SERVER="localhost:7460",
        BALLAST_CA_FILE=str(ca_file),
        BALLAST_TOKEN=release.secret(tokens)["admin"],
    )


def placed(release, count):
    """Waits for the scheduler's verdict on that many pods. Returns each one's pool and node."""

    def judged():
        pods = release.get("pods")
        return len(pods) == count and all("conditions" in p["status"] for p in pods) and pods

    return sorted(
        (pod["metadata"]["labels"].get("ballast/pool", ""), pod["spec"].get("nodeName", ""))
        for pod in until(judged, "the scheduler")
    )


@pytest.mark.parametrize(
    ("values", "objects"),
    [(BASE, 6), (BASE | {"networkPolicy": {"enabled": False}}, 4), (EVERYTHING, 6)],
    ids=["least", "no-policy", "everything"],
)
def test_the_api_server_accepts_it_strictly_and_as_restricted(unused, values, objects):
    assert len(validate(unused, values).splitlines()) == objects


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tolerations": [{"efect": "NoSchedule"}]}, "efect"),
        ({"podSecurityContext": {"runAsUser": 0}}, "PodSecurity"),
    ],
)
def test_that_validation_can_fail(unused, fields, cause):
    assert cause in validate(unused, BASE | {"pools": {"a": GPU_POOL | fields}}, fails=True)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {}}, "set image.repository"),
        ({"store": {}}, "either store.s3 or store.claim"),
        ({"store": {"claim": "a", "s3": "s3://b"}}, "either store.s3 or store.claim"),
        ({"store": {"s3": "bucket"}}, "/store/s3"),
        ({"pools": {"a": {"replicas": 1}}}, "pools.a has no slots"),
        ({"pools": {"a": {"gpu": 1}}}, "'gpu' not allowed"),
        ({"pools": {"a": {"gpus": -1}}}, "/pools/a/gpus"),
        ({"pools": {"A_100": {"gpus": 1}}}, "A_100"),
        ({"pool": {}}, "'pool' not allowed"),
    ],
)
def test_a_mistake_in_the_values_is_named(unused, values, cause):
    assert cause in unused.render(BASE | values, fails=True)


def test_a_pool_has_its_own_values_over_the_defaults(unused):
    items = {i["metadata"]["name"]: i for i in yaml.safe_load_all(unused.render(EVERYTHING))}
    gpu, cpu = (items[f"ballast-{name}"]["spec"]["template"]["spec"] for name in ("gpu", "cpu"))
    for field in ("nodeSelector", "tolerations", "affinity", "priorityClassName"):
        assert (gpu[field], cpu.get(field)) == (PLACEMENT[field], None)
    assert gpu["terminationGracePeriodSeconds"] > 600
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in gpu["volumes"]

    (gpu,), (cpu,) = gpu["containers"], cpu["containers"]
    assert {"--grace=600", "--label=fabric=ib", "--label=pool=gpu"} < set(gpu["args"])
    assert gpu["resources"]["limits"] == {"memory": "1Gi", "rdma/hca": 1, "nvidia.com/gpu": 8}
    assert cpu["resources"] == {}
    assert gpu["image"] == "other:2"
    version = re.search(r"VERSION (\S+) LANG", (CHART.parents[2] / "CMakeLists.txt").read_text())[1]
    assert cpu["image"] == f"ballast:{version}"
    gpu, cpu = ({v["name"]: v["value"] for v in c["env"] if "value" in v} for c in (gpu, cpu))
    assert gpu == {"A": "1", "B": "3", "USER": "ballast", "BALLAST_MIN_GPUS": "8"}
    assert cpu == {"A": "1", "B": "2", "USER": "ballast", "NVIDIA_VISIBLE_DEVICES": "void"}


def test_pods_are_bound_where_their_devices_are(release):
    rdma = {
        "gpus": 2,
        "nodeSelector": {"fabric": "ib"},
        "tolerations": [{"operator": "Exists"}],
        "resources": {"limits": {"rdma/hca": 1}},
    }
    pools = {"cpu": {"cpuSlots": 1}, "gpu": GPU_POOL | {"replicas": 3}, "rdma": rdma}
    release.deploy(BASE | {"pools": pools})
    # The third finds no GPUs left.
    gpus = [("gpu", ""), ("gpu", "gpus"), ("gpu", "gpus")]
    expected = [("", "plain"), ("cpu", "plain"), *gpus, ("rdma", "rdma")]
    until(lambda: placed(release, 6) == expected, f"the pods to be placed as {expected}")

    def selected(selector):
        labels = ",".join(f"{k}={v}" for k, v in selector["matchLabels"].items())
        return {pod["metadata"]["name"] for pod in release.get("pods", "-l", labels)}

    agents = {pod["metadata"]["name"] for pod in release.get("pods")} - {COORDINATOR}
    for name, pods in (("agents", agents), ("coordinator", {COORDINATOR})):
        policy = release.get("networkpolicy", f"ballast-{name}")["spec"]
        assert selected(policy["podSelector"]) == pods
        ((peer,),) = (rule["from"] for rule in policy["ingress"])
        assert selected(peer["podSelector"]) == agents


@pytest.mark.long
def test_secrets_and_a_pools_size_survive_upgrades(release):
    def secrets():
        return release.secret("ballast-tokens") | release.secret("ballast-tls")

    values = BASE | {"pools": {"gpu": GPU_POOL}}
    release.deploy(values)
    first = secrets()
    assert first["admin"] != first["agent"]
    release.kubectl("scale", "deployment/ballast-gpu", "--replicas=2")
    release.deploy(values | {"image": {"repository": "newer"}})
    assert secrets() == first
    assert release.get("deployment", "ballast-gpu")["spec"]["replicas"] == 2

    values |= {"tls": {"extraHosts": ["ballast.example.com", "192.0.2.7"]}}
    release.deploy(values)
    second = secrets()
    assert {key for key in first if first[key] != second[key]} == {"tls.crt", "tls.key"}
    (release.folder / "ca.crt").write_text(first["ca.crt"])
    hosts = ["-verify_hostname", "ballast.example.com", "-verify_ip", "192.0.2.7"]
    verify = ["openssl", "verify", "-x509_strict", "-CAfile", release.folder / "ca.crt", *hosts]
    assert "OK" in run(*verify, stdin=second["tls.crt"])

    release.helm("uninstall", "ballast")
    release.deploy(values)
    assert secrets() == second


@pytest.mark.long
def test_a_job_follows_its_pool_through_scaling_eviction_and_upgrade(release, kubelet, faults):
    release.share("faults", faults.folder)
    pools = {"gpu": GPU_POOL | mounted("faults", "/faults"), "cpu": {"cpuSlots": 1}}
    values = BASE | {"pools": pools}
    release.deploy(values)
    kubelet.settle()
    (endpoints,) = release.get("endpointslices", "-l", "kubernetes.io/service-name=ballast")
    assert [each["targetRef"]["name"] for each in endpoints["endpoints"]] == [COORDINATOR]
    ports = {port["name"]: port["port"] for port in endpoints["ports"]}
    assert ports == {"api": 7460, "dashboard": 7461}

    cluster = connect(release)
    simulated = {"SIM_LEDGER": "/faults/ledger", "SIM_CAPACITY": str(PLENTY)}
    spec = {"device": "gpu", "node_selector": {"pool": "gpu"}, "env": simulated, "max_restarts": 0}
    job = cluster.submit(elastic("faults=/faults", spec=spec))

    def pods_after(workers, *words):
        if words:
            release.kubectl(*words)
        kubelet.settle()
        pods = {worker["node"] for worker in members(cluster.await_training(job, workers))}
        assert pods < set(kubelet.pods)
        return pods

    (first,) = pods_after(2)
    assert first in pods_after(4, "scale", "deployment/ballast-gpu", "--replicas=2")
    eviction = json.dumps(resource("Eviction", first, apiVersion="policy/v1"))
    path = f"/api/v1/namespaces/{release.namespace}/pods/{first}/eviction"
    release.kubectl("create", "--raw", path, "-f-", stdin=eviction)
    assert first not in pods_after(4)
    (last,) = pods_after(2, "scale", "deployment/ballast-gpu", "--replicas=1")
    assert cluster.events(job, "RESTORE") == cluster.events(job, "WORKER_LOST") == []
    steps = [point["step"] for point in cluster.points(job)]
    assert steps == list(range(1, steps[-1] + 1))

    # Every pod is replaced at once, so the workers may have to save with no coordinator.
    coordinator = kubelet.pods[COORDINATOR]
    release.deploy(values | {"image": {"repository": "newer"}})
    assert last not in pods_after(2)
    assert kubelet.pods[COORDINATOR] is not coordinator
    # The one worker must be on the same kind of processor.
    assert_undisturbed(cluster, job, restores=1, gaps=True, spec=spec)
    (restore,) = cluster.events(job, "RESTORE")
    assert int(re.match(r"restored step (\d+) from /checkpoints/", restore)[1]) >= steps[-1]


@pytest.mark.long
def test_a_job_runs_with_s3_a_dataset_and_the_users_own_secrets(
    release, kubelet, s3, images, new_cluster
):
    key, certificate = release.folder / "tls.key", release.folder / "tls.crt"
    names = f"subjectAltName=DNS:ballast.{release.namespace}.svc,DNS:localhost"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=ballast"]
    run("openssl", *request, "-addext", names, "-keyout", key, "-out", certificate)
    tls = {"tls.key": key.read_text()} | dict.fromkeys(
        ("tls.crt", "ca.crt"), certificate.read_text()
    )
    tokens = {"admin": "a" * 48, "agent": "b" * 48}
    for name, data in (("tls", tls), ("tokens", tokens), ("s3", s3.env)):
        release.create(resource("Secret", name, stringData=data))
    release.share("data", images[0])
    pool = {"replicas": 2, "cpuSlots": 1} | mounted("data", "/data", readOnly=True)
    own = {field: EVERYTHING[field] for field in ("image", "store", "tokens", "tls")}
    release.deploy(own | {"pools": {"cpu": pool}})
    kubelet.settle()

    def mlp(data, workers):
        return elastic(workers=workers, steps=8) | {
            "command": ["ballast-train", "--model=mlp", f"--data={data}"]
        }

    cluster = connect(release, "tokens", "tls")
    job = cluster.train(mlp("/data", workers=2))
    assert job["latest_checkpoint"]["uri"].startswith("s3://bucket/prefix/")
    assert digest(job) == digest(new_cluster().up(1).train(mlp(images[0], workers=1)))

    # What a job can read.
    look = cluster.train({"launch": "per_node", "command": ["sh", "-c", "id; cat /etc/ballast/*"]})
    seen = cluster.cli("logs", look["id"]).stdout
    assert "uid=10001" in seen
    assert "BEGIN CERTIFICATE" in seen
    assert "PRIVATE KEY" not in seen
    assert tokens["admin"] not in seen
