"""Stands in for the kubelet: runs a release's bound pods as processes, just as they are written.

Each has its own root folder, with its volumes mounted, and runs as its own user. The image is the
host's /usr and the built programs. All share one private network, in which every pod's and
service's address is local. So no NetworkPolicy applies, and neither do limits or seccomp.
"""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

from support.cluster import until
from support.gpus import Machine
from support.kube import SERVICE_RANGE, run

HOME = "/home/ballast"


@contextlib.contextmanager
def private_network():
    """Moves this thread, and what it starts, to a network of their own. Yields whether it could."""
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        yield False
        return
    with open("/proc/thread-self/ns/net") as outside:
        os.unshare(os.CLONE_NEWNET)
        try:
            run("ip", "link", "set", "lo", "up")
            run("ip", "address", "add", SERVICE_RANGE, "dev", "lo")
            yield True
        finally:
            os.setns(outside, os.CLONE_NEWNET)


class Pod:
    def __init__(self, release, pod, address):
        self.release, self.spec, self.address = release, pod["spec"], address
        self.name = pod["metadata"]["name"]
        (self.container,) = self.spec["containers"]
        self.folder = release.folder / f"{self.name}-{address}"
        self.root = self.folder / "root"
        self.programs = [Path(shutil.which("ballast-agent")).parent, Path(sys.prefix, "bin")]
        self.image = ["/usr", "/bin", "/lib", "/lib64", *(p.parent for p in self.programs)]
        self.ready = False

        run("ip", "address", "replace", address, "dev", "lo")
        self.make_root()
        self.env = self.environment()
        self.script = self.mounts()
        # The image's entry point is tini, which only passes signals on.
        assert "command" not in self.container
        args = [re.sub(r"\$\((\w+)\)", lambda m: self.env[m[1]], a) for a in self.container["args"]]
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(self.command(args), stdout=log, stderr=log)

    def make_root(self):
        for folder in ("etc", "tmp", HOME[1:]):
            (self.root / folder).mkdir(parents=True)
        (self.root / "tmp").chmod(0o1777)
        os.chown(self.root / HOME[1:], 10001, 10001)
        hosts = ["127.0.0.1 localhost", f"{self.address} {self.name}"]
        for service in self.release.get("services"):
            name = f"{service['metadata']['name']}.{self.release.namespace}.svc"
            hosts.append(f"{service['spec']['clusterIP']} {name}")
        (self.root / "etc/hosts").write_text("\n".join(hosts) + "\n")

    def environment(self):
        env = {"HOME": HOME, "PATH": ":".join(map(str, [*self.programs, "/usr/bin"]))}
        for source in self.container.get("envFrom", []):
            env |= self.release.secret(source["secretRef"]["name"])
        fields = {"metadata.name": self.name, "status.podIP": self.address}
        for variable in self.container.get("env", []):
            field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            env[variable["name"]] = fields[field] if field else variable.get("value", "")
        # The device plugin's part.
        if gpus := int(self.container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)):
            machine = Machine(self.root / "gpus", ["Model A"] * gpus)
            env |= {"FAKE_NVML": "/gpus", "LD_LIBRARY_PATH": machine.env["LD_LIBRARY_PATH"]}
        return env

    def volume(self, volume):
        """Returns the folder that holds it."""
        folder = self.folder / volume["name"]
        if claim := volume.get("persistentVolumeClaim"):
            name = self.release.get("pvc", claim["claimName"])["spec"]["volumeName"]
            folder = Path(self.release.get("pv", name)["spec"]["hostPath"]["path"])
            if group := self.spec["securityContext"].get("fsGroup"):
                os.chown(folder, -1, group)
                folder.chmod(0o2775)
        elif "emptyDir" in volume:
            folder.mkdir()
            folder.chmod(0o777)
        else:
            folder.mkdir()
            for source in volume["projected"]["sources"]:
                data = self.release.secret(source["secret"]["name"])
                for item in source["secret"]["items"]:
                    (folder / item["path"]).write_text(data[item["key"]])
                    (folder / item["path"]).chmod(volume["projected"]["defaultMode"])
        return folder

    def mounts(self):
        """Returns the shell commands that assemble the root folder."""
        volumes = {volume["name"]: self.volume(volume) for volume in self.spec["volumes"]}
        binds = [(self.root, "/", "bind"), *((f, f, "rbind") for f in ("/dev", "/proc", "/sys"))]
        for mount in self.container["volumeMounts"]:
            options = "bind,ro" if mount.get("readOnly") else "bind"
            binds.append((volumes[mount["name"]], mount["mountPath"], options))
        binds += [(folder, folder, "bind,ro") for folder in self.image]
        commands = [["hostname", self.name]]
        for source, target, options in binds:
            place = f"{self.root}{target}"
            commands += [["mkdir", "-p", place], ["mount", "-o", options, str(source), place]]
        if self.container["securityContext"].get("readOnlyRootFilesystem"):
            commands.append(["mount", "-o", "remount,bind,ro", str(self.root)])
        return "; ".join(map(shlex.join, commands))

    def command(self, args):
        """A command line that becomes `args` in this pod."""
        security = self.spec["securityContext"]
        user = [f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"]
        user.append(f"--groups={security.get('fsGroup', security['runAsGroup'])}")
        return [
            *("unshare", "--mount", "--uts", "sh", "-ec", f'{self.script}; exec "$@"', "sh"),
            *("chroot", self.root, "setpriv", *user, "--no-new-privs", "--bounding-set=-all"),
            *("env", "-i", "-C", HOME, *(f"{k}={v}" for k, v in self.env.items()), *args),
        ]

    def passes_probes(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        ports = {port["name"]: port["containerPort"] for port in self.container.get("ports", [])}
        trusting = ssl.create_default_context()
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting)
        )
        for get in (v["httpGet"] for k, v in self.container.items() if k.endswith("Probe")):
            url = f"{get['scheme']}://{self.address}:{ports[get['port']]}{get['path']}"
            try:
                opener.open(url, timeout=5).close()
            except OSError:
                return False
        return True

    def stop(self):
        self.process.terminate()
        status = self.process.wait(self.spec["terminationGracePeriodSeconds"])
        assert status == 0, (self.folder / "log").read_text()


