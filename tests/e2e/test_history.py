"""`ballast diff`, `replay` and `fork`."""

import math
import shutil

import pytest
from support.cluster import digest, probe
from support.scripts import SUPPORT, audit_probe, tiny_script

LR = "training.optimizer.lr=0.01"


@pytest.fixture(scope="module")
def parent(cluster):
    """It has 3 workers up to step 14 and 2 after, and keeps steps 10, 20 and 30."""
    policy = {"keep_every_steps": 10, "keep": 1}
    spec = probe("dropout=0.2", steps=30, workers=3, checkpoint=policy, eval_every_steps=4)
    job = cluster.json("wait", cluster.submit(spec | {"name": "p", "pause_at_step": 14}), status=1)
    job = cluster.resume(job, 2)
    assert [point["workers"] for point in cluster.points("p")] == [3] * 14 + [2] * 16
    assert [each["step"] for each in saved(cluster, "p")] == [10, 20, 30]
    return job


def saved(cluster, job):
    return cluster.json("checkpoint", "list", job)["checkpoints"]


def fork(cluster, job, step, *words):
    return cluster.wait(cluster.cli("fork", job, "--step", step, *words).stdout.strip())


def test_diff_finds_the_first_step_and_the_settings(cluster, parent):
    same = cluster.train(probe("dropout=0.2", steps=30))["id"]
    report = cluster.json("diff", "p", same)
    assert "first_step" not in report
    assert report["compared"] == {"first": 1, "last": 30}
    assert "workers.max changed from 2 to 1" in report["settings"]

    other = cluster.train(probe("dropout=0.2", steps=30, seed=2))["id"]
    report = cluster.json("diff", same, other, status=1)
    assert (report["first_step"], report["difference"]) == (1, "it began with other parameters")
    assert report["settings"] == ["training.seed changed from 1 to 2"]
    assert "part at step 1" in cluster.cli("diff", same, other, status=1).stdout


@pytest.mark.parametrize("step", [17, 29])
def test_diff_sees_an_update_that_no_metric_shows(cluster, parent, step):
    changed = fork(cluster, "p", step, "--set", "training.optimizer.weight_decay=1e-3")
    assert cluster.json("diff", "p", changed["id"], status=1)["first_step"] == step + 1


def test_diff_sees_one_bit(cluster, tmp_path):
    flip = "context().step == 3 and context().model.weight.data.view(torch.int32).bitwise_xor_(n)"
    spec = tiny_script(tmp_path, "n = int(sys.argv[1])", on_step=f"lambda: {flip}", steps=6)
    jobs = [cluster.train(spec | {"command": [*spec["command"], n]})["id"] for n in "01"]
    assert cluster.json("diff", *jobs, status=1)["first_step"] == 3


@pytest.mark.parametrize("step", [0, 7, 17, 20, 30])
def test_a_fork_with_nothing_changed_ends_on_its_parents_digest(cluster, parent, step):
    job = fork(cluster, "p", step, "--workers", 1)
    assert digest(job) == digest(parent)
    assert job["same_bits"]
    assert (job["name"], job["parent"]["job_id"]) == (f"p-at-{step}", parent["id"])
    assert f"{parent['id']} at step {step}" in cluster.cli("status", job["id"]).stdout


@pytest.mark.parametrize("step", [7, 16, 20])
def test_a_fork_changes_its_settings_at_its_step(cluster, parent, step):
    job = fork(cluster, "p", step, "--set", LR, "--name", "slower")
    spec = probe("dropout=0.2", steps=step)
    assert digest(job) == digest(cluster.resume(cluster.train(spec), 1, "training.steps=30", LR))
    assert job["same_bits_ended_by"] == ["training.optimizer.lr changed from 0.05 to 0.01"]
    report = cluster.json("diff", "p", job["id"], status=1)
    assert (report["first_step"], report["difference"]) == (step + 1, "lr is 0.05 and 0.01")
    assert [each["step"] for each in saved(cluster, "p")] == [10, 20, 30]


def test_each_step_has_the_settings_of_its_own_time(cluster):
    first = cluster.train(probe(steps=8, checkpoint={"keep_every_steps": 4}))
    second = cluster.resume(first, 1, "training.steps=12", LR)
    job = cluster.resume(first, 1, "training.steps=16", "training.optimizer.lr=0.002")["id"]
    for step in (7, 11, 15):
        assert cluster.json("replay", job, "--step", step)["steps_matched"] == 3
    assert digest(fork(cluster, job, 6)) == digest(first)
    assert digest(fork(cluster, job, 9)) == digest(second)
    assert "changed after step 8, 12" in cluster.cli("fork", job, "--step", 2, status=1).stderr


def test_steps_from_before_a_cut_into_more_replicas_keep_the_old_ones(cluster):
    first = cluster.train(probe(steps=6, replicas=2, checkpoint={"keep_every_steps": 3}))
    job = cluster.resume(first, 3, "training.steps=9")["id"]
    for step, replicas in [(6, 2), (9, 3)]:
        assert len(cluster.json("replay", job, "--step", step)["replicas"]) == replicas


@pytest.mark.parametrize("step", [10, 12])
def test_a_forks_other_environment_is_recorded(cluster, parent, step):
    assert fork(cluster, "p", step, "--set", "env.X=1")["same_bits_ended_by"] == ["env changed"]


