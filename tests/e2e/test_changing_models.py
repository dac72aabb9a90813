"""Models that change as they train give plain PyTorch's result, in fit and in an own loop."""

import pytest
import torch
from support import changing, zoo
from support.cluster import digest
from support.scripts import SUPPORT, tiny_script
from torch import nn

import ballast


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))


@pytest.mark.parametrize("way", changing.WAYS)
@pytest.mark.parametrize("case", changing.CASES)
def test_each_equals_plain_pytorch(way, case):
    expected, _ = changing.train_plainly([case], 5)
    zoo.assert_close(changing.WAYS[way]([case], steps=5, **changing.TRAINING), expected.eval())


@pytest.mark.parametrize("way", changing.WAYS)
def test_all_end_on_one_digest_through_a_resume_on_another_count(cluster, tmp_path, way):
    command = ["python", str(SUPPORT / "changing.py"), way, *changing.CASES]
    spec = {"command": command, "device": "cpu"}
    steady = cluster.train(spec | {"training": {"steps": 5}})
    job = cluster.train(spec | {"workers": 2, "training": {"steps": 2}})
    job = cluster.resume(job, 3, "training.steps=5")
    assert digest(job) == digest(steady)
    assert job["same_bits"]
    assert cluster.events(job["id"], "WARNING") == []

    expected, scores = changing.train_plainly(changing.CASES, 5)
    ours = [values["eval_loss"] for _, values in cluster.values(job["id"])]
    assert ours == pytest.approx(scores, abs=1e-9, rel=0)
    cluster.cli("checkpoint", "export", job["latest_checkpoint"]["uri"], tmp_path / "model.pt")
    zoo.assert_same_state(torch.load(tmp_path / "model.pt"), expected.state_dict())


def one_weight():
    model = nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.fill_(1)
    return model


@pytest.mark.parametrize(
    "optimizer", [{"kind": "sgd", "lr": 0.25}, lambda m: torch.optim.SGD(m.parameters(), 0.25)]
)
def test_a_weight_that_the_loss_unfreezes_is_trained(optimizer):
    result = ballast.fit(
        model=one_weight,
        data=torch.ones(2, 1),
        loss=lambda model, batch: model.requires_grad_(ballast.context().step >= 1)(batch).mean(),
        optimizer=optimizer,
        global_batch=2,
        replicas=2,
        steps=3,
    )
    assert result.model.weight.item() == 0.5


def test_the_jobs_optimizer_resumes_with_the_state_of_what_was_unfrozen(cluster, tmp_path):
    spec = tiny_script(
        tmp_path,
        model="lambda: nn.Linear(1, 1).requires_grad_(False)",
        on_step="lambda: context().step == 1 and context().model.weight.requires_grad_()",
        optimizer={"kind": "adam"},
    )
    job = cluster.resume(cluster.train(spec | {"training": {"steps": 2}}), 2, "training.steps=4")
    assert digest(job) == digest(cluster.train(spec | {"training": {"steps": 4}}))


def test_a_forward_pass_that_moves_a_teacher_is_shown_where_that_can_go():
    def loss(model, batch):
        model.teacher.lerp_(model.weight.detach(), 0.5)
        return model(batch).mean()

    with pytest.raises(ballast.PermanentError, match=r"teacher.*after `step.backward`.*`on_step`"):
        ballast.fit(
            model=changing.Teacher,
            data=changing.DATA,
            loss=loss,
            optimizer={"kind": "adam"},
            global_batch=2,
            steps=1,
        )
