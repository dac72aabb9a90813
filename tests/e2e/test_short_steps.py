"""Epochs that end with a short step, as the frameworks' do, and what else those are given."""

import copy

import pytest
import torch
from support.cluster import digest
from support.scripts import kill_and_resize, script, tiny_script
from torch import nn

import ballast
from ballast._framework import FrameworkRun

DATA = torch.randn(26, 3, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))


def network():
    layers = [nn.Conv1d(3, 8, 1), nn.BatchNorm1d(8), nn.Tanh(), nn.Flatten(), nn.Linear(32, 2)]
    return nn.Sequential(*layers).double()


def contrast(features):
    return (features @ features.T).logsumexp(1).mean()


@pytest.mark.parametrize("gathers", [False, True])
def test_padding_has_no_part_in_the_loss_batch_norm_or_a_gather(gathers):
    run = FrameworkRun("test", {"replica_batch": 3, "epochs": 2}, {"replicas": 4})
    model = network()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, optimizer=optimizer)
    losses, seen = [], []

    def loss_of(batch):
        out = model(batch)
        loss = contrast(ballast.gather(out)) if gathers else out.square().mean()
        # Padding is the first sample. Whatever it gives must be dropped.
        return loss * (torch.nan if batch.equal(DATA[:1]) else 1), batch

    for step in run.train_steps(DATA, None, shuffle=False):
        result = run.backward(step, loss_of)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(result.loss)
        seen.append((step.epoch, step.index, step.samples, step.ends_epoch, len(result.outputs)))
        assert torch.cat(result.outputs).equal(DATA.split(12)[step.index])
    one_epoch = [(0, 12, False, 4), (1, 12, False, 4), (2, 2, True, 2)]
    assert seen == [(epoch, *each) for epoch in (0, 1) for each in one_epoch]

    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for batch, ours in zip(DATA.split(12) * 2, losses, strict=True):
        loss = contrast(plain(batch)) if gathers else plain(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert ours == pytest.approx(loss.item(), abs=1e-12)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("group", [1, 2])
def test_a_batch_norm_group_that_is_all_padding_changes_nothing(group):
    run = FrameworkRun(
        "test", {"replica_batch": 1, "epochs": 1}, {"replicas": 4, "batch_norm_group": group}
    )
    model = network()
    plain = copy.deepcopy(model)
    run.track(model=model)
    for step in run.train_steps(DATA[:1], None):
        run.backward(step, lambda batch: (model(batch).square().mean(), None))
        assert not step.skipped
    plain(DATA[:1]).square().mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-12)


def test_an_epoch_may_take_a_part_of_the_data_and_a_run_a_part_of_an_epoch():
    own = {"replica_batch": 4, "accumulation": 2, "epochs": 2.5}
    run = FrameworkRun("test", own, {"replicas": 2})
    model = nn.Linear(1, 1)
    run.track(model=model)
    epochs = [[], [], []]
    for step in run.train_steps(torch.arange(100.0)[:, None], None, epoch_samples=20):
        outputs = run.backward(step, lambda batch: (model(batch).mean(), batch)).outputs
        epochs[step.epoch] += torch.cat(outputs).flatten().tolist()
        sizes = run.evaluate(range(12), None, 5, len)
    assert run.total_steps == 8
    assert [len(set(each)) for each in epochs] == [20, 20, 16]
    assert set(epochs[0]) != set(epochs[1])
    assert sizes == [5, 5, 2]


def test_the_specs_batch_wins_in_either_form(cluster, tmp_path):
    spec = tiny_script(tmp_path, steps=1)
    job = cluster.train(spec | {"training": {"replica_batch": 2, "replicas": 3}})
    assert job["training"]["global_batch"] == 6
    both = cluster.write(spec | {"training": {"replica_batch": 2, "global_batch": 4}})
    assert "together with replica_batch" in cluster.cli("submit", both, status=1).stderr


def test_short_steps_outputs_and_the_main_workers_value_survive_faults(cluster, tmp_path):
    text = """
        from ballast._framework import FrameworkRun

        run = FrameworkRun("test", {"replica_batch": 2, "epochs": 4, "seed": 1}, {})
        model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        seen = []
        run.track(model=model, optimizer=optimizer, seen=seen)
        for step in run.train_steps(torch.arange(8.0)[:, None], None):
            seen += run.backward(step, lambda x: (model(x).square().mean(), x)).outputs
            optimizer.step()
            optimizer.zero_grad()
            assert run.from_main(run.is_main) is True
        assert sorted(torch.cat(seen).flatten().tolist()) == sorted([*range(8)] * 4)
    """
    spec = script(tmp_path, text) | {"training": {"replicas": 3, "seed": 2}}
    steady = cluster.train(spec)
    assert (steady["step"], steady["training"]["global_batch"]) == (8, 6)
    assert "win over the trainer's: seed is 2, not 1" in cluster.events(steady["id"], "WARNING")[0]
    assert digest(kill_and_resize(cluster, spec, tmp_path / "gates")) == digest(steady)
