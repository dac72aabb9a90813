"""Each check returns what it saw. It raises Error if that is wrong, or NotTried."""

import dataclasses
import functools
import os
import random
import re
import signal
import struct
import sys
import time
from collections.abc import Callable

from ballast._errors import Error
from ballast._scratch_cluster import Json, ScratchCluster, digest, members
from ballast._selftest.machine import Machine, in_child, run_module

MIB = 1 << 20
PROGRAM = [sys.executable, "-P", "-m", "ballast._selftest.program"]
# A job that is disturbed has no end, so that nothing races with it, and rests, so that it is short.
ENDLESS, RESTING = 10**9, "--rest=0.05"
# Its activations are 3 GiB, and all else is under 1 GiB.
DEEP_MODEL, DEEP_BATCH, DEEP_LIMIT = ["--width=512", "--depth=48"], 16384, 1536 * MIB
# A norm that every step's gradient exceeds, and an average: all that sharding has to keep the same.
CLIPPED = {"clip_grad_norm": 0.01, "ema_decay": 0.9}


class NotTried(Exception):
    pass


@dataclasses.dataclass
class Check:
    name: str
    run: Callable[[Machine], str]
    # It measures or fills the GPU's memory, so no other may run beside it.
    alone: bool = False


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Error(otherwise)


def _spec(machine: Machine, words: list[str], workers: int | str, **training: object) -> Json:
    return {
        "command": [*PROGRAM, *words],
        "workers": workers,
        "device": "gpu" if machine.gpus else "cpu",
        "max_restarts": 1,
        "training": {"global_batch": 10, "replicas": 4, "loader_workers": 1} | training,
    }


def _await_steps(
    cluster: ScratchCluster,
    job: str,
    workers: int | None = None,
    watch: Callable[[], None] = lambda: None,
) -> Json:
    """Returns the job once it has taken some more steps, on this many workers."""

    def past(step: int) -> Json:
        def there(status: Json) -> bool:
            watch()
            settled = status["stepping"] and workers in (None, len(members(status)))
            return bool(settled and status["step"] > step)

        return cluster.wait_until(job, there, f"a step on {workers or 'the remaining'} workers")

    return past(past(0)["step"] + 3)


def _expect_same_bits(cluster: ScratchCluster, job: str, reference: str) -> str:
    statuses = [cluster.json("wait", each) for each in (job, reference)]
    ours, theirs = (cluster.json("metrics", each)["points"] for each in (job, reference))
    _expect(len(ours) == len(theirs), f"it has metrics of {len(ours)} steps, not {len(theirs)}")
    for point, expected in zip(ours, theirs, strict=True):
        _expect(
            point["values"] == expected["values"],
            f"step {point['step']} gave {point['values']} on {point['workers']} workers, and "
            f"{expected['values']} undisturbed",
        )
    _expect(digest(statuses[0]) == digest(statuses[1]), "the final digests differ")
    for status in statuses:
        ended = cluster.events(status["id"], "SAME_BITS_ENDED")
        _expect(status["same_bits"], "the promise ended: " + "; ".join(ended))
        _expect(status["verified_step"] == status["step"], "its last step was not audited")
    # A step that is skipped has no norm. Two runs that skipped them all would prove nothing.
    _expect(any("grad_norm" in point["values"] for point in ours), "no step was finite")
    return digest(statuses[0])


def engine(machine: Machine) -> str:
    return f"{in_child('engine')} loads, and PyTorch's private names are in place"


def cuda_library(machine: Machine) -> str:
    if "CUDA" not in machine.versions:
        raise NotTried("this PyTorch has no CUDA")
    in_child("cuda")
    return "it loads, and agrees with PyTorch on NCCL"


def discovery(machine: Machine) -> str:
    with ScratchCluster() as cluster:
        cluster.run("up", "--cpu-slots", 0)
        slots = cluster.json("nodes")["nodes"][0]["slots"]
    if not slots and not machine.gpus:
        raise NotTried("there is no GPU")
    by_agent, by_cuda = sorted(slot["id"] for slot in slots), sorted(g.uuid for g in machine.gpus)
    _expect(
        by_agent == by_cuda,
        f"the agent finds {by_agent or 'no GPU'}, and PyTorch {by_cuda or 'none'}. Check that "
        "PyTorch has CUDA and that the driver is new enough for it",
    )
    _expect(not any(slot["fault"] for slot in slots), f"a GPU has a fault: {slots}")
    return "the agent finds, through NVML, the GPUs that CUDA does"