class Kubelet:
    def __init__(self, release):
        self.release = release
        self.pods = {}
        self.addresses = (f"10.244.0.{i}" for i in itertools.count(1))

    def settle(self):
        """Starts and stops pods until each workload has just those that it wants, all ready."""
        until(self.sync, "the workloads to settle")

    def sync(self):
        items = self.release.get("deployments,statefulsets,pods")
        pods = [item for item in items if item["kind"] == "Pod"]
        for pod in sorted(pods, key=lambda pod: "deletionTimestamp" not in pod["metadata"]):
            if "nodeName" in pod["spec"]:
                self.tend(pod)
        workloads = [item for item in items if item["kind"] != "Pod"]
        wanted = sum(each["spec"]["replicas"] for each in workloads)
        ready = sum(pod.ready for pod in self.pods.values())
        return len(pods) == ready == wanted and all(map(is_rolled_out, workloads))

    def tend(self, pod):
        name = pod["metadata"]["name"]
        if "deletionTimestamp" in pod["metadata"]:
            if name in self.pods:
                self.pods[name].stop()
                del self.pods[name]
            self.release.kubectl("delete", "pod", name, "--force", "--wait=false")
        elif name not in self.pods:
            self.pods[name] = Pod(self.release, pod, next(self.addresses))
        elif self.pods[name].passes_probes() and not self.pods[name].ready:
            self.pods[name].ready = True
            status = {
                "phase": "Running",
                "podIP": self.pods[name].address,
                "conditions": [{"type": "Ready", "status": "True"}],
            }
            patch = json.dumps({"status": status})
            self.release.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)

    def close(self):
        for pod in self.pods.values():
            pod.process.kill()
            pod.process.wait()


class JobKubelet(Kubelet):
    """For the pods of a Job, which end by themselves."""

    def __init__(self, release):
        super().__init__(release)
        self.exit_codes = {}

    def sync(self):
        for pod in self.release.get("pods"):
            name = pod["metadata"]["name"]
            if "nodeName" not in pod["spec"] or name in self.exit_codes:
                continue
            if name not in self.pods:
                self.pods[name] = Pod(self.release, pod, next(self.addresses))
            process, deleted = self.pods[name].process, "deletionTimestamp" in pod["metadata"]
            if deleted:
                process.terminate()
            if process.poll() is not None:
                self.report_exit(pod, process.returncode % 256)
                if deleted:
                    self.release.kubectl("delete", "pod", name, "--force", "--wait=false")

    def report_exit(self, pod, code):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        self.exit_codes[name] = code
        ended = {"name": container["name"], "state": {"terminated": {"exitCode": code}}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}
        patch = json.dumps({"status": status})
        self.release.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)


def is_rolled_out(workload):
    status, wanted = workload["status"], workload["spec"]["replicas"]
    return status.get("observedGeneration") == workload["metadata"]["generation"] and all(
        status.get(count, 0) == wanted for count in ("replicas", "updatedReplicas", "readyReplicas")
    )
