"""A loop of the user's own in a cluster: how it ends, and workers whose loops differ."""

import pytest
import torch
from support import zoo
from support.scripts import loop_probe, script
from torch import nn

import ballast

PROGRAM = """
    run = ballast.init(global_batch=4, replicas=2, loader_workers={loaders})
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    {before}
    run.track(model=model, optimizer=optimizer)
    first = os.environ["BALLAST_WORKER_ID"] == "0"
    fn = lambda batch: model(batch).mean()
    for step in {steps}:
        step.backward(fn)
        optimizer.step()
        optimizer.zero_grad()
        {body}
    {after}
"""


def program(folder, body="", before="", after="", steps="run.steps(torch.ones(8, 1))", loaders=0):
    text = PROGRAM.format(body=body, before=before, after=after, steps=steps, loaders=loaders)
    return script(folder, text) | {"workers": 2, "max_restarts": 0, "training": {"steps": 6}}


def test_break_on_one_worker_finishes_the_job_for_all(cluster, tmp_path):
    spec = program(
        tmp_path,
        "if step.number == 2 and not first: break",
        before="was_main = run.is_main",
        after="print('after', run.total_steps, was_main, run.is_main)",
    )
    job = cluster.train(spec)
    assert job["step"] == job["total_steps"] == job["latest_checkpoint"]["step"] == 3
    assert cluster.events(job["id"], "FAILURE") == []
    log = cluster.cli("logs", job["id"]).stdout
    assert log.count("after 3 True True") == log.count("after 3 False False") == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "if first: step.backward(fn)",
            "rank 0 was in call 2 of step 1, to backward, while rank 1 had made its last call",
        ),
        ("if first: run.predict([1], int)", "to predict over 1 samples, while"),
        ("model.bias.requires_grad_(first)", "differ in which parameters are frozen"),
    ],
    ids=["backward", "predict", "frozen"],
)
def test_loops_that_differ_are_named(cluster, tmp_path, body, message):
    assert message in cluster.fail(program(tmp_path, body))["message"]


def test_an_exception_is_no_break_and_shows_its_traceback(cluster, tmp_path):
    job = cluster.fail(program(tmp_path, "1 // (2 - step.number)"))
    assert "1 // (2 - step.number)" in cluster.cli("status", job["id"]).stdout
    assert "ZeroDivisionError" in job["message"]
    assert "latest_checkpoint" not in job


def test_a_script_that_ends_inside_its_loop_is_told_what_to_do(cluster, tmp_path):
    spec = program(tmp_path, "break", steps="(held := iter(run.steps(torch.ones(8, 1))))")
    assert "call run.finish()" in cluster.fail(spec)["message"]


def test_the_best_checkpoint_follows_what_one_worker_logs_now_and_then(cluster, tmp_path):
    rows = "class Rows(list): pass"
    body = """if step.number % 2:
            outputs = run.predict(Rows(torch.arange(21.0)), lambda batch: batch)
            assert torch.cat(outputs).tolist() == list(range(21))
            first or step.log(accuracy=[0, 0.2, 0, 0.9, 0, 0.5][step.number])"""
    policy = {"keep": 1, "every_steps": 1, "keep_best": {"metric": "accuracy"}}
    job = cluster.train(program(tmp_path, body, before=rows, loaders=2) | {"checkpoint": policy})
    logged = {
        step: each["accuracy"] for step, each in cluster.values(job["id"]) if "accuracy" in each
    }
    assert logged == {2: 0.2, 4: 0.9, 6: 0.5}
    kept = cluster.json("checkpoint", "list", job["id"])["checkpoints"]
    assert [each["step"] for each in kept] == [4, 6]
    assert cluster.events(job["id"], "WARNING") == []


def test_a_changed_scheduler_goes_on_from_where_it_would_be(cluster, tmp_path):
    def write(gamma):
        before = (
            f"scheduler = lr_scheduler.ExponentialLR(optimizer, {gamma}); run.track(s=scheduler)"
        )
        return program(tmp_path, "scheduler.step()", before) | {"workers": 1}

    job = cluster.train(write(0.9))
    write(0.5)
    job = cluster.resume(job, 1, "training.steps=7")
    assert job["metrics"]["lr"] == 0.25 * 0.5**6
    assert any("gamma of the scheduler changed" in each for each in job["same_bits_ended_by"])


def test_each_module_and_optimizer_is_exported_by_its_name(cluster, tmp_path):
    job = cluster.train(loop_probe(steps=3))
    uri, out = job["latest_checkpoint"]["uri"], tmp_path / "out.pt"
    cluster.cli("checkpoint", "export", uri, out, "--key", "critic", "--with-optimizer")
    exported, critic = torch.load(out), zoo.head(nn.BatchNorm1d(8))
    ballast.load(critic, uri, key="critic")
    torch.testing.assert_close(critic.state_dict(), exported["model"], rtol=0, atol=0)
    torch.optim.SGD(critic.parameters()).load_state_dict(exported["critics"])
    assert exported["critics_scheduler"]["last_epoch"] == 3
    assert len(exported["optimizer"]["param_groups"]) == 2
