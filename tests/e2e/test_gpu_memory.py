"""The real worker on eight simulated devices."""

import pytest
from support.cluster import digest, probe
from support.gpus import highest, on_gpus, peaks

ADAM = {"kind": "adam", "lr": 0.001}


def resume_from(cluster, job, *words, status=0):
    uri = job["latest_checkpoint"]["uri"]
    return cluster.json("resume", "--from", uri, "--follow", *words, status=status)


def sets(**fields):
    return [word for k, v in fields.items() for word in ("--set", f"{k.replace('__', '.')}={v}")]


def test_gpu_0_does_not_run_out_of_memory_on_resume(gpus, tmp_path):
    options = ("width=256", "depth=3")
    fields = {"workers": 8, "replicas": 8, "steps": 3, "optimizer": ADAM, "ema_decay": 0.9}
    gpus.train(on_gpus(tmp_path / "measure", *options, **fields))
    capacity = highest(tmp_path / "measure")
    job = gpus.train(on_gpus(tmp_path / "fresh", *options, capacity=capacity, **fields))
    assert gpus.events(job["id"], "WARNING") == []

    again = {"training__steps": 6, "env__SIM_CAPACITY": capacity}
    resumed = resume_from(gpus, job, *sets(**again, env__SIM_LEDGER=tmp_path / "resumed"))
    assert gpus.events(resumed["id"], "WARNING") == []
    fresh, after = peaks(tmp_path / "fresh"), peaks(tmp_path / "resumed")
    assert {worker: list(devices) for worker, devices in after.items()} == {
        i: [i] for i in range(8)
    }
    assert all(0.98 * highest(tmp_path / "resumed") <= after[i][i] <= fresh[i][i] for i in range(8))

    # The control: each worker also loads the checkpoint where it was saved from.
    command = f"probe-worker {' '.join(options)} load-on-0={job['latest_checkpoint']['size_bytes']}"
    control = sets(**again, env__SIM_LEDGER=tmp_path / "control", command=command, max_restarts=0)
    assert "sim:0 is out of memory" in resume_from(gpus, job, *control, status=1)["message"]


def test_a_checkpoint_from_devices_0_to_3_resumes_on_5_alone_and_on_the_cpu(
    gpus, machine, new_cluster, tmp_path
):
    job = gpus.train(on_gpus(tmp_path / "first", "priors", workers=4, steps=6))
    assert [list(devices) for devices in peaks(tmp_path / "first").values()] == [[0], [1], [2], [3]]
    reference = gpus.train(on_gpus(tmp_path / "reference", "priors"))

    fifth = new_cluster(**machine.env | {"CUDA_VISIBLE_DEVICES": "5"}).up(1)
    words = ["--workers", 1, *sets(training__steps=12, env__SIM_LEDGER=tmp_path / "second")]
    resumed = resume_from(fifth, job, *words, *sets(env__SIM_CAPACITY=1 << 30))
    assert list(peaks(tmp_path / "second")[0]) == [5]
    assert digest(resumed) == digest(reference)
    assert resumed["same_bits"]

    on_cpu = resume_from(fifth, job, *words, *sets(device="cpu"))
    assert on_cpu["metrics"]["loss"] == pytest.approx(reference["metrics"]["loss"], abs=1e-5)
    assert "started on a simulated GPU" in on_cpu["same_bits_ended_by"][0]


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_no_layer_is_left_on_another_device(gpus, tmp_path, device):
    job = gpus.fail(on_gpus(tmp_path / "l", "misuse=stray-layer", spec={"device": device}))
    assert "the layer after bn1.bias (a parameter of shape [8, 8]" in job["message"]
    assert "is registered nowhere" in job["message"]


def test_the_simulated_devices_refuse_mixed_operands(gpus, tmp_path):
    # With `tokens` the probe indexes a CPU tensor by one on the device.
    job = gpus.fail(on_gpus(tmp_path / "l", "tokens", spec={"max_restarts": 0}))
    assert "on the same device" in job["message"]


