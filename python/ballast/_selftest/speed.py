"""`ballast selftest --speed`: Ballast beside DDP, on all of this machine's GPUs."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator

from ballast._errors import Error
from ballast._scratch_cluster import Json, ScratchCluster
from ballast._selftest.checks import ENDLESS, Check, NotTried
from ballast._selftest.machine import LOOPBACK, Machine
from ballast._speed import pairing
from ballast._speed.time_slices import TimeSlicer
from ballast._speed.torchrun import Torchrun

GIB = 1 << 30
PROGRAM = "ballast._speed.program"
TARGET = 0.97
SLICE_SECONDS, CAP_SECONDS = 0.6, 60
# Past compiling, cuDNN's search and DDP's reordering of its buckets.
WARM_STEPS = 5
# Both sides stay on the GPU.
SHARE_OF_MEMORY = 0.45
CPU_BATCH = 8


@dataclasses.dataclass
class Workload:
    name: str
    model: str
    compiled: bool
    largest_batch: int
    # Estimates from the tensors' sizes, with a margin. The first includes a CUDA context.
    fixed_bytes: int
    sample_bytes: int

    def batch(self, machine: Machine) -> int:
        """For one worker: the largest power of two that fits."""
        if not machine.gpus:
            return CPU_BATCH
        room = int(SHARE_OF_MEMORY * min(gpu.memory_bytes for gpu in machine.gpus))
        fitting = (room - self.fixed_bytes) // self.sample_bytes
        if fitting < 1:
            raise NotTried("both sides do not fit on this GPU")
        return min(self.largest_batch, 1 << (fitting.bit_length() - 1))


WORKLOADS = [
    Workload("ResNet-50", "resnet50", False, 256, 2 * GIB, 80 << 20),
    Workload("GPT-2 small", "gpt2", False, 16, 5 * GIB, 3 * GIB // 2),
    Workload("GPT-2 small, compiled", "gpt2", True, 16, 5 * GIB, 3 * GIB // 2),
]


def settings(machine: Machine) -> dict[str, str]:
    both = "channels-last, fused optimizers, and a batch that stays in memory"
    if not machine.gpus:
        return {
            "Both": f"much smaller models, since there is no GPU, in float32; {both}",
            "Ballast": "deterministic kernels only, exact reduction, synchronised BatchNorm",
            "DDP": "any kernel, Gloo's all-reduce, a SyncBatchNorm written for the CPU",
        }
    return {
        "Both": f"bfloat16 autocast, {both}",
        "Ballast": "deterministic kernels only, cudnn.benchmark off, exact reduction, "
        "synchronised BatchNorm",
        "DDP": "nondeterministic kernels allowed, cudnn.benchmark on, NCCL's all-reduce, "
        "SyncBatchNorm",
    }


@contextlib.contextmanager
def _ballast(
    cluster: ScratchCluster, words: list[str], workers: int, warnings: list[str]
) -> Iterator[TimeSlicer]:
    address = cluster.folder / "ballast"

    def check() -> None:
        status = cluster.json("status", job)
        if status["state"] != "JOB_STATE_RUNNING":
            raise Error(f"the job is not running: {status['message']}")

    training = {"replicas": workers, "global_batch": workers, "steps": ENDLESS, "loader_workers": 0}
    with TimeSlicer(address, workers, check) as slicer:
        job = cluster.submit(
            {
                "command": [sys.executable, "-P", "-m", PROGRAM, "ballast", str(address), *words],
                "workers": workers,
                "mix_gpu_models": True,
                "max_restarts": 0,
                "training": training,
                "checkpoint": {"every_steps": ENDLESS},
            }
        )
        yield slicer
        # Such as that it offloaded activations, or allowed a kernel that is not deterministic.
        warnings += [*cluster.events(job, "WARNING"), *cluster.events(job, "SAME_BITS_ENDED")]


@contextlib.contextmanager
def _peer(cluster: ScratchCluster, words: list[str], workers: int) -> Iterator[TimeSlicer]:
    address = cluster.folder / "peer"

    def check() -> None:
        try:
            torchrun.check()
        except Error as error:  # Such as for want of a compiler, which is no fault of Ballast's.
            raise NotTried(str(error)) from None

    with TimeSlicer(address, workers, check) as slicer:
        command = ["--module", PROGRAM, "peer", address, *words]
        torchrun = Torchrun(command, workers, 0, cluster.folder / "peer.log", **LOOPBACK)
        try:
            yield slicer
        finally:
            torchrun.stop()


def measure(workload: Workload, machine: Machine) -> Json:
    if not all(gpu.has_bfloat16 for gpu in machine.gpus):
        raise NotTried("this GPU has no bfloat16")
    workers = len(machine.gpus) or min(2, len(os.sched_getaffinity(0)))
    batch = workload.batch(machine)
    words = [workload.model, str(batch)]
    words += ["--compiled"] * workload.compiled + ["--gpu"] * bool(machine.gpus)
    warnings: list[str] = []
    with (
        machine.cluster(workers) as cluster,
        _peer(cluster, words, workers) as theirs,
        _ballast(cluster, words, workers, warnings) as ours,
    ):
        # One at a time, because cuDNN and the compiler choose kernels by timing them.
        theirs.take(WARM_STEPS)
        ours.take(WARM_STEPS)
        steps = max(3, round(SLICE_SECONDS / theirs.take(3)))
        found = pairing.compare(
            lambda: workers * batch / ours.take(steps),
            lambda: workers * batch / theirs.take(steps),
            CAP_SECONDS,
        )
    return {
        "workers": workers,
        "batch_per_worker": batch,
        "samples_per_second": dict(zip(("ballast", "ddp"), found.rates, strict=True)),
        "ratio": found.ratio,
        "interval": found.interval,
        "rounds": len(found.ours),
        "capped": not found.is_settled,
        "warnings": warnings,
        # The aim is for GPUs and models of full size.
        "target": TARGET if machine.gpus else None,
        "met": found.ratio >= TARGET if machine.gpus else None,
    }


def describe(figures: Json) -> str:
    rates, (low, high) = figures["samples_per_second"], figures["interval"]
    lines = [
        f"Ballast {rates['ballast']:.1f} and DDP {rates['ddp']:.1f} samples/s, with "
        f"{figures['workers']} x {figures['batch_per_worker']} samples a step",
        f"ratio {figures['ratio']:.3f}, 95% interval {low:.3f} to {high:.3f}, from "
        f"{figures['rounds']} rounds" + ("; the time cap was hit" if figures["capped"] else ""),
    ]
    if figures["target"]:
        lines.append(f"aim {TARGET}: {pairing.verdict(figures['met'], TARGET, (low, high))}")
    return "\n".join([*lines, *figures["warnings"]])


def checks(figures: dict[str, Json]) -> list[Check]:
    """Each passes if it could measure, whatever the ratio, and leaves that in `figures`."""

    def check(workload: Workload) -> Check:
        def run(machine: Machine) -> str:
            figures[workload.name] = measure(workload, machine)
            return describe(figures[workload.name])

        return Check(workload.name, run, alone=True)

    return [check(each) for each in WORKLOADS]
