"""A real Kubernetes control plane on loopback, and the chart in a namespace of it."""

import base64
import contextlib
import json
import os
import secrets
import socket
import subprocess
from pathlib import Path

from support.cluster import until

CHART = Path(__file__).parents[2] / "deploy/helm/ballast"
SERVICE_RANGE = "10.96.0.0/24"


def run(*words, stdin=None, fails=False, **options):
    """Returns standard output, or standard error of a command that must fail."""
    result = subprocess.run(
        list(map(str, words)), input=stdin, capture_output=True, text=True, timeout=120, **options
    )
    assert (result.returncode != 0) == fails, f"{words}: exit {result.returncode}: {result.stderr}"
    return result.stderr if fails else result.stdout


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def resource(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}} | fields


class ControlPlane:
    """etcd, the API server, the controller manager and the scheduler. There is no kubelet."""

    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        self.processes = []

    def start(self):
        etcd, peer, api = free_ports(3)
        token, key = secrets.token_hex(), self.folder / "service-accounts.key"
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        run("openssl", "genrsa", "-out", key, 2048)
        server = {
            "server": f"https://127.0.0.1:{api}",
            "certificate-authority": str(self.folder / "apiserver.crt"),
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))

        self.spawn(
            "etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls=http://127.0.0.1:{etcd}",
            f"--advertise-client-urls=http://127.0.0.1:{etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        )
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={api}",
            f"--cert-dir={self.folder}",
            "--token-auth-file=tokens.csv",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=test",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--endpoint-reconciler-type=none",
        )
        until(self.is_ready, f"the API server, which logs to {self.folder}")
        common = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        # That controller would evict the pods of nodes that send no heartbeat.
        self.spawn("kube-controller-manager", *common, "--controllers=*,-node-lifecycle-controller")
        self.spawn("kube-scheduler", *common)

    def spawn(self, program, *flags):
        with open(self.folder / f"{program}.log", "w") as log:
            self.processes.append(
                subprocess.Popen([program, *flags], cwd=self.folder, stdout=log, stderr=log)
            )

    def is_ready(self):
        ask = ["kubectl", "get", "--raw=/readyz"]
        return subprocess.run(ask, env=self.env, capture_output=True, timeout=60).returncode == 0

    def kubectl(self, *words, **options):
        return run("kubectl", *words, env=self.env, **options)

    def add_node(self, name, devices=None, labels=None, taints=()):
        capacity = {"cpu": "64", "memory": "1Ti", "pods": "110"} | (devices or {})
        node = resource("Node", name, status={"capacity": capacity, "allocatable": capacity})
        self.kubectl("create", "-f-", stdin=json.dumps(node))
        # This also drops the taint that says it is not ready.
        patch = {"metadata": {"labels": labels or {}}, "spec": {"taints": taints}}
        self.kubectl("patch", "node", name, "--type=merge", "-p", json.dumps(patch))

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


class Release:
    """The release `ballast`, in a namespace of its own that allows only restricted pods."""

    def __init__(self, plane, namespace, folder):
        self.plane, self.namespace, self.folder = plane, namespace, folder
        labels = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
        self.create(resource("Namespace", "", metadata={"name": namespace, "labels": labels}))

    def kubectl(self, *words, **options):
        return self.plane.kubectl("-n", self.namespace, *words, **options)

    def helm(self, *words, **options):
        return run("helm", "-n", self.namespace, *words, env=self.plane.env, **options)

    def render(self, values, fails=False):
        return self.helm("template", "ballast", CHART, "-f-", stdin=json.dumps(values), fails=fails)

    def deploy(self, values):
        """Installs or upgrades."""
        return self.helm("upgrade", "--install", "ballast", CHART, "-f-", stdin=json.dumps(values))

    def create(self, item):
        self.kubectl("create", "-f-", stdin=json.dumps(item))

    def get(self, *words):
        found = json.loads(self.kubectl("get", *words, "-ojson"))
        return found.get("items", found)

    def secret(self, name):
        data = self.get("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def provision(self, claim, folder, mode="ReadWriteOnce"):
        """Makes a volume of the folder, for a claim that may not exist yet."""
        spec = {
            "capacity": {"storage": "1Ti"},
            "accessModes": [mode],
            "hostPath": {"path": str(folder)},
            "claimRef": {"namespace": self.namespace, "name": claim},
        }
        folder.mkdir(exist_ok=True)
        self.create(resource("PersistentVolume", f"{self.namespace}-{claim}", spec=spec))

    def share(self, claim, folder):
        """Makes a claim on the folder, which any pod may write."""
        self.provision(claim, folder, "ReadWriteMany")
        folder.chmod(0o777)
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        self.create(resource("PersistentVolumeClaim", claim, spec=spec))

    def close(self):
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")
        self.kubectl("delete", "pods", "--all", "--force", "--wait=false")
