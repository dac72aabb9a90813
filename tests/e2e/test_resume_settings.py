"""A setting that a script has changed since its last run is applied, refused, or named."""

import math

import pytest
from support.scripts import tiny_script

STEPS_IN_AN_EPOCH = 4


def cosine(folder, epochs, t_max, interval="epoch"):
    return tiny_script(
        folder,
        epochs=epochs,
        scheduler=f"lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, {t_max})",
        scheduler_interval=repr(interval),
    )


def rates(cluster, job):
    return [values["lr"] for _, values in cluster.values(job["id"])]


@pytest.mark.parametrize(("interval", "steps"), [("epoch", STEPS_IN_AN_EPOCH), ("step", 1)])
def test_an_extended_run_follows_its_new_schedule(cluster, tmp_path, interval, steps):
    ticks = STEPS_IN_AN_EPOCH // steps
    job = cluster.train(cosine(tmp_path, 3, 3 * ticks, interval))
    assert cluster.events(job["id"], "WARNING") == []
    cosine(tmp_path, 6, 6 * ticks, interval)
    job = cluster.resume(job, 2)
    assert job["step"] == 24
    assert rates(cluster, job)[12:] == pytest.approx(
        [0.125 * (1 + math.cos(math.pi * (step // steps) / (6 * ticks))) for step in range(12, 24)]
    )
    assert "training.epochs changed from 3 to 6" in cluster.events(job["id"])
    assert any("T_max of the scheduler changed" in each for each in job["same_bits_ended_by"])


def test_a_run_that_outlasts_its_schedule_is_warned_of(cluster, tmp_path):
    job = cluster.resume(cluster.train(cosine(tmp_path, 3, 3)), 1, "training.epochs=6")
    (warning,) = cluster.events(job["id"], "WARNING")
    assert warning.startswith("at step 13 of 24, the scheduler has reached its T_max of 3")
    assert any("win over the program's" in each for each in cluster.events(job["id"], "NOTE"))


def test_a_change_that_the_state_cannot_follow_is_refused(cluster, tmp_path):
    job = cluster.train(tiny_script(tmp_path, steps=1))
    tiny_script(tmp_path, steps=2, ema_decay=0.5)
    cluster.cli("resume", job["id"])
    assert "ema_decay: cannot be turned on" in cluster.cli("wait", job["id"], status=1).stderr
