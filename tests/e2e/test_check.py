"""`ballast check`, on programs that each break the promise in an ordinary way."""

import json
import textwrap
from typing import NamedTuple

import pytest
from support import examples, idx, loop_examples
from support import huggingface as hf
from support.cluster import Cluster, probe
from support.marks import long_except
from support.scripts import EXAMPLES, script

PROGRAM = """
import random, numpy as np
{top}
run = ballast.init(global_batch=4, steps=1000, replicas=2)

class Data:
    def __len__(self):
        return 64
    def __getitem__(self, index):
        x = torch.tensor([index / 64, 1.0])
        {sample}
        return x

class Odd(nn.Module):
    calls = 0
    def forward(self, x):
        {layer}
        return x

model = nn.Sequential(first, Odd(), nn.Linear(2, 1)) if "first" in dir() else nn.Sequential(
    nn.Linear(2, 2), Odd(), nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
{before}

def compute(batch):
    loss = model(batch).square().mean()
    {loss}
    return loss

started = time.time()
for step in run.steps(Data()):
    step.backward(compute)
    {update}
    optimizer.step()
    optimizer.zero_grad()
open("finished", "w").close()
"""


class Case(NamedTuple):
    parts: dict[str, str]
    run: str
    first: str
    advice: str
    suspect: str | None = None


GENERATOR = "generator = torch.Generator().manual_seed(0)"
CASES = {
    "a model made before the seed": Case(
        {"top": "first = nn.Linear(2, 2)"},
        "again",
        "model/0.weight, before the first step",
        "after ballast.init",
    ),
    "an unseeded generator in the dataset": Case(
        {"sample": "x += np.random.default_rng().random()"},
        "again",
        "step 1, replica 0: the samples",
        "the dataset",
    ),
    "the clock in the loss": Case(
        {"loss": "loss = loss * (1 + time.time() % 1)"},
        "again",
        "step 1, replica 0: the loss",
        "the clock",
    ),
    "unseeded noise on a gradient": Case(
        {"before": "model[0].bias.register_hook(lambda g: g + random.SystemRandom().random())"},
        "again",
        "step 1, replica 0: the gradient of 0.bias",
        "backward hook",
    ),
    "a counter in a global": Case(
        {"before": "calls = [0]", "loss": "calls[0] += 1; loss = loss * calls[0]"},
        "several",
        "step 1, replica 1: the loss",
        "a global",
        "the global `calls`",
    ),
    "a running average in a global": Case(
        {
            "before": "mean = torch.ones(())",
            "loss": "mean.lerp_(loss.detach(), 0.1); loss = loss / mean.item()",
        },
        "several",
        "step 1, replica 1: the loss",
        "a global",
        "the global `mean`",
    ),
    "a generator of the model's own": Case(
        {"before": GENERATOR, "layer": "x = x * torch.rand(2, generator=generator)"},
        "several",
        "step 1, replica 1: the output of model.1 (Odd)",
        "that layer",
        "the global `generator`",
    ),
    "a generator of the dataset's own": Case(
        {"before": GENERATOR, "sample": "x += torch.rand(2, generator=generator)"},
        "several",
        "step 1, replica 1: the samples",
        "a generator or a counter of the dataset's own",
    ),
    "a change under is_main": Case(
        {"update": "run.is_main and model[2].bias.data.mul_(0.5)"},
        "several",
        "step 1: model/2.bias, after the update",
        "is_main",
    ),
    "an attribute that the forward pass updates": Case(
        {"layer": "self.calls += 1; x = x * self.calls"},
        "resumed",
        "step 3, replica 0: the output of model.1 (Odd)",
        "not tracked",
        "the attribute `model.1.calls`",
    ),
    "a loop variable that is not tracked": Case(
        {"before": "weight = 1.0", "loss": "loss = loss * weight", "update": "weight *= 0.9"},
        "resumed",
        "step 3, replica 0: the loss",
        "run.track",
        "the global `weight`",
    ),
    "a teacher that is not tracked": Case(
        {
            "before": "slow = nn.Linear(2, 1)",
            "update": "bias = model[2].bias.data; bias.copy_(slow.bias.data.lerp_(bias, 0.5))",
        },
        "resumed",
        "step 3: model/2.bias, after the update",
        "the update",
        "the global `slow`",
    ),
}


