"""What a job that goes wrong tells its user."""

import re

import pytest
import torch
from support.cluster import digest, probe
from support.scripts import script, tiny_script
from torch import nn

import ballast

BROKEN = """
    class Data:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index == 5:
                raise OSError("truncated image")
            return torch.ones(1)
"""


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    usual = {
        "model": lambda: nn.Linear(1, 1),
        "loss": lambda model, batch: model(batch).mean(),
        "optimizer": {"kind": "sgd", "lr": 0.1},
        "global_batch": 4,
        "replicas": 2,
        "shuffle": False,
        "steps": 3,
    }
    return lambda **arguments: ballast.fit(**usual | arguments)


def test_a_samples_traceback_is_printed_once_with_its_lines_and_is_tried_twice(cluster, tmp_path):
    spec = tiny_script(tmp_path, BROKEN, data="Data()", steps=4, shuffle=False, loader_workers=1)
    done = cluster.cli("run", cluster.write(spec | {"name": "bad", "workers": 2}), status=1)
    headline = "OSError: truncated image (in step 3, while reading dataset index 5)"
    assert done.stderr.splitlines()[-1].endswith(
        f"{headline} (gave up, because a retry failed in the same way)"
    )
    assert len(cluster.events("bad", "FAILURE")) == 2
    assert cluster.status("bad")["latest_checkpoint"]["step"] == 2
    for said in (
        done.stdout + done.stderr,
        cluster.cli("status", "bad").stdout,
        cluster.cli("events", "bad").stdout,
        cluster.cli("wait", "bad", status=1).stderr,
    ):
        assert headline in said
        assert said.count("Traceback") == 1
        assert re.search(r'in __getitem__\n.* raise OSError\("truncated image"\)\n', said)


def test_an_error_says_where_it_came_from_and_keeps_its_type(fit):
    class Picky(list):
        def __getitem__(self, index):
            return torch.ones(1 + (index == 7)) if index != 9 else {}["label"]

    def stream(replica, replicas):
        yield from torch.ones(3, 1)
        raise EOFError

    twelve = Picky(range(12))
    for arguments, kind, note in [
        ({"data": twelve}, RuntimeError, "in step 2, while collating dataset indices 6, 7"),
        (
            {"data": torch.utils.data.Subset(twelve, [0, 1, 9, 3])},
            KeyError,
            "in step 1, while reading dataset index 2 of the Subset, "
            "which is 9 of the whole dataset",
        ),
        (
            {"data": torch.ones(4, 1), "eval_data": torch.utils.data.Subset(twelve, [9])},
            KeyError,
            "in an evaluation after 3 steps, while reading dataset index 0 of the Subset, which "
            "is 9 of the whole dataset",
        ),
        (
            {"data": ballast.Stream(stream)},
            EOFError,
            "in step 1, while reading stream 0 after its first 0 samples",
        ),
    ]:
        with pytest.raises(kind) as raised:
            fit(**arguments)
        assert raised.value.__notes__ == [note]


@pytest.mark.parametrize("workers", [1, 2])
def test_status_has_skipped_steps_with_their_samples_and_warnings(cluster, tmp_path, workers):
    spec = tiny_script(
        tmp_path,
        "data = torch.ones(16, 1); data[[7, 10]] = torch.nan",
        data="data",
        eval_data="data[:2]",
        global_batch=4,
        steps=4,
        shuffle=False,
        checkpoint={"keep_best": "eval_val_loss"},
    )
    job = cluster.train(spec | {"workers": workers})
    assert (job["skipped_steps"], job["last_skipped_step"]) == (2, 3)
    said = cluster.cli("status", job["id"]).stdout
    assert re.search(r"skipped +2 steps, most recently step 3\n", said)
    skipped = "skipped step {}: the loss or a gradient is not finite. The loss came from {}"
    assert sorted(re.findall(r"^warning +(.*)", said, re.M)) == [
        "checkpoint.keep_best: the job has no metric eval_val_loss. It has eval_count, eval_loss, "
        "grad_norm, loss, lr",
        "in step 2, the batch has a NaN or an infinity from dataset index 7",
        "in step 3, the batch has a NaN or an infinity from dataset index 10",
        skipped.format(2, "dataset indices 6, 7"),
        skipped.format(3, "dataset indices 10, 11"),
    ]
    longer = cluster.resume(job, workers, "training.steps=5", "checkpoint.keep_best=eval_loss")
    assert (longer["warnings"], longer["skipped_steps"]) == ([], 2)


