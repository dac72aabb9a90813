"""A new learning rate or command for a job, and going on from a plain script's file."""

import itertools
import re

import pytest
import torch
from support.cluster import digest, probe
from support.elastic import elastic
from support.scripts import tiny_script
from torch import nn
from torch.optim import lr_scheduler

import ballast

SCHEDULERS = {
    "cosine": ("lambda o: lr_scheduler.CosineAnnealingLR(o, 8)", "step"),
    "plateau": ("lambda o: lr_scheduler.ReduceLROnPlateau(o, 'max', patience=0)", "eval"),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scaled_rate_under_a_scheduler_is_plain_pytorchs(cluster, tmp_path, kind):
    make, interval = SCHEDULERS[kind]
    arguments = {"scheduler": make, "scheduler_interval": repr(interval), "steps": 6}
    if interval == "eval":
        arguments |= {"eval_data": "torch.ones(2, 1)", "scheduler_metric": "'eval_loss'"}
        arguments |= {"eval_every_steps": 1}
    spec = tiny_script(tmp_path, **arguments) | {"pause_at_step": 3}
    job = cluster.json("wait", cluster.submit(spec), status=1)["id"]
    refusal = cluster.cli("resume", job, "--set", "training.optimizer.lr=0.1", status=1).stderr
    assert "training.lr_scale" in refusal
    cluster.cli("resume", job, "--lr-scale", "0.5", "--workers", 2)
    assert cluster.wait(job)["same_bits_ended_by"] == [
        "training.lr_scale changed from unset to 0.5"
    ]

    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.25)
    scheduler, rates = eval(make, {"lr_scheduler": lr_scheduler})(optimizer), []
    for step in range(6):
        rates.append(optimizer.param_groups[0]["lr"] * (0.5 if step >= 3 else 1))
        optimizer.step()
        scheduler.step(*[-1.0 - step] * (interval == "eval"))
    # The loss is the weight, and its gradient is 1.
    losses = [values["loss"] for _, values in cluster.values(job)]
    assert [a - b for a, b in itertools.pairwise(losses)] == pytest.approx(rates[:5], abs=1e-6)
    assert [values["lr"] for _, values in cluster.values(job)] == pytest.approx(rates)


def test_a_running_job_whose_change_is_refused_goes_on(cluster, faults):
    job = cluster.submit(elastic(faults.option, workers=1))
    cluster.await_training(job, 1)
    assert "above 0" in cluster.cli("resume", job, "--lr-scale", "0", status=1).stderr
    assert "asked to pause" not in cluster.events(job)
    words = ["--lr-scale", "0.1", "--set", "training.ema_decay=0.9"]
    assert "continues as it was" in cluster.cli("resume", job, *words, status=1).stderr
    assert "lr_scale" not in cluster.await_training(job, 1)["training"]


def test_a_new_command_is_recorded_and_a_finished_job_says_so(cluster):
    job = cluster.train(probe(steps=4))
    said = cluster.cli("resume", "--", job["id"]).stderr
    assert "finished at step 4, and its length has not changed" in said
    assert "--set training.steps=N" in said
    assert digest(cluster.wait(job["id"])) == digest(job)

    command = ["env", "A=1 2", "probe-worker"]
    words = ["--follow", "--set", "training.steps=6", "--", *command]
    assert "finished at" not in cluster.cli("resume", job["id"], *words).stderr
    final = cluster.status(job["id"])
    assert (final["spec"]["command"], final["step"]) == (command, 6)
    assert final["same_bits_ended_by"][0].startswith("command changed from")


DATA = torch.randn(12, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
BY_STEP = {
    lambda o: lr_scheduler.StepLR(o, 2, 0.5): False,
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=16, cycle_momentum=False): True,
    lambda o: lr_scheduler.LambdaLR(o, lambda epoch: (1 - epoch / 5) ** 0.9): False,
    lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(o, 0.9)]): False,
}


def parts(make_scheduler):
    torch.manual_seed(1)
    model = nn.Linear(2, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return model, optimizer, make_scheduler(optimizer)


def train_plainly(make_scheduler, by_step, epochs):
    model, optimizer, scheduler = parts(make_scheduler)
    for _ in range(epochs):
        for index, batch in enumerate(DATA.split(4)):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if by_step or index == 2:
                scheduler.step()
    return {"epoch": epochs, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}


def go_on(path, make_scheduler, by_step, ticks=0, **more):
    source = {"path": path, "continue_training": True, **more}
    run = ballast.init(
        global_batch=4, epochs=5, shuffle=False, precision="float64", init_from=source
    )
    model, optimizer, scheduler = parts(make_scheduler)
    for _ in range(ticks):
        scheduler.step()
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in run.steps(DATA):
        step.backward(lambda batch: model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if by_step or step.ends_epoch:
            scheduler.step()
    return model.state_dict()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    return tmp_path / "last.pt"


@pytest.mark.parametrize("case", BY_STEP.items(), ids=["step", "one cycle", "poly", "chained"])
def test_the_usual_file_says_which_number_to_give_and_then_goes_on(file, case):
    torch.save(train_plainly(*case, epochs=3), file)
    with pytest.raises(ballast.Error, match="init_from's `step`") as refusal:
        go_on(file, *case)
    assert re.findall(r"step (\d+) if", str(refusal.value)) == ["9", "12"]
    expected = train_plainly(*case, epochs=5)["state_dict"]
    torch.testing.assert_close(go_on(file, *case, step=9), expected, rtol=0, atol=1e-9)


def test_a_rate_that_fits_both_intervals_is_left_to_the_user(file):
    case = (lambda o: lr_scheduler.StepLR(o, 11, 0.5), True)
    torch.save(train_plainly(*case, epochs=3), file)
    with pytest.raises(ballast.Error, match="3 times if it steps with each epoch, or 9 times"):
        go_on(file, *case, step=9)
    expected = train_plainly(*case, epochs=5)["state_dict"]
    torch.testing.assert_close(go_on(file, *case, ticks=9, step=9), expected, rtol=0, atol=1e-9)
