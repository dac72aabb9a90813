"""Grids of jobs, and jobs side by side."""

import re

import pytest
from support.cluster import probe
from support.hostile import ESCAPE, hostile_job


@pytest.fixture(scope="module")
def sweep(cluster):
    spec = probe(steps=40, eval_every_steps=10, spec={"name": "s", "env": {"KEY": "secret"}})
    grid = ["--grid", "training.optimizer.lr=0.1, 0.001", "--grid", "env.KEY=a,b"]
    words = ["submit", cluster.write(spec), *grid, "--request-id", "once"]
    ids = cluster.cli(*words).stdout.split()
    assert [job["id"] for job in cluster.json(*words)["jobs"]] == ids
    assert cluster.cli("wait", "s-*").stdout.count("succeeded") == 4
    return ids


def test_a_grid_has_each_combination(cluster, sweep):
    jobs = [cluster.status(job) for job in sweep]
    assert [(j["name"], j["training"]["optimizer"]["lr"], j["spec"]["env"]) for j in jobs] == [
        (f"s-lr={lr}-KEY={key}", lr, {"KEY": key}) for lr in (0.1, 0.001) for key in "ab"
    ]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["training.seed"], "takes NAME=VALUE,VALUE"),
        (["training.seed=1,,2"], "takes NAME=VALUE,VALUE"),
        (["training.seed=1", "training.seed=2"], "given twice"),
        (["lrr=1,2"], "with no {lrr} in the command"),
        (["training.steps=5,0"], "must be at least 1"),
        ([f"env.A{i}=1,2" for i in range(40)], "limit of 256 jobs"),
    ],
)
def test_a_wrong_grid_submits_nothing(cluster, grid, message):
    before = len(cluster.json("list")["jobs"])
    words = [word for each in grid for word in ("--grid", each)]
    done = cluster.cli("submit", *words, "--", "python", "train.py", "{lr}", status=None)
    assert done.returncode != 0
    assert message in done.stderr
    assert len(cluster.json("list")["jobs"]) == before


def test_values_may_have_commas_in_brackets(cluster):
    words = ["--dry-run", "--grid", "b=[1,2],[3,4]", "--", "python", "t.py", "--b={b}"]
    assert re.findall(r'"(--b=.*)"', cluster.cli("submit", "--json", *words).stdout) == [
        "--b=[1,2]",
        "--b=[3,4]",
    ]


def test_a_comparison_has_what_differs_and_the_true_extremes(cluster, sweep):
    found = cluster.json("compare", "s-*", "--metric", "eval_loss")
    assert [job["id"] for job in found["jobs"]] == sweep
    assert {each["name"]: each["values"] for each in found["settings"]} == {
        "env.KEY": ["a", "b", "a", "b"],
        "training.optimizer.lr": ["0.1", "0.1", "0.001", "0.001"],
    }
    metrics = {each["name"]: each for each in found["metrics"]}
    assert metrics["loss"]["best"] == "BEST_LOWEST"
    for i, job in enumerate(sweep):
        values = cluster.values(job)
        losses = [(each["loss"], step) for step, each in values]
        summary = metrics["loss"]["values"][i]
        assert (summary["lowest"]["value"], summary["lowest"]["step"]) == min(losses)
        assert summary["last"] == losses[-1][0]
        curve = found["curves"][i]
        assert list(zip(curve["steps"], curve["values"], strict=True)) == [
            (step, each["eval_loss"]) for step, each in values if "eval_loss" in each
        ]
    assert len(cluster.client().compare(*sweep).curves[0].steps) == 40

    other = cluster.using(cluster.new_token("other"))
    assert "env.KEY" not in other.cli("compare", "s-*").stdout
    said = cluster.cli("compare", sweep[0], "--metric", "eval_los", status=1).stderr
    assert "none of these jobs has eval_los. They have" in said


def test_the_chart_puts_the_lower_curve_lower(cluster, sweep):
    chart = cluster.cli("compare", sweep[0], sweep[2]).stdout.partition("\nloss\n")[2]
    rows = [line.partition("|")[2].ljust(64) for line in chart.splitlines() if "|" in line]
    last = [cluster.status(job)["metrics"]["loss"] for job in (sweep[0], sweep[2])]
    assert [row[-1] for row in rows if row[-1] != " "] == (
        ["B", "A"] if last[0] < last[1] else ["A", "B"]
    )
    assert chart.split()[-3:] == ["step", "0", "40"]


def test_jobs_are_listed_by_a_metric(cluster, sweep):
    cluster.submit(probe(workers=7, replicas=8, spec={"name": "s-waiting"}))

    def listed(*words):
        return [
            job["metrics"].get("eval_loss")
            for job in cluster.json("list", "--name", "s-*", *words)["jobs"]
        ]

    losses = sorted(cluster.status(job)["metrics"]["eval_loss"] for job in sweep)
    assert listed("--sort", "eval_loss") == [*losses, None]
    assert listed("--sort", "eval_loss", "--reverse", "--limit", 3) == losses[::-1][:3]
    done = cluster.cli("list", "--metric", "eval_loss,eval_los")
    assert done.stdout.split()[6:9] == ["LOSS", "eval_loss", "eval_los"]
    assert "Did you mean eval_loss?" in done.stderr
    cluster.cli("cancel", "s-waiting")
    assert "1 of 5 jobs did not succeed" in cluster.cli("wait", "s-*", status=1).stderr


def test_users_text_stays_text(cluster, sweep):
    job = cluster.train(hostile_job())["id"]
    said = cluster.cli("compare", job, sweep[0], "--metric", ESCAPE).stdout
    assert "\x1b" not in said
    assert r"\x1b]0;title" in said