def test_a_gradient_that_is_not_finite_names_the_whole_step(fit, capfd):
    def loss(model, batch):
        return (model(batch) * batch).abs().sqrt().mean()

    fit(data=torch.tensor([0.0, *[1.0] * 7]).unsqueeze(1), loss=loss, steps=2)
    assert "The loss was finite. The step had dataset indices 0, 1, 2, 3" in capfd.readouterr().err


def test_a_mistyped_argument_is_quoted_and_launch_is_not_blamed(cluster):
    code = "import argparse; argparse.ArgumentParser('train').parse_args()"
    spec = {"command": ["python", "-c", code, "--lrr"], "workers": 2, "device": "cpu"}
    job = cluster.fail(spec)
    assert "train: error: unrecognized arguments: --lrr (gave up, because" in job["message"]
    assert "launch" not in job["message"]
    assert len(cluster.events(job["id"], "FAILURE")) == 2
    insisting = cluster.fail(spec | {"max_restarts": 2})
    assert insisting["message"].endswith("(gave up after 2 restarts)")
    for_torchrun = {"command": ["python", "-c", "import os; os.environ['LOCAL_RANK']"]}
    assert "set `launch: torchrun`" in cluster.fail(spec | for_torchrun)["message"]


def test_a_cpp_datasets_error_names_its_step_and_samples(cluster):
    job = cluster.fail(probe("bad-sample=21", shuffle=False))
    assert (
        "no such sample (in step 2, while loading dataset indices 20, 21, 22, 23)" in job["message"]
    )
    job = cluster.fail(probe("bad-sample=1000003"))
    assert re.search(r"\(in an evaluation, while loading dataset indices .*3\b", job["message"])


def test_a_programs_own_repeated_lines_are_all_shown(cluster):
    code = (
        "import traceback\n"
        "for _ in range(3):\n"
        "    print('error: 0.0')\n"
        "    try: 1 / 0\n"
        "    except Exception: traceback.print_exc()"
    )
    spec = {"command": ["python", "-c", code], "launch": "torchrun"}
    said = cluster.cli("run", cluster.write(spec)).stdout
    assert said.count("error: 0.0") == said.count("ZeroDivisionError") == 3


OWN_LOOP = """
    run = ballast.init(global_batch=2, replicas=2, steps=4, shuffle=False, loader_workers=0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 3)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    was_main = run.is_main
    for step in run.steps(Data()):
        step.backward(lambda batch: model(batch).mean())
        optimizer.step()
        scheduler.step()
    print("main:", was_main, run.is_main)
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_a_loop_with_a_bad_sample_saves_the_step_before_it(cluster, tmp_path, workers):
    spec = script(tmp_path, BROKEN + OWN_LOOP) | {"workers": workers}
    job = cluster.fail(spec)
    assert "in step 3, " in job["message"]
    assert job["latest_checkpoint"]["step"] == job["step"] == 2
    assert len(cluster.events(job["id"], "FAILURE")) == 2

    program = tmp_path / "train.py"
    program.write_text(program.read_text().replace("raise ", ""))
    cluster.cli("resume", job["id"])
    mended = cluster.wait(job["id"])
    assert digest(mended) == digest(cluster.train(spec))
    assert (
        "at step 4 of 4, the scheduler has reached its T_max of 3"
        in mended["warnings"][-1]["message"]
    )
    said = re.findall(r"\[(\d)\] main: (.*)", cluster.logs(job["id"]))
    assert sorted(said) == [("0", "True True"), ("1", "False False")][:workers]
