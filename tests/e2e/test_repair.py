"""A bit that flips in one worker's state."""

import pytest
from support.cluster import digest, probe
from support.marks import long_except
from support.scripts import audit_probe, tiny_script


@pytest.fixture(scope="module")
def reference(cluster):
    return cluster.train(audit_probe(steps=20))


def train_with_flips(cluster, reference, *flips, **fields):
    options = [f"--flip={each}" for each in flips]
    job = cluster.train(audit_probe(*options, steps=20, **fields))
    assert all(f"fired {each}" in cluster.logs(job["id"]) for each in flips)
    assert digest(job) == digest(reference)
    assert cluster.values(job["id"]) == cluster.values(reference["id"])
    assert job["same_bits"]
    assert cluster.events(job["id"], "FAILURE") == []
    cluster.cli("diff", job["id"], reference["id"])
    return job["id"]


def test_the_majority_repairs_a_worker_wherever_its_bit_flips(cluster, reference):
    # Worker 0 is the main one. The last flip shows in no later step.
    flips = ["parameter:3:1", "momentum:6:2", "gradient:9:0", "in-pass:13:1", "buffer:16:0"]
    flips += ["momentum:20:0"]
    job = train_with_flips(cluster, reference, *flips, workers=3)
    repairs = cluster.events(job, "REPAIR")
    expected = [
        "after step 3: model/0.weight on rank 1 differs from the rest. Repaired 1 tensor ",
        "after step 7: model/0.weight on rank 2 differs from the rest. Repaired 2 tensors ",
        "after step 9: model/0.weight on rank 0 differs from the rest. Repaired 2 tensors ",
        "after step 12: model/0.weight on rank 1 differs",
        "after step 16: model/1.running_mean on rank 0 differs",
        "after step 20: optimizer/0.weight/momentum_buffer on rank 0 differs",
    ]
    assert len(repairs) == len(expected)
    for repair, text in zip(repairs, expected, strict=True):
        assert text in repair
    assert cluster.events(job, "ROLLBACK") == cluster.events(job, "RESTORE") == []


def test_the_whole_state_is_compared_at_intervals(cluster, reference):
    job = train_with_flips(cluster, reference, "momentum:5:1", workers=3, audit_every_steps=5)
    (repair,) = cluster.events(job, "REPAIR")
    assert "after step 5: optimizer/0.weight/momentum_buffer on rank 1 differs" in repair


NO_MAJORITY = {"two workers": {"workers": 2}, "sharded": {"workers": 3, "sharding": "optimizer"}}


@pytest.mark.parametrize("case", NO_MAJORITY)
def test_with_no_majority_the_job_goes_back_to_its_last_checkpoint(cluster, reference, case):
    policy = {"keep_every_steps": 4}
    job = train_with_flips(
        cluster, reference, "parameter:11:1", checkpoint=policy, **NO_MAJORITY[case]
    )
    (rollback,) = cluster.events(job, "ROLLBACK")
    assert "after step 11: model/0.weight on rank 1 differs" in rollback
    assert rollback.endswith("The job goes back to step 8")


ON_MAIN = {
    "once": "context().step == 2 and context().model.weight.data.add_(1)",
    "one element in each step": "context().model.weight.data[0, 0].add_(1)",
}


@pytest.mark.parametrize("case", long_except(ON_MAIN, "once"))
def test_what_the_main_worker_does_on_purpose_is_not_repaired_away(cluster, tmp_path, case):
    spec = tiny_script(
        tmp_path,
        model="lambda: nn.Linear(1, 4)",
        on_step=f"lambda: context().is_main and {ON_MAIN[case]}",
        global_batch=3,
        replicas=3,
        steps=4,
    )
    job = cluster.fail(spec | {"workers": 3})
    assert "model/weight on rank" in job["message"]
    assert "That came back" in job["message"]
    assert "is_main" in job["message"]
    assert len(cluster.events(job["id"], "ROLLBACK")) == 1


def test_a_flip_in_a_cpp_workers_forward_pass_is_repaired(cluster, faults):
    faults.clear()
    faults.set("parameter.flip.2")
    job = cluster.train(probe(faults.option, workers=3))
    faults.await_fired("parameter.flip.2")
    (repair,) = cluster.events(job["id"], "REPAIR")
    assert "model/out.weight on rank 2 differs" in repair
    assert digest(job) == digest(cluster.train(probe()))