class TestFewerGpus:
    @staticmethod
    def spec(ledger, workers, capacity, steps=4, **fields):
        options = ("width=16", "depth=24", "dropout=0.1")
        deep = {"replicas": 8, "global_batch": 2048, "steps": steps, "workers": workers}
        return on_gpus(ledger, *options, capacity=capacity, **deep | fields)

    @pytest.fixture(scope="class")
    def full(self, gpus, tmp_path_factory):
        """An undisturbed run on 8 devices, and the capacity that it fills."""
        ledger = tmp_path_factory.mktemp("full") / "ledger"
        return gpus.train(self.spec(ledger, 8, 1 << 30)), highest(ledger)

    def test_activations_that_fill_8_devices_resume_on_2(self, gpus, full, tmp_path):
        reference, capacity = full
        job = gpus.train(self.spec(tmp_path / "l", 8, capacity, steps=2))
        assert gpus.events(job["id"], "WARNING") == []
        job = gpus.resume(job, 2, "training.steps=4")
        assert digest(job) == digest(reference)
        assert job["same_bits"]
        assert "offloads its replicas' activations" in gpus.events(job["id"], "WARNING")[0]

    @pytest.mark.long
    def test_a_job_that_cannot_fit_waits_for_workers_and_is_not_shrunk_again(
        self, gpus, tmp_path, faults
    ):
        def spec(ledger, workers, *options, **fields):
            # Gradients fill this one, and they cannot be offloaded.
            return on_gpus(
                tmp_path / ledger, "width=512", *options, workers=workers, replicas=8, **fields
            )

        reference = gpus.train(spec("measure", 8, steps=60))
        blocker = gpus.submit(
            on_gpus(tmp_path / "b", faults.option, workers=7, replicas=7, steps=9999)
        )
        capacity = highest(tmp_path / "measure")
        job = gpus.submit(spec("l", "1:8", faults.option, steps=60, capacity=capacity))
        gpus.await_event(job, "now needs at least 2 workers")
        gpus.await_job(job, lambda s: s["state"] == "JOB_STATE_QUEUED", "its slot to be freed")
        assert "needs 2 slots" in gpus.status(job)["message"]
        assert "ran out of memory" in gpus.cli("resize", job, 1, status=1).stderr
        gpus.cli("cancel", blocker)
        faults.clear()
        assert digest(gpus.wait(job)) == digest(reference)

    def test_with_no_room_in_its_range_it_fails_naming_the_settings(self, gpus, full, tmp_path):
        job = gpus.fail(self.spec(tmp_path / "l", 1, full[1] // 8))
        for setting in ("workers.max", "accumulation", "batch_norm_group", "on_out_of_memory"):
            assert setting in job["message"]
        assert job["same_bits"]

    def test_only_adapt_changes_the_training(self, gpus, full, tmp_path):
        job = gpus.train(self.spec(tmp_path / "l", 1, full[1] // 3, on_out_of_memory="adapt"))
        assert job["training"]["batch_norm_group"] < 8
        assert "out of memory" in job["same_bits_ended_by"][0]


def test_a_build_without_cuda_says_so_when_given_a_gpu(gpus):
    message = gpus.fail(probe(spec={"device": "gpu"}))["message"]
    assert "built without CUDA" in message or "there is no GPU" in message


@pytest.mark.parametrize("part", [2, 24], ids=["offloading", "no-room"])
def test_an_own_loop_that_runs_out_of_memory(gpus, tmp_path, part):
    def spec(ledger, capacity):
        size = {"replicas": 8, "global_batch": 2048, "steps": 3}
        return on_gpus(tmp_path / ledger, "loop", "width=16", "depth=12", capacity=capacity, **size)

    reference = gpus.train(spec("full", 1 << 30))
    tight = spec("tight", highest(tmp_path / "full") // part)
    if part == 2:
        assert digest(gpus.train(tight)) == digest(reference)
        assert highest(tmp_path / "tight") < highest(tmp_path / "full") / 2
    else:
        assert "on_out_of_memory" in gpus.fail(tight)["message"]
