"""Every command of the README and of the first-run page, from the wheel and with nothing else."""

import shutil

import pytest
from support.manual import commands, first_script, shell

# These are how the project is built, and how this test is run.
OF_A_CHECKOUT = ["./dev demo", "./dev test"]


@pytest.fixture
def follow(newest, wheel, tmp_path):
    newest.install("pip")
    newest.run("pip", "uninstall", "--yes", "ballast")
    shutil.copy(wheel, tmp_path)
    (tmp_path / "train.py").write_text(first_script())
    user = newest.cluster(tmp_path, PIP_NO_INDEX="1")

    def run(page):
        lines = [line for line in commands(page) if line not in OF_A_CHECKOUT]
        return {line: shell(user, line, int("pause_at_step" in line)).stdout for line in lines}

    yield run
    user.close()


def test_the_readme(follow):
    said = follow("README.md")
    assert said["ballast checkpoint diff one four"].startswith("same bits")
    assert "the same as the run's" in said["ballast replay four --step 100"]


def test_the_first_run(follow, newest, tmp_path):
    said = follow("docs/first-run.md")
    assert said["ballast checkpoint diff train moved"].startswith("same bits")
    assert "280/280" in said["ballast status moved"]
    assert said["ballast checkpoint list moved"].count("(best)") == 1
    code = f"""if True:
        import os, torch, ballast
        from torch import nn
        os.environ["BALLAST_HOME"] = "{tmp_path}/home"
        model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
        ballast.load(model, "moved@best")
        torch.testing.assert_close(torch.load("{tmp_path}/model.pt"), model.state_dict())"""
    newest.run("python", "-c", code)