def batch_norm(machine: Machine) -> str:
    """It needs no cluster, only a home for its checkpoints that is not the user's."""
    with ScratchCluster() as scratch:
        try:
            return run_module("ballast._selftest.batch_norm", env=scratch.env)
        except Error as error:
            progress = r"(?m)^ballast: (step \d+/|saved step|the stream cannot seek).*\n"
            raise Error(re.sub(progress, "", str(error))) from None


def same_bits(model: str, precision: str, machine: Machine) -> str:
    if precision == "bfloat16" and not all(gpu.has_bfloat16 for gpu in machine.gpus):
        raise NotTried("this GPU has no bfloat16")
    with machine.cluster() as cluster:
        job = cluster.submit(
            _spec(machine, [model, RESTING], 2, precision=precision, steps=ENDLESS)
        )
        _await_steps(cluster, job, 2)
        cluster.run("resize", job, "2:3")
        os.kill(members(_await_steps(cluster, job, 3))[0]["pid"], signal.SIGKILL)
        cluster.wait_until(job, lambda _: cluster.events(job, "FAILURE"), "the kill was noticed")
        _await_steps(cluster, job)
        steps = cluster.json("pause", job)["step"] + 10
        cluster.run("resume", job, "--workers", 2, "--set", f"training.steps={steps}")
        reference = cluster.submit(_spec(machine, [model], 1, precision=precision, steps=steps))
        final = _expect_same_bits(cluster, job, reference)
        failures, restores = cluster.events(job, "FAILURE"), cluster.events(job, "RESTORE")
        _expect(len(failures) == 1, f"more than the kill went wrong: {failures}")
        _expect(len(restores) == 1, f"only the resume should have read a checkpoint: {restores}")
    return f"{final[:12]} on 1, 2 and 3 workers, through a resize, a kill and a resume"


def stock_worker(machine: Machine) -> str:
    """It is a program of its own, which loads PyTorch and CUDA without Python."""
    pixels = random.Random(0).randbytes(40 * 28 * 28)
    files = {
        "images-idx3": struct.pack(">4I", 0x803, 40, 28, 28) + pixels,
        "labels-idx1": struct.pack(">2I", 0x801, 40) + bytes(range(10)) * 4,
    }
    command = {"command": ["ballast-train", "--model=cnn", "--data=."]}
    training = {"steps": 5, "optimizer": {"kind": "sgd", "lr": 0.01}}
    with machine.cluster() as cluster:
        for name, contents in files.items():
            (cluster.folder / f"train-{name}-ubyte").write_bytes(contents)
        jobs = [cluster.submit(_spec(machine, [], n, **training) | command) for n in (2, 1)]
        return f"{_expect_same_bits(cluster, *jobs)[:12]} on 1 and 2 workers"


def audits(machine: Machine) -> str:
    training = {"steps": 24, "audit_every_steps": 8, "replicas": 3}
    with machine.cluster() as cluster:
        spec = _spec(machine, ["cnn", "--flip=1", "--wrong=2"], "1:3", **training)
        job = cluster.submit(spec | {"checkpoint": {"every_steps": 4}})
        cluster.run("wait", job)  # Or the other would take one of its slots.
        reference = cluster.submit(_spec(machine, ["cnn"], 1, **training))
        final = _expect_same_bits(cluster, job, reference)
        found = [*cluster.events(job, "REPAIR"), *cluster.events(job, "ROLLBACK")]
        _expect(
            len(found) == 2 and "on rank 1 differs" in found[0] and "rank 2 comp" in found[1],
            f"it should have repaired rank 1 and found rank 2 faulty: {found}",
        )
        cluster.run("diff", job, reference)
    return f"{final[:12]} through a flipped bit and a slot that computes wrongly"


