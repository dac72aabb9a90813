"""What this machine has. As a program, it asks PyTorch, so that the self-test holds no GPU."""

import dataclasses
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ballast import _engines
from ballast._errors import Error
from ballast._scratch_cluster import ScratchCluster

SLOTS = 3
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@dataclasses.dataclass
class Gpu:
    uuid: str
    name: str
    memory_bytes: int
    has_bfloat16: bool


@dataclasses.dataclass
class Machine:
    versions: dict[str, str]
    cpu: str
    gpus: list[Gpu]

    @contextmanager
    def cluster(self, slots: int = SLOTS) -> Iterator[ScratchCluster]:
        """With fewer GPUs than slots, several nodes share them."""
        uuids = [gpu.uuid for gpu in self.gpus]
        own = uuids if len(uuids) >= slots else []
        with ScratchCluster(CUDA_VISIBLE_DEVICES=",".join(own), **LOOPBACK) as cluster:
            cluster.run("up", "--cpu-slots", 0 if uuids else slots)
            for i in range(slots if uuids and not own else 0):
                # NCCL lets ranks share a GPU only if it takes them for different hosts.
                name = f"node{i}"
                cluster.add_node(name, CUDA_VISIBLE_DEVICES=uuids[i % len(uuids)], NCCL_HOSTID=name)
            yield cluster


def run_module(*words: str, env: dict[str, str] | None = None) -> str:
    """Returns the last line that it prints."""
    command = [sys.executable, "-P", "-m", *words]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Error(done.stderr.strip() or f"Python ended with status {done.returncode}")
    return done.stdout.splitlines()[-1]


def in_child(question: str) -> str:
    """Runs one of the functions below in a process of its own, and returns its answer."""
    return run_module("ballast._selftest.machine", question)


def examine() -> Machine:
    _engines.folder()
    found = json.loads(in_child("describe"))
    return Machine(found["versions"], found["cpu"], [Gpu(**gpu) for gpu in found["gpus"]])


def _describe() -> str:
    import torch

    versions = {
        "Ballast": subprocess.check_output(["ballast", "--version"], text=True).strip(),
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
    }
    gpus = []
    if torch.version.cuda:
        versions["CUDA"] = torch.version.cuda
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            gpu = torch.cuda.get_device_properties(i)
            gpus.append(Gpu(f"GPU-{gpu.uuid}", gpu.name, gpu.total_memory, gpu.major >= 8))
    if gpus:
        versions["cuDNN"] = str(torch.backends.cudnn.version())
    versions["glibc"] = platform.libc_ver()[1]
    cpu = f"{len(os.sched_getaffinity(0))} cores, {torch.backends.cpu.get_cpu_capability()}"
    return json.dumps(dataclasses.asdict(Machine(versions, cpu, gpus)))


def _load_engine() -> str:
    from ballast import _engine, _torch_private

    _torch_private.check()
    _torch_private.check_compiler()
    return os.path.basename(os.path.dirname(_engine.__file__))


def _open_no_gpu() -> str:
    """It gets as far as looking for one only if it loads, and agrees with PyTorch on NCCL."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from ballast import _engine

    try:
        _engine.open_gpu()
    except Error as error:
        if "there is no GPU" not in str(error):
            raise
    return "loaded"


if __name__ == "__main__":
    questions = {"describe": _describe, "engine": _load_engine, "cuda": _open_no_gpu}
    try:
        print(questions[sys.argv[1]]())
    except (Error, ImportError) as error:
        sys.exit(str(error))
