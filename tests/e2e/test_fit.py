"""ballast.fit in a cluster."""

import pytest
from support import zoo
from support.cluster import digest, members, until
from support.scripts import Gates, fit_probe, kill_and_resize

import ballast


@pytest.fixture(scope="module")
def reference(cluster):
    return cluster.train(fit_probe(eval_every_steps=5, loader_workers=0))


def test_every_feature_at_once_on_three_workers_equals_plain_pytorch(cluster):
    job = cluster.train(
        fit_probe("everything", workers=3, steps=5, precision="float64", shuffle=False)
    )
    expected = zoo.make(*zoo.FEATURES).double()
    zoo.train_plainly(expected, zoo.rows(50), 16, 5, zoo.adam(expected))
    ours = zoo.make(*zoo.FEATURES).double()
    ballast.load(ours, job["latest_checkpoint"]["uri"])
    zoo.assert_close(ours, expected)
    assert cluster.cli("logs", job["id"]).stdout.count("finished at step 5") == 1


def test_a_kill_and_a_resize_change_no_bit(cluster, reference, tmp_path):
    job = kill_and_resize(cluster, fit_probe(eval_every_steps=5), tmp_path / "gates")
    assert digest(job) == digest(reference)
    assert cluster.values(job["id"]) == cluster.values(reference["id"])
    assert (job["metrics"]["eval_near_count"], job["metrics"]["eval_far_count"]) == (21, 1)


def test_a_joiner_is_sent_all_the_state_and_a_restore_reads_it(cluster, reference, tmp_path):
    gates = Gates(tmp_path / "gates", 3, 6)
    job = cluster.submit(gates.wrap(fit_probe(eval_every_steps=5)))
    with gates.at(cluster, job, 3):
        cluster.cli("resize", job, "1:2")
        until(lambda: len(members(cluster.status(job))) == 2, "the joiner")
    with gates.at(cluster, job, 6):
        pause = cluster.popen("pause", job)
        cluster.await_event(job, "saving to pause")
    assert pause.wait() == 0
    assert 6 < cluster.status(job)["step"] < 9  # Before the scheduler's second milestone.
    assert digest(cluster.resume({"id": job}, 3)) == digest(reference)
    assert [point["workers"] for point in cluster.points(job)][4::7] == [2, 3]


def test_one_worker_can_stop_them_all(cluster):
    job = cluster.train(fit_probe("stop=4", workers=2, checkpoint={"every_steps": 4}))
    assert job["step"] == job["total_steps"] == 4
    assert digest(job) == digest(cluster.train(fit_probe(steps=4)))


def test_a_changed_setting_is_applied_or_refused(cluster, reference):
    refusal = cluster.cli("resume", reference["id"], "--set", "training.optimizer.lr=1", status=1)
    assert "the program has an optimizer of its own" in refusal.stderr
    command = " ".join(fit_probe("eps=0.5")["command"])
    words = [
        "--from",
        reference["latest_checkpoint"]["uri"],
        "--follow",
        "--set",
        "training.steps=13",
    ]
    job = cluster.json("resume", *words, "--set", f"command={command}")
    assert "eps of optimizer group 0 changed from 1e-08 to 0.5" in job["same_bits_ended_by"]
    assert digest(job) != digest(cluster.json("resume", *words))


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("raise", ["ZeroDivisionError", "Traceback", "in noisy_loss", "return 1 // 0"]),
        ("bad-sample", ["KeyError: 'no such sample'", "in __getitem__"]),
    ],
)
def test_status_shows_the_python_traceback(cluster, option, expected):
    job = cluster.fail(fit_probe(option, spec={"max_restarts": 0}))
    shown = cluster.cli("status", job["id"]).stdout
    assert all(text in shown for text in expected), shown


def test_an_operator_with_no_deterministic_kernel_is_named(cluster):
    job = cluster.train(fit_probe("put", steps=1))
    assert job["same_bits_ended_by"] == ["the operator put_ has no deterministic kernel"]


def test_workers_whose_data_differs_are_found_out(cluster):
    job = cluster.train(fit_probe("own-data", steps=1, workers=2))
    assert "`data` gives other samples" in job["same_bits_ended_by"][0]