@pytest.fixture
def here(tmp_path):
    """No cluster is up."""
    return Cluster(tmp_path)


def program(folder, **parts):
    usual = dict.fromkeys(["top", "before", "sample", "layer", "loss", "update"], "pass")
    script(folder, textwrap.dedent(PROGRAM).format(**usual | parts))
    return ["--", "python", "train.py"]


def check(here, *words, status):
    return json.loads(here.cli("check", "--json", *words, status=status).stdout)


KEPT = ["a generator of the dataset's own", "an attribute that the forward pass updates"]


@pytest.mark.parametrize("name", long_except(CASES, *KEPT))
def test_it_names_the_cause(here, tmp_path, name):
    case = CASES[name]
    report = check(here, *program(tmp_path, **case.parts), status=1)
    assert not report["passed"]
    first = report["first_difference"]
    assert (first["run"], first["text"]) == (case.run, case.first)
    assert case.advice in report["advice"]
    if case.suspect:
        assert report["suspects"] == [case.suspect]


def test_a_good_program_passes_and_leaves_nothing(here, tmp_path):
    parts = {"sample": "x += torch.rand(2)", "layer": "self.calls += 1; x = x * random.random()"}
    shown = here.cli("check", *program(tmp_path, **parts)).stdout
    assert shown.count("same") == 3
    assert "keeps its bits in its first 4 steps" in shown
    assert [each.name for each in tmp_path.iterdir()] == ["train.py"]


def test_a_cpp_job_file_with_settings(here):
    spec = here.write(probe("dropout=0.5", spec={"priority": 3, "env": {"A": "b"}}))
    assert set(check(here, spec, status=0)["runs"].values()) == {"same"}
    report = check(here, spec, "--set", "training.reduction=fast", status=1)
    assert "reduction: fast" in report["problems"][0]
    report = check(
        here, spec, "--set", "training.replicas=1", "--set", "training.steps=2", status=0
    )
    assert report["runs"]["several"] == "not tried: the job has one replica"
    assert report["runs"]["resumed"] == "not tried: the job ends before it"


def test_a_program_that_takes_no_step_is_an_error(here):
    done = here.cli("check", here.write(probe("misuse=data-write")), status=1)
    assert "the forward pass changes the parameter out.bias" in done.stderr
    assert "no-such-program" in here.cli("check", "--", "no-such-program", status=1).stderr
    assert "give a job file" in here.cli("check", status=2).stderr


def example_words(name, folder):
    if name in examples.INPUTS:
        return examples.INPUTS[name](folder)[0]
    if name in hf.EXAMPLE_INPUTS:
        model = hf.save_model(folder / "model", attention_dropout=0.1)
        return [*hf.EXAMPLE_INPUTS[name](folder), f"--model={model}", "--batch=2"]
    return loop_examples.WORDS.get(name, [])


# The one is a plain script, and the other a module.
PYTHON_EXAMPLES = sorted({each.stem for each in EXAMPLES.glob("*.py")} - {"ddp", "shapes"})


@pytest.mark.parametrize("name", long_except(PYTHON_EXAMPLES, "simclr"))
def test_every_example_passes(tmp_path, name):
    here = Cluster(tmp_path, **hf.job(tmp_path)["env"])
    command = ["python", EXAMPLES / f"{name}.py", *example_words(name, tmp_path)]
    small = ["--set", "training.global_batch=8", "--set", "training.replicas=4"]
    assert set(check(here, *small, "--", *command, status=0)["runs"].values()) == {"same"}


def test_the_stock_job_passes(here, tmp_path):
    (tmp_path / "data").mkdir()
    idx.write(tmp_path / "data/fashion-mnist")
    assert check(here, EXAMPLES / "fashion.yaml", status=0)["passed"]
