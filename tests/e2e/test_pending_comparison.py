"""A large state is hashed beside the step after a save, and compared when that step has ended."""

import os
import signal
from pathlib import Path
from typing import Any

import pytest
from support.cluster import Cluster, digest, members, until
from support.scripts import Gates, tiny_script

PROGRAM = """
    def make():
        model = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
        model.bulk = nn.Parameter(torch.zeros(5 << 20), requires_grad=False)
        return model

    class Mark:
        value = torch.zeros(1)
        def state_dict(self): return dict(value=self.value)
        def load_state_dict(self, state): self.value.copy_(state["value"])

    def on_step(_):
        Mark.value.fill_(context().step)
        model = context().model
        model.bulk.data.add_(1)
        if (context().step, os.environ["BALLAST_WORKER_ID"]) == (2, "1"):
            {damage}
"""
# One for each chunk of `bulk`, and one for the rest.
FILES = 6
FLIP = "model.bulk.data.view(torch.int32)[-1] ^= 1"
# No fingerprint covers it, and the next step replaces it. So only the save has this damage.
MARK = "Mark.value.add_(1)"


def program(folder: Path, damage: str = "pass", **checkpoint: int) -> dict[str, Any]:
    """It saves after step 2. `damage` is what one worker does just before."""
    spec: dict[str, Any] = tiny_script(
        folder,
        PROGRAM.format(damage=damage),
        model="make",
        data="torch.arange(12.0)[:, None]",
        loss="lambda model, batch: model(batch).sin().mean()",
        optimizer="None",
        on_step="on_step",
        state="dict(mark=Mark())",
        global_batch=6,
        replicas=3,
    )
    training = {"steps": 5, "optimizer": {"kind": "sgd", "lr": 0.1}}
    policy = {"every_steps": 2, "keep": 9} | checkpoint
    return spec | {"workers": "1:2", "training": training, "checkpoint": policy}


def digests(cluster: Cluster, job: str) -> dict[int, str]:
    saved = cluster.json("checkpoint", "list", job)["checkpoints"]
    return {each["step"]: each["digest"] for each in saved}


def whole(cluster: Cluster, job: str) -> list[str]:
    return sorted(
        each.parent.name for each in (cluster.home / "checkpoints" / job).glob("*/manifest.json")
    )


def await_pending(cluster: Cluster, job: str) -> None:
    """At a gate after step 3: the save of step 2 has its files, and waits for the comparison."""
    folder = cluster.home / "checkpoints" / job / "step-000000002-g1"
    until(lambda: len(list(folder.glob("part-*"))) == FILES, "the files")
    assert whole(cluster, job) == []


@pytest.fixture(scope="module")
def expected(cluster: Cluster, tmp_path_factory: pytest.TempPathFactory) -> dict[int, str]:
    spec = program(tmp_path_factory.mktemp("alone"), keep_every_steps=1) | {"workers": 1}
    return digests(cluster, cluster.train(spec)["id"])


def assert_as_expected(cluster: Cluster, job: str, expected: dict[int, str]) -> set[int]:
    """Returns the steps that were saved."""
    final = cluster.wait(job)
    assert final["same_bits"]
    assert digest(final) == expected[5]
    saved = digests(cluster, job)
    assert saved.items() <= expected.items()
    return set(saved)


@pytest.mark.parametrize("every_steps", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_save_is_completed_once_the_states_have_agreed(
    cluster: Cluster, expected: dict[int, str], tmp_path: Path, every_steps: int
) -> None:
    gates = Gates(tmp_path / "gates", every_steps + 2)
    job = cluster.submit(gates.wrap(program(tmp_path, every_steps=every_steps)))
    with gates.at(cluster, job, every_steps + 2):
        until(lambda: every_steps in digests(cluster, job), "the first checkpoint")
    assert every_steps in assert_as_expected(cluster, job, expected)
    assert cluster.events(job, "WARNING") == []


@pytest.mark.parametrize(
    ("damage", "workers", "event"),
    [
        (FLIP, 3, "REPAIR"),
        (MARK, 2, None),
        pytest.param("model[1].running_mean.data.add_(1)", 2, "ROLLBACK", marks=pytest.mark.long),
        pytest.param("model[0].bias.data[0] = torch.nan", 2, "ROLLBACK", marks=pytest.mark.long),
    ],
)
def test_a_state_that_differs_is_never_completed(
    cluster: Cluster,
    expected: dict[int, str],
    tmp_path: Path,
    damage: str,
    workers: int,
    event: str | None,
) -> None:
    job = cluster.submit(program(tmp_path, damage) | {"workers": workers})
    assert_as_expected(cluster, job, expected)
    assert "step-000000002-g1" not in whole(cluster, job)
    if event:
        assert "not the same after step 2: model/" in cluster.events(job, event)[0]


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.long)])
def test_a_save_is_dropped_if_a_worker_dies_before_the_comparison(
    cluster: Cluster, expected: dict[int, str], tmp_path: Path, victim: int
) -> None:
    gates = Gates(tmp_path / "gates", 3)
    # The damage dies with its worker, unless the checkpoint is completed.
    job = cluster.submit(gates.wrap(program(tmp_path, MARK if victim == 1 else "pass")))
    with gates.at(cluster, job, 3):
        await_pending(cluster, job)
        (worker,) = [each for each in members(cluster.status(job)) if each["id"] == victim]
        os.kill(worker["pid"], signal.SIGKILL)
    assert 2 not in assert_as_expected(cluster, job, expected)
    assert "killed by signal 9" in cluster.events(job, "FAILURE")[0]
    assert cluster.events(job, "RESTORE") == []
    assert "step-000000002-g1" not in whole(cluster, job)


def pause_while_pending(cluster: Cluster, spec: dict[str, Any], folder: Path) -> str:
    """Workers that hear of it at the end of step 2 stop after step 3."""
    gates = Gates(folder / "gates", 2, 3)
    job: str = cluster.submit(gates.wrap(spec | {"training": spec["training"] | {"steps": 10**6}}))
    with gates.at(cluster, job, 2):
        pausing = cluster.popen("pause", job)
        until(lambda: len(cluster.events(job, "GENERATION")) == 2, "the pause to begin")
    with gates.at(cluster, job, 3):
        await_pending(cluster, job)
    pausing.communicate(timeout=120)
    return job


def test_a_pause_that_falls_on_the_comparison_saves_the_same_bits(
    cluster: Cluster, expected: dict[int, str], tmp_path: Path
) -> None:
    job = pause_while_pending(cluster, program(tmp_path), tmp_path)
    status = cluster.status(job)
    assert status["state"] == "JOB_STATE_PAUSED"
    assert digest(status) == expected[status["step"]]
    assert digests(cluster, job).items() <= expected.items()


@pytest.mark.long
def test_a_pause_does_not_complete_a_state_that_differs(
    cluster: Cluster, expected: dict[int, str], tmp_path: Path
) -> None:
    job = pause_while_pending(cluster, program(tmp_path, MARK), tmp_path)
    assert digests(cluster, job) == {3: expected[3]}


@pytest.mark.long
def test_a_long_step_is_not_taken_for_a_store_that_hangs(
    cluster: Cluster, expected: dict[int, str], tmp_path: Path
) -> None:
    spec = program(tmp_path)
    source = tmp_path / "train.py"
    slow = "def on_step(_):\n    time.sleep(5 * (context().step == 3))"
    source.write_text(source.read_text().replace("def on_step(_):", slow))
    job = cluster.submit(spec | {"timeouts": {"save_seconds": 3}})
    assert 2 in assert_as_expected(cluster, job, expected)
    assert cluster.events(job, "WARNING") == []