def _count_like_gpus(machine: Machine) -> int:
    count = len(machine.gpus)
    if count < 2:
        raise NotTried("NVLink and peer access need 2 GPUs")
    if len({gpu.name for gpu in machine.gpus}) > 1:
        raise NotTried("the GPUs are of several models")
    return count


def all_gpus(machine: Machine) -> str:
    count = _count_like_gpus(machine)
    training = {"replicas": count, "global_batch": 4 * count, "steps": 20}
    with machine.cluster(count) as cluster:
        jobs = [cluster.submit(_spec(machine, ["cnn"], n, **training)) for n in (count, 1)]
        return f"{_expect_same_bits(cluster, *jobs)[:12]} on {count} GPUs and on one"


def _kill(cluster: ScratchCluster, job: str, count: int) -> None:
    """Kills some of three workers at once, and returns when three train again."""
    victims = members(_await_steps(cluster, job, 3))[:count]
    # Stopped first, so that none can copy what another held.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            os.kill(victim["pid"], number)
    ids = {victim["id"] for victim in victims}
    cluster.wait_until(
        job, lambda status: ids.isdisjoint(w["id"] for w in members(status)), "the kill was noticed"
    )
    _await_steps(cluster, job, 3)


def _events_with(cluster: ScratchCluster, job: str, text: str) -> list[str]:
    messages = (each["message"] for each in cluster.json("events", job)["events"])
    return [each for each in messages if text in each]


def sharded_deaths(machine: Machine) -> str:
    with machine.cluster() as cluster:
        spec = _spec(
            machine, ["transformer", RESTING], "1:3", steps=ENDLESS, sharding="optimizer", **CLIPPED
        )
        job = cluster.submit(spec | {"max_restarts": 3, "checkpoint": {"every_steps": 20}})
        cluster.wait_until(job, lambda status: status.get("latest_checkpoint"), "a checkpoint")
        _kill(cluster, job, 1)
        restores = cluster.events(job, "RESTORE")
        _expect(not restores, f"one death should not have needed a checkpoint: {restores}")
        _kill(cluster, job, 2)
        _expect(_events_with(cluster, job, "every copy"), "no event told of the lost shards")
        steps = cluster.json("pause", job)["step"] + 10
        cluster.run("resume", job, "--workers", 2, "--set", f"training.steps={steps}")
        reference = cluster.submit(_spec(machine, ["transformer"], 1, steps=steps, **CLIPPED))
        final = _expect_same_bits(cluster, job, reference)
    return f"{final[:12]} as without sharding, through a kill and two deaths at once"


def sharded_changes(machine: Machine) -> str:
    """With one copy of each shard, no other can make up for one that is not handed over."""
    with machine.cluster() as cluster:
        job = cluster.submit(
            _spec(machine, ["cnn", RESTING], 2, steps=ENDLESS, state_copies=1, **CLIPPED)
        )
        _await_steps(cluster, job, 2)
        cluster.run("pause", job)
        cluster.run("resume", job, "--set", "training.sharding=optimizer")
        _await_steps(cluster, job, 2)
        for workers in (3, 2):
            cluster.run("resize", job, workers)
            _await_steps(cluster, job, workers)
        _expect(_events_with(cluster, job, "handing over"), "no worker handed over its shards")
        steps = cluster.json("pause", job)["step"] + 10
        cluster.run(
            "resume", job, "--set", "training.sharding=none", "--set", f"training.steps={steps}"
        )
        reference = cluster.submit(_spec(machine, ["cnn"], 1, steps=steps, **CLIPPED))
        final = _expect_same_bits(cluster, job, reference)
        restores = cluster.events(job, "RESTORE")
        _expect(len(restores) == 2, f"only the resumes should have read a checkpoint: {restores}")
    return f"{final[:12]} with sharding turned on, resized to 3 and 2 workers, and turned off"


