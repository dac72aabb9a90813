"""The examples that own their loop, and the page that ports a script to one."""

import functools
import re
import runpy
import sys

import pytest
import torch
from support import loop_examples, plain_ballast
from support.cluster import digest
from support.scripts import EXAMPLES, kill_and_resize

import ballast

AFTER_UNFREEZING = loop_examples.UNFREEZE_AT + 2


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))


@pytest.fixture(scope="module")
def steady(cluster):
    """Gives an example's undisturbed job, on one worker."""
    kept = {"keep_every_steps": AFTER_UNFREEZING}
    return functools.cache(lambda name: cluster.train(loop_examples.job(name, checkpoint=kept)))


@pytest.mark.parametrize("name", loop_examples.WORDS)
def test_an_example_ends_on_one_digest_however_it_is_disturbed(cluster, steady, tmp_path, name):
    disturbed = kill_and_resize(cluster, loop_examples.job(name), tmp_path / "gates")
    assert digest(disturbed) == digest(steady(name))
    assert cluster.values(disturbed["id"]) == cluster.values(steady(name)["id"])


def test_the_fine_tune_stays_unfrozen_when_it_is_resumed_on_other_workers(
    cluster, steady, tmp_path
):
    whole = steady("finetune")
    saved = cluster.json("checkpoint", "list", whole["id"])["checkpoints"]
    (uri,) = (each["uri"] for each in saved if each["step"] == AFTER_UNFREEZING)
    cluster.cli("checkpoint", "export", uri, tmp_path / "out.pt", "--with-optimizer")
    assert len(torch.load(tmp_path / "out.pt")["optimizer"]["param_groups"]) == 2

    job = cluster.cli("resume", "--from", uri, "--workers", 2).stdout.strip()
    assert digest(cluster.wait(job)) == digest(whole)
    first = cluster.points(job)[0]
    assert (first["step"], first["workers"]) == (AFTER_UNFREEZING + 1, 2)


@pytest.mark.parametrize("name", loop_examples.WORDS)
def test_in_float64_an_example_equals_plain_pytorch_on_the_whole_batch(name):
    # Muon works in bfloat16, but inputs that differ by 1e-16 round to the same values there.
    ours = loop_examples.run_here(name, ballast, replicas=3, precision="float64", shuffle=False)
    theirs = loop_examples.run_here(name, plain_ballast)
    assert len(ours["losses"]) >= loop_examples.SIZE["steps"]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


def test_the_porting_page_has_the_diff_between_the_two_scripts():
    page = (EXAMPLES.parent / "docs/porting.md").read_text()
    lines = re.search(r"```diff\n(.*?)```", page, re.DOTALL)[1].splitlines()
    for script, other_side in [("ddp.py", "+"), ("ported.py", "-")]:
        side = [line[1:] for line in lines if not line.startswith(other_side)]
        assert side == (EXAMPLES / script).read_text().splitlines()
    signs = [line[:1] for line in lines]
    assert signs.count("-") > signs.count("+")


def test_the_ported_script_learns(monkeypatch, capsys):
    script = str(EXAMPLES / "ported.py")
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(script, run_name="__main__")
    losses = [float(each) for each in re.findall(r"epoch \d+: loss (.*)", capsys.readouterr().out)]
    assert len(losses) == 20
    assert sum(losses[-5:]) < sum(losses[:5])
