"""A trainer's own state, callbacks and files, as workers die, join and resume."""

import functools
import json
from pathlib import Path

import pytest
from support import huggingface as hf
from support.cluster import digest
from support.marks import long_except
from support.scripts import SUPPORT, Gates
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def probe(kind, folder):
    return hf.job(folder, SUPPORT / "huggingface_probe.py", kind, folder)


def reports(folder):
    return [json.loads(file.read_text()) for file in folder.glob("*.json")]


def evaluated_steps(folder):
    """As TensorBoard has them, from all the workers that wrote there."""
    boards = [EventAccumulator(str(file)).Reload() for file in folder.rglob("events.*")]
    scored = [each for each in boards if "eval/badness" in each.scalars.Keys()]
    return sorted(point.step for each in scored for point in each.Scalars("eval/badness"))


@pytest.fixture(scope="module")
def steady(cluster, tmp_path_factory):
    """Gives a kind's undisturbed job, on one worker, and what its script knew at the end."""

    @functools.cache
    def run(kind):
        folder = tmp_path_factory.mktemp(kind)
        job = cluster.train(probe(kind, folder))
        (known,) = reports(folder)
        assert (known["steps"], known["best"]) == (8, "checkpoint-2")
        return job, known

    return run


def assert_as_steady(cluster, job, folder, steady):
    whole, known = steady
    assert job["same_bits"]
    assert digest(job) == digest(whole)
    assert cluster.values(job["id"]) == cluster.values(whole["id"])
    assert reports(folder)
    assert all(each == known for each in reports(folder))
    folders = sorted(each.name for each in (folder / "out").glob("checkpoint-*"))
    assert folders == ["checkpoint-2", "checkpoint-8"]


@pytest.mark.parametrize("place", long_except(["save", "evaluation", "pass"], "save"))
def test_the_main_worker_may_die_anywhere(cluster, steady, tmp_path, place):
    kind = "dpo" if place == "pass" else "sft"
    (tmp_path / f"{place}.armed").touch()
    job = cluster.train(probe(kind, tmp_path) | {"workers": "2:3"})
    assert (tmp_path / f"{place}.fired").exists()
    assert len(reports(tmp_path)) > 1
    assert_as_steady(cluster, job, tmp_path, steady(kind))
    # The last is of the evaluation after training.
    assert evaluated_steps(tmp_path / "out/runs") == [2, 4, 5, 6, 8, 8]


def test_a_replay_leaves_the_trainers_folders_alone(cluster, steady, tmp_path):
    job, _ = steady("sft")
    out = Path(job["spec"]["command"][-1]) / "out"

    def saved():
        return {file: file.stat().st_mtime_ns for file in out.glob("checkpoint-*/*")}

    before = saved()
    report = cluster.json("replay", job["id"], "--step", 8, "--keep", tmp_path)
    assert report["checkpoint"]["digest"] == digest(job)
    assert saved() == before != {}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_new_workers_get_the_state_of_the_trainer_and_its_callbacks(
    cluster, steady, tmp_path, kind
):
    gates = Gates(tmp_path / "gates", 5)
    job = cluster.submit(gates.wrap(probe(kind, tmp_path)))
    with gates.at(cluster, job, 5):
        pausing = cluster.popen("pause", job)
        cluster.await_event(job, "saving to pause")
    pausing.communicate(timeout=120)
    paused = cluster.status(job)
    assert paused["state"] == "JOB_STATE_PAUSED"
    assert 5 <= paused["latest_checkpoint"]["step"] < 8
    assert_as_steady(cluster, cluster.resume(paused, 2), tmp_path, steady(kind))


@pytest.mark.long
def test_trl_accepts_a_worker_that_sees_several_gpus(cluster, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch, trl, ballast.huggingface\n"
        f"sys.path.append({str(SUPPORT.parent)!r})\n"
        "from support import huggingface as hf\n"
        "with ballast._torch_setup.replacing(torch.cuda, 'device_count', lambda: 4):\n"
        f"    args = trl.SFTConfig({str(tmp_path)!r}, 2, 1, bf16=False, save_strategy='no')\n"
        "assert args._n_gpu == 4\n"
        "parts = {'train_dataset': hf.completions(12), 'processing_class': hf.tokenizer()}\n"
        "trainer = trl.SFTTrainer(hf.llama(), args, **parts)\n"
        "ballast.huggingface.train(trainer)\n"
    )
    assert cluster.train(hf.job(tmp_path, tmp_path / "train.py"))["step"] == 2


@pytest.mark.long
def test_a_finished_job_that_is_extended_goes_on_at_the_new_schedules_rate(cluster, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, trl, ballast.huggingface\n"
        f"sys.path.append({str(SUPPORT.parent)!r})\n"
        "from support import huggingface as hf\n"
        f"args = trl.SFTConfig({str(tmp_path)!r}, 2, max_steps=2, learning_rate=0.1, bf16=False)\n"
        "parts = {'train_dataset': hf.completions(12), 'processing_class': hf.tokenizer()}\n"
        "ballast.huggingface.train(trl.SFTTrainer(hf.llama(), args, **parts))\n"
    )
    short = cluster.train(hf.job(tmp_path, tmp_path / "train.py"))
    cluster.resume(short, 1, "training.steps=4")
    rates = [values["lr"] for _, values in cluster.values(short["id"])]
    assert rates == pytest.approx([0.1, 0.05, 0.05, 0.025])
