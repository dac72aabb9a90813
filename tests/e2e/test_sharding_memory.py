"""What sharding does to the memory of eight simulated devices."""

import os
import signal

import pytest
from support.cluster import digest, members, until
from support.elastic import pids
from support.gpus import PLENTY, forget_peaks, highest, on_gpus, peaks
from support.scripts import Gates
from support.sharded import ADAMW, SHARDED, transformer

WIDTH, DEPTH = 128, 24
PARAMETERS = DEPTH * (12 * WIDTH + 13) * WIDTH + 99 * WIDTH + 2


def on_devices(ledger, form="fit", capacity=PLENTY, **fields):
    env = {"SIM_LEDGER": str(ledger), "SIM_CAPACITY": str(capacity)}
    usual = {"replicas": 8, "global_batch": 8, "steps": 2, "workers": 8}
    if form == "fit":
        usual |= {"ema_decay": None}
    options = form, "fused", f"width={WIDTH}", f"depth={DEPTH}"
    spec = {"device": "gpu", "env": env}
    return transformer(*options, spec=spec, **usual | {"eval_every_steps": None} | fields)


def bytes_per_parameter(ledger):
    """By worker, with its activations and buffers."""
    assert all(len(devices) == 1 for devices in peaks(ledger).values())
    return {k: max(devices.values()) / PARAMETERS for k, devices in peaks(ledger).items()}


def assert_fits(used, most):
    assert len(used) >= 8
    assert max(used.values()) <= min(most, 1.1 * min(used.values()))


@pytest.mark.long
@pytest.mark.parametrize(("copies", "most"), [(2, 8), (1, 6.5)])
def test_a_transformers_peak_in_training_restore_and_resize(gpus, tmp_path, copies, most):
    job = gpus.train(on_devices(tmp_path / "fresh", state_copies=copies, **SHARDED))
    assert_fits(bytes_per_parameter(tmp_path / "fresh"), most)

    job = gpus.resume(job, 8, "training.steps=4", f"env.SIM_LEDGER={tmp_path / 'restored'}")
    assert_fits(bytes_per_parameter(tmp_path / "restored"), most)

    gates = Gates(tmp_path / "gates", 1, 2)
    growing = on_devices(tmp_path / "grown", steps=4, workers=6, state_copies=copies, **SHARDED)
    grown = gpus.submit(gates.wrap(growing))
    with gates.at(gpus, grown, 1):
        gpus.cli("resize", grown, "6:8")
        until(lambda: len(members(gpus.status(grown))) == 8, "the joiners")
    # The last step on 6 workers, some of which host two replicas.
    with gates.at(gpus, grown, 2):
        forget_peaks(tmp_path / "grown")
    assert digest(gpus.wait(grown)) == digest(job)
    assert gpus.points(grown)[2]["workers"] == 8
    assert_fits(bytes_per_parameter(tmp_path / "grown"), most)


@pytest.mark.long
def test_without_sharding_it_is_at_least_16(gpus, tmp_path):
    gpus.train(on_devices(tmp_path / "l"))
    assert min(bytes_per_parameter(tmp_path / "l").values()) >= 16


def deep(ledger, *options, **fields):
    usual = {"replicas": 8, "workers": 8, "steps": 3, "optimizer": ADAMW}
    return on_gpus(ledger, "width=128", "depth=32", *options, **usual | fields)


@pytest.fixture(scope="module")
def whole(gpus, tmp_path_factory):
    """An unsharded run's digest, its peak, and its number of parameters."""
    ledger = tmp_path_factory.mktemp("whole") / "ledger"
    job = gpus.train(deep(ledger))
    return digest(job), highest(ledger), int(job["latest_checkpoint"]["size_bytes"]) // 12


def test_running_out_of_memory_turns_sharding_on_before_offloading(gpus, whole, tmp_path):
    job = gpus.train(deep(tmp_path / "l", workers=4, capacity=whole[1] * 19 // 20))
    assert digest(job) == whole[0]
    assert job["same_bits"]
    assert job["training"]["sharding"] == "SHARDING_OPTIMIZER"
    assert "sharding is now on" in gpus.events(job["id"], "WARNING")[0]
    assert gpus.events(job["id"], "FAILURE") == []


def test_an_explicit_none_stands(gpus, whole, tmp_path):
    job = gpus.fail(deep(tmp_path / "l", capacity=whole[1] * 3 // 4, sharding="none"))
    assert "training.sharding" in job["message"]


@pytest.mark.long
@pytest.mark.parametrize("form", ["fit", "loop"])
def test_an_optimizer_that_does_not_fit_turns_sharding_on(gpus, tmp_path, form):
    size = {"replicas": 4, "workers": 4}
    expected = gpus.train(on_devices(tmp_path / "whole", form, **size))
    capacity = highest(tmp_path / "whole") * 4 // 5
    job = gpus.train(on_devices(tmp_path / "tight", form, capacity, **size))
    assert digest(job) == digest(expected)
    assert job["training"]["sharding"] == "SHARDING_OPTIMIZER"
    assert gpus.events(job["id"], "FAILURE") == []


@pytest.mark.long
def test_a_sharded_optimizer_that_does_not_fit_asks_for_more_workers(gpus, tmp_path):
    capacity = 10 * PARAMETERS
    size = {"replicas": 2, "workers": 2, "state_copies": 1}
    job = gpus.fail(on_devices(tmp_path / "l", "fit", capacity, **SHARDED | size))
    assert "does not fit in memory" in job["message"]
    assert "workers.max" in job["message"]


def test_the_scheduler_keeps_as_many_workers_as_the_state_needs(gpus, whole, faults, tmp_path):
    fields = SHARDED | {"workers": "1:8", "steps": 10**9, "capacity": whole[2] * 19 // 2}
    job = gpus.submit(deep(tmp_path / "l", faults.option, **fields))
    fewest = int(gpus.await_event(job, "needs at least").split()[-2])
    assert fewest == 5, "4 + 24 / workers bytes a parameter, in 9.5"
    assert "fewer than 5" in gpus.cli("resize", job, fewest - 1, status=1).stderr
    assert gpus.events(job, "WARNING") == []


def test_with_no_room_for_a_second_gradient_a_death_costs_one_step(gpus, faults, tmp_path):
    # Replicas that share no BatchNorm run one after another, so a whole gradient waits.
    size = {"replicas": 4, "batch_norm_group": 1}
    gpus.train(deep(tmp_path / "measure", workers=4, steps=4, **SHARDED | size))
    capacity = highest(tmp_path / "measure") * 5 // 4
    fields = SHARDED | size | {"workers": "1:4", "steps": 10**9, "capacity": capacity}
    job = gpus.submit(deep(tmp_path / "l", faults.option, **fields))
    os.kill(pids(gpus.await_training(job, 4))[1], signal.SIGKILL)
    gpus.await_event(job, "killed by signal 9")
    gpus.await_training(job, 4)
    paused = gpus.json("pause", job)
    assert "offloads its replicas' activations" in gpus.events(job, "WARNING")[0]
    assert gpus.events(job, "RESTORE") == []
    assert not [each for each in gpus.events(job) if "afresh" in each]
    alone = deep(tmp_path / "alone", workers=1, steps=paused["step"], **size)
    assert digest(paused) == digest(gpus.train(alone))