def test_a_fork_that_still_follows_its_parent_takes_no_further_settings(cluster, parent):
    job = cluster.cli("fork", "p", "--step", 7, "--set", LR, "--set", "pause_at_step=5").stdout
    assert cluster.json("wait", job.strip(), status=1)["step"] == 5
    done = cluster.cli("resume", job.strip(), "--set", "training.steps=20", status=1)
    assert "its parent's settings up to step 7" in done.stderr
    assert cluster.resume({"id": job.strip()}, 1)["metrics"]["lr"] == 0.01


def test_a_fork_with_other_code_can_be_replayed(cluster, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    spec = probe(checkpoint={"keep_every_steps": 4}, spec={"workdir": str(tmp_path / "a")})
    job = fork(cluster, cluster.train(spec)["id"], 4, "--workdir", tmp_path / "b")
    viewer = cluster.using(cluster.new_token("reader", "--role", "viewer"))
    assert viewer.json("replay", job["id"], "--step", 6)["steps_matched"] == 2


def test_a_fork_that_cannot_follow_its_parent_says_so(cluster, faults):
    faults.clear()
    faults.set("loss.wrong")
    job = cluster.train(probe(faults.option))
    faults.clear("loss.wrong")
    (reason,) = fork(cluster, job["id"], 5)["same_bits_ended_by"]
    assert "reached step 5 with other bits than its parent" in reason
    done = cluster.cli("replay", job["id"], "--step", 5, status=1)
    assert "differ from the run's at step 1: loss is" in done.stdout
    assert "a device computed wrongly" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["fork", "p", "--step", 31], 1, "has got only to step 30"),
        (["fork", "p", "--step", 17, "--set", "training.ema_decay=0.9"], 1, "cannot be turned on"),
        (["fork", "p", "--step", 17, "--set", "training.steps=16"], 1, "already at step 17"),
        (["fork", "p", "--step", 17, "--set", "nonsense=1"], 2, "nonsense"),
        (["fork", "p"], 2, "--step is required"),
        (["replay", "p", "--step", 0], 2, "--step"),
        (["replay", "p", "--step", 32], 1, "has got only to step 30"),
        (["replay", "p", "--step", 3, "--", "true"], 1, "ended before it joined"),
        (["diff", "p", "nobody"], 1, "nobody"),
    ],
)
def test_what_cannot_be_done_is_refused(cluster, parent, words, status, text):
    before = len(cluster.json("list", "--all")["jobs"])
    assert text in cluster.cli(*words, status=status).stderr
    assert len(cluster.json("list", "--all")["jobs"]) == before


def test_a_replay_matches_the_run_across_a_resize_and_can_keep_its_state(cluster, parent, tmp_path):
    report = cluster.json("replay", "p", "--step", 20, "--keep", tmp_path)
    assert (report["step"], report["steps_matched"]) == (20, 10)
    assert report["checkpoint"]["digest"] == saved(cluster, "p")[1]["digest"]
    cluster.cli("checkpoint", "verify", report["checkpoint"]["uri"])

    # The probe's metric `id` is the mean of a step's indices.
    values = dict(cluster.values("p"))[20]
    replicas = report["replicas"]
    assert [each["replica"] for each in replicas] == [0, 1, 2, 3]
    assert sum(sum(each["samples"]) for each in replicas) / 16 == values["id"]
    assert sum(each["loss"] for each in replicas) / 4 == pytest.approx(values["loss"])
    norms = [each["norm"] for each in report["gradients"]]
    assert norms == sorted(norms, reverse=True)
    assert math.hypot(*norms) == pytest.approx(values["grad_norm"])


def test_a_replay_shows_the_sample_behind_a_nan_and_runs_under_pdb(cluster, tmp_path):
    shutil.copy(SUPPORT / "audit_probe.py", tmp_path / "train.py")
    spec = audit_probe(workers=2, shuffle=False, steps=6, checkpoint={"keep_every_steps": 2})
    command = ["python", "train.py", "--nan=73"]
    job = cluster.train(spec | {"command": command, "workdir": str(tmp_path)})["id"]
    lines = (tmp_path / "train.py").read_text().splitlines()
    (tmp_path / "train.py").unlink()

    shown = cluster.cli("replay", job, "--step", 5).stdout
    assert "the same as the run's in 1 step" in shown
    assert [row.split()[1:] for row in shown.splitlines() if "nan " in row] == [
        ["2", "nan", "72", "73", "74", "75"]
    ]

    # Its replicas share BatchNorm, so the breakpoint is on a thread that pdb did not start.
    line = 1 + next(i for i, text in enumerate(lines) if "F.mse_loss" in text)
    words = ["replay", job, "--step", 6, "--", "python", "-m", "pdb", *command[1:]]
    script = f"tbreak {line}, targets.isnan().any()\ncontinue\np 'at', step.number\ncontinue\n"
    (tmp_path / "typed").write_text(script)
    with (tmp_path / "typed").open() as typed:
        debugged = cluster.popen(*words, stdin=typed)
        out, _ = debugged.communicate(timeout=120)
    assert debugged.returncode == 0
    assert "('at', 4)" in out
    assert "the same as the run's in 2 steps" in out
    assert "the rest of the program" not in out


def test_a_replay_names_the_samples_that_the_programs_own_sampler_chose(cluster, tmp_path):
    spec = tiny_script(tmp_path, batches="lambda step, seed: [7 - step, step]", steps=3)
    report = cluster.json("replay", cluster.train(spec)["id"], "--step", 3)
    assert [each["samples"] for each in report["replicas"]] == [[5], [2]]
