"""ballast.fit and an own loop on the simulated devices."""

import pytest
from support.cluster import digest
from support.gpus import PLENTY, highest, peaks
from support.scripts import fit_probe, loop_probe


def on_gpus(ledger, *options, capacity=PLENTY, **fields):
    env = {"SIM_LEDGER": str(ledger), "SIM_CAPACITY": str(capacity)}
    return fit_probe(*options, spec={"device": "gpu", "env": env}, loader_workers=0, **fields)


def resume_from(cluster, job, ledger, capacity, *words):
    settings = ["training.steps=6", f"env.SIM_LEDGER={ledger}", f"env.SIM_CAPACITY={capacity}"]
    sets = [word for setting in settings for word in ("--set", setting)]
    return cluster.json(
        "resume", "--from", job["latest_checkpoint"]["uri"], "--follow", *sets, *words
    )


@pytest.mark.long
def test_gpu_0_does_not_run_out_of_memory_on_resume(gpus, machine, new_cluster, tmp_path):
    job = gpus.train(on_gpus(tmp_path / "fresh", "width=256", workers=4, steps=3))
    resumed = resume_from(gpus, job, tmp_path / "resumed", highest(tmp_path / "fresh"))
    assert gpus.events(resumed["id"], "WARNING") == []
    fresh, after = peaks(tmp_path / "fresh"), peaks(tmp_path / "resumed")
    assert {worker: list(devices) for worker, devices in after.items()} == {
        i: [i] for i in range(4)
    }
    assert all(0.98 * highest(tmp_path / "resumed") <= after[i][i] <= fresh[i][i] for i in range(4))

    fifth = new_cluster(**machine.env | {"CUDA_VISIBLE_DEVICES": "5"}).up(1)
    alone = resume_from(fifth, job, tmp_path / "fifth", PLENTY, "--workers", 1)
    assert list(peaks(tmp_path / "fifth")[0]) == [5]
    assert digest(alone) == digest(resumed)

    on_cpu = resume_from(fifth, job, "null", "null", "--workers", 1, "--set", "device=cpu")
    assert on_cpu["metrics"]["loss"] == pytest.approx(resumed["metrics"]["loss"], rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("form", ["plain", "compiled"])
def test_activations_that_fill_4_devices_run_on_1(gpus, tmp_path, form):
    options, fields = ("width=16", "depth=24", form), {"global_batch": 1024, "steps": 2}
    reference = gpus.train(on_gpus(tmp_path / "full", *options, workers=4, **fields))
    job = gpus.train(
        on_gpus(tmp_path / "one", *options, capacity=highest(tmp_path / "full"), **fields)
    )
    assert "offloads its replicas' activations" in gpus.events(job["id"], "WARNING")[0]
    assert digest(job) == digest(reference)


def test_no_layer_is_left_on_another_device(gpus, tmp_path):
    job = gpus.fail(on_gpus(tmp_path / "l", "stray"))
    assert "extras[0] is in a plain list" in job["message"]


def loop_on_gpus(ledger, capacity=PLENTY, **fields):
    env = {"SIM_LEDGER": str(ledger), "SIM_CAPACITY": str(capacity)}
    return loop_probe(spec={"device": "gpu", "env": env}, **{"steps": 3} | fields)


def test_a_loop_resumes_on_its_own_devices_and_peaks_no_higher(gpus, tmp_path):
    job = gpus.train(loop_on_gpus(tmp_path / "fresh", workers=2, eval_every_steps=2))
    resumed = resume_from(gpus, job, tmp_path / "resumed", highest(tmp_path / "fresh"))
    assert gpus.events(resumed["id"], "WARNING") == []
    assert [list(each) for each in peaks(tmp_path / "resumed").values()] == [[0], [1]]
    assert digest(resumed) == digest(gpus.train(loop_on_gpus(tmp_path / "alone", steps=6)))