def sharded_gpus(machine: Machine) -> str:
    count = _count_like_gpus(machine)
    training = {"replicas": count, "global_batch": 4 * count, "steps": 20} | CLIPPED
    # Two workers with two copies would both hold everything.
    sharding = {"sharding": "optimizer", "state_copies": min(2, count - 1)}
    with machine.cluster(count) as cluster:
        job = cluster.submit(_spec(machine, ["cnn"], count, **training, **sharding))
        reference = cluster.submit(_spec(machine, ["cnn"], 1, **training))
        final = _expect_same_bits(cluster, job, reference)
    return f"{final[:12]} sharded over {count} GPUs, and whole on one"


def _peaks(cluster: ScratchCluster, job: str) -> tuple[int, int]:
    """The highest of any worker by its own count, and of any GPU by NVML, up to some steps."""
    by_nvml = [0]

    def watch() -> None:
        for node in cluster.json("nodes")["nodes"]:
            by_nvml.extend(
                int(slot["memory_used_bytes"])
                for slot in node["slots"]
                if slot["device"] == "DEVICE_GPU"
            )

    _await_steps(cluster, job, 2, watch)
    # An agent reports every 2 or 3 s. What counts must have been read after those steps.
    until = time.monotonic() + 6
    while time.monotonic() < until:
        status = _await_steps(cluster, job, 2, watch)
    return max(int(worker["peak_memory_bytes"]) for worker in members(status)), max(by_nvml)


def memory(machine: Machine) -> str:
    # A second copy of its state would be 256 MiB.
    words = ["mlp", "--width=2048", "--depth=4", "--rest=0.25"]
    with machine.cluster(2) as cluster:
        job = cluster.submit(_spec(machine, words, 2, steps=ENDLESS, replicas=2, ema_decay=0.9))
        fresh = _peaks(cluster, job)
        cluster.run("pause", job)
        cluster.run("resume", job)
        resumed = _peaks(cluster, job)
        cluster.run("cancel", job)
    # PyTorch counts a GPU's tensors exactly. The other two counts have an allocator's slack, which
    # on the CPU can be more than a whole gradient, 64 MiB, from one run to the next.
    counts = [("tensors", 4 * MIB) if machine.gpus else ("resident", 128 * MIB)]
    counts += [("by NVML", 48 * MIB)] if fresh[1] else []
    said = []
    for (name, slack), before, after in zip(counts, fresh, resumed, strict=False):
        said.append(f"{name}: {after // MIB} MiB resumed, {before // MIB} MiB fresh")
        _expect(0 < after <= before + slack, said[-1])
    return "; ".join(said if fresh[1] else [*said, "not tried by NVML, which reports no memory"])


def out_of_memory(machine: Machine) -> str:
    if not machine.gpus:
        raise NotTried("there is no GPU, and activations are offloaded to the CPU's memory")
    if min(gpu.memory_bytes for gpu in machine.gpus) < 4 * DEEP_LIMIT:
        raise NotTried(f"it needs a GPU of {4 * DEEP_LIMIT // MIB} MiB")
    training = {"global_batch": DEEP_BATCH, "steps": 2}
    with machine.cluster(2) as cluster:
        job, reference = (
            cluster.submit(_spec(machine, ["mlp", *DEEP_MODEL, *limit], 1, **training))
            for limit in ([f"--memory-limit={DEEP_LIMIT}"], [])
        )
        final = _expect_same_bits(cluster, job, reference)
        offloaded = any("now offloads" in each for each in cluster.events(job, "WARNING"))
        _expect(offloaded, "the step did not run out of memory")
    return f"{final[:12]} with activations offloaded, and with room for them"


CHECKS = [
    Check("engine", engine),
    Check("CUDA library", cuda_library),
    Check("GPU discovery", discovery),
    Check("BatchNorm", batch_norm),
    *(
        Check(f"{model}, {precision}", functools.partial(same_bits, model, precision))
        for model in ("cnn", "transformer")
        for precision in ("float32", "bfloat16", "float16")
    ),
    Check("stock worker", stock_worker),
    Check("audits", audits),
    Check("all GPUs", all_gpus),
    Check("sharding, deaths", sharded_deaths),
    Check("sharding, changes", sharded_changes),
    Check("sharding, all GPUs", sharded_gpus),
    Check("memory on resume", memory, alone=True),
    Check("out of memory", out_of_memory, alone=True),
]
