"""Debian's Slurm, with each node in network, process and host-name namespaces of its own."""

import os
import subprocess
from pathlib import Path

import pytest

from support.cluster import until
from support.network import HUB, Network

ROOT = Path(os.environ["BALLAST_TEST_CACHE"], "test-tools/slurm")
LIBRARIES = ROOT / "usr/lib/x86_64-linux-gnu"

CONFIG = """
ClusterName=test
SlurmctldHost=hub({hub})
SlurmUser=root
PluginDir={libraries}/slurm-wlm
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdTimeout=20
MessageTimeout=5
PreemptType=preempt/partition_prio
PreemptMode=requeue
GresTypes=gpu
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    """Each node has two of what Slurm takes for GPUs."""

    def __init__(self, folder, names, environment):
        self.network, self.folder, self.daemons = Network(), folder, {}
        if not (ROOT / "usr/sbin/slurmd").exists():
            self.network.close()
            pytest.fail("Debian's Slurm is missing. `./dev test` fetches it")
        (folder / "state").mkdir(parents=True)
        config = CONFIG.format(hub=HUB, libraries=LIBRARIES, folder=folder)
        for name in names:
            (folder / f"spool-{name}").mkdir()
            config += f"NodeName={name} NodeAddr={self.network.add(name)} CPUs=32 Gres=gpu:2\n"
        (folder / "slurm.conf").write_text(config)
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        # slurmd loads a plug-in for them although nothing uses it, and this one touches nothing.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        self.names = names
        self.env = environment | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{ROOT}/usr/bin:{ROOT}/usr/sbin:{environment['PATH']}",
            "LD_LIBRARY_PATH": ":".join(
                [f"{LIBRARIES}:{LIBRARIES}/slurm-wlm", environment["LD_LIBRARY_PATH"]]
            ),
        }

    def start(self):
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = self.folder / "munge.socket"
        self.spawn("munged", "hub", "munged", "-Ff", f"--socket={socket}", *files)
        until(socket.exists, "munged")
        self.spawn("slurmctld", "hub", "slurmctld", "-D")
        for name in self.names:
            self.spawn(name, name, "slurmd", "-D", "-d", ROOT / "usr/sbin/slurmstepd")
        ask = ("sinfo", "-hN", "-p", "usual", "-o", "%T")
        until(
            lambda: self.run(*ask, check=False).split() == ["idle"] * len(self.names),
            f"the nodes, which log to {self.folder}",
            timeout=60,
        )

    def spawn(self, name, host, *command):
        own = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        # The shell stays, as the first process, to reap what Slurm leaves behind.
        named = ["sh", "-c", 'hostname "$0" && "$@"; exit', host]
        with open(self.folder / f"{name}.log", "w") as log:
            self.daemons[name] = subprocess.Popen(
                [*self.network.on(host), *own, *named, *command],
                env=self.env,
                stdout=log,
                stderr=log,
            )

    def run(self, *command, check=True, cwd=None):
        words = [*self.network.on("hub"), *map(str, command)]
        result = subprocess.run(
            words, env=self.env, cwd=cwd, capture_output=True, text=True, timeout=60
        )
        assert not check or result.returncode == 0, result.stderr
        return result.stdout.strip()

    def job(self, number):
        words = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def kill_node(self, name):
        """As by a power cut: all its processes end, and nobody is told."""
        self.network.cut_off(name)
        self.daemons[name].kill()

    def close(self):
        for daemon in self.daemons.values():
            daemon.kill()
            daemon.wait()
        self.network.close()
