"""Whatever may change the result gives the undisturbed digest, a refusal, or `same bits no`."""

import re
import shutil

import pytest
from support.cluster import digest, probe
from support.scripts import tiny_script


@pytest.fixture(scope="module")
def reference(cluster):
    return cluster.train(probe())


@pytest.mark.parametrize("collective", ["agreement", "round", "buckets", "buffers"])
def test_what_an_aborted_peer_goes_on_sending_is_never_used(cluster, faults, reference, collective):
    faults.clear()
    faults.set("like-nccl")
    faults.set(f"{collective}.abort.0")
    job = cluster.train(probe(faults.option, workers=3))
    faults.await_fired(f"{collective}.abort.0")
    assert digest(job) == digest(reference)
    assert cluster.values(job["id"]) == cluster.values(reference["id"])
    (failure,) = cluster.events(job["id"], "FAILURE")
    # The aborted worker may be heard first, or a peer whose connection it has closed.
    assert failure.startswith("generation 1: ")
    assert "a collective failed" in failure


def test_an_algorithm_chosen_when_short_of_memory_is_not_kept(cluster, faults, reference):
    faults.clear()
    faults.set("eval.oom")
    job = cluster.train(probe(faults.option))
    faults.await_fired("eval.oom")
    assert job["metrics"] == reference["metrics"]


def test_a_change_on_the_main_worker_alone_is_refused(cluster, tmp_path):
    change = "lambda: context().is_main and context().model.weight.data.add_(1)"
    job = cluster.fail(tiny_script(tmp_path, on_step=change, steps=2) | {"workers": 2})
    assert "model/weight" in job["message"]
    assert "is_main" in job["message"]
    assert "latest_checkpoint" not in job


def test_workers_whose_kernels_may_differ_take_the_first_ones_state(cluster, tmp_path):
    drift = "lambda: context().model.weight.data.add_(int(os.environ['BALLAST_WORKER_ID']) * 1e-3)"
    after = "print('weight', result.model.weight.item())"
    spec = tiny_script(tmp_path, after=after, on_step=drift, steps=2, deterministic=False)
    job = cluster.train(spec | {"workers": 2})
    assert "drifted apart" in cluster.events(job["id"], "WARNING")[0]
    first, second = re.findall(r"weight (\S+)", cluster.cli("logs", job["id"]).stdout)
    assert first == second


def test_state_that_differs_in_no_tensor_ends_the_promise(cluster, tmp_path):
    own = """
        class Own:
            def state_dict(self):
                return os.getpid()
            def load_state_dict(self, state):
                pass
    """
    job = cluster.train(
        tiny_script(tmp_path, own, state="{'own': Own()}", steps=1) | {"workers": 2}
    )
    (reason,) = job["same_bits_ended_by"]
    assert "differs between workers" in reason


def test_a_job_from_a_checkpoint_inherits_the_end_of_the_promise(cluster):
    job = cluster.train(probe("misuse=nondeterministic", steps=2))
    job = cluster.resume(job, 2, "training.steps=4", "training.optimizer.lr=0.01")
    assert len(job["same_bits_ended_by"]) == 2
    uri = job["latest_checkpoint"]["uri"]
    fork = cluster.cli("resume", "--from", uri, "--set", "node_selector.rack=none").stdout.strip()
    assert cluster.status(fork)["same_bits_ended_by"] == job["same_bits_ended_by"]


def test_an_edited_script_or_module_ends_the_promise(cluster, tmp_path):
    (tmp_path / "helper.py").write_text("SCALE = 1\n")
    loss = "lambda model, batch: helper.SCALE * model(batch).mean()"
    spec = tiny_script(tmp_path, "import helper", loss=loss) | {"training": {"steps": 1}}
    job = cluster.resume(cluster.train(spec), 1, "training.steps=2")
    assert job["same_bits"]
    (tmp_path / "helper.py").write_text("SCALE = 10\n")
    tiny_script(tmp_path, "import helper", loss=loss + " * 2")
    job = cluster.resume(job, 1, "training.steps=3")
    assert job["same_bits_ended_by"] == ["the program's code has changed: train.py, helper.py"]


def test_an_edit_while_the_script_starts_is_not_taken_for_what_ran(cluster, tmp_path):
    before = f"""
        if not os.path.exists("{tmp_path}/edited"):
            open("{tmp_path}/edited", "w").close()
            with open(__file__, "a") as source:
                source.write("# For the next experiment.")
    """
    job = cluster.train(tiny_script(tmp_path, before, steps=1))
    job = cluster.resume(job, 1, "training.steps=2")
    assert job["same_bits_ended_by"] == ["the program's code has changed: train.py"]


def test_a_rebuilt_executable_ends_the_promise(cluster, tmp_path):
    program = tmp_path / "worker"
    shutil.copy(shutil.which("probe-worker"), program)
    job = cluster.train(probe(steps=1) | {"command": [str(program)]})
    with program.open("ab") as file:
        file.write(b"rebuilt")
    (reason,) = cluster.resume(job, 1, "training.steps=2")["same_bits_ended_by"]
    assert reason.count(", program ") == 2


def test_other_evaluation_steps_end_the_promise_if_the_scheduler_follows_them(cluster, tmp_path):
    spec = tiny_script(
        tmp_path,
        eval_data="torch.ones(2, 1)",
        scheduler="lr_scheduler.ReduceLROnPlateau",
        scheduler_interval="'eval'",
        scheduler_metric="'eval_loss'",
    )
    job = cluster.train(spec | {"training": {"steps": 2, "eval_every_steps": 2}})
    job = cluster.resume(job, 1, "training.steps=4", "training.eval_every_steps=1")
    (reason,) = job["same_bits_ended_by"]
    assert "evaluates at other steps" in reason


@pytest.mark.parametrize("launch", ["torchrun", "per_node"])
def test_a_plain_script_is_promised_nothing(cluster, launch):
    job = cluster.train({"command": ["true"], "launch": launch, "device": "cpu"})
    assert not job["same_bits"]
    assert "no: a plain script" in cluster.cli("status", job["id"]).stdout


def test_stop_on_one_worker_at_an_evaluation_step_stops_all(cluster, tmp_path):
    stop = "lambda: not context().is_main and context().step == 2 and context().stop()"
    spec = tiny_script(tmp_path, on_step=stop, steps=9, eval_every_steps=2)
    job = cluster.train(spec | {"workers": 2})
    assert job["step"] == job["total_steps"] == 2
    assert cluster.events(job["id"], "FAILURE") == []
