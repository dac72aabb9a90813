"""What a job was asked to keep is kept, or its status says that it was not."""

import os
import signal

import pytest
from support.cluster import is_alive, probe, until
from support.elastic import assert_undisturbed, elastic, pids
from support.kept import assert_kept, saved_steps
from support.scripts import Gates, tiny_script

# The highest loss is the first, so that the best is an old checkpoint.
POLICY = {"keep": 1, "keep_every_steps": 4, "keep_best": {"metric": "eval_loss", "best": "highest"}}


@pytest.mark.parametrize("workers_survive", [True, False])
def test_saves_that_the_coordinator_missed_are_kept(new_cluster, faults, workers_survive):
    cluster = new_cluster().up(2)
    policy = POLICY | {"keep_best": {"metric": "eval_loss"}}
    job = cluster.submit(elastic(faults.option, checkpoint=policy, eval_every_steps=3))
    workers = pids(cluster.await_training(job, 2)).values()
    os.kill(cluster.info["server_pid"], signal.SIGKILL)
    before = saved_steps(cluster, job)
    until(lambda: len(saved_steps(cluster, job) - before) > 24, "many saves")
    for pid in [] if workers_survive else workers:
        os.kill(pid, signal.SIGKILL)
    cluster.info = cluster.json("up")
    cluster.await_training(job, 2)
    steps = cluster.json("pause", job)["step"] + 1
    cluster.resume({"id": job}, 2, f"training.steps={steps}")
    assert_kept(cluster, job)


def test_a_slow_store_costs_no_milestone_and_not_the_best(cluster, faults):
    faults.clear()
    faults.set("save.crawl")
    spec = probe(faults.option, workers=2, steps=5, eval_every_steps=1, checkpoint=POLICY)
    assert_kept(cluster, cluster.train(spec)["id"])


def test_a_milestone_is_saved_again_if_its_writer_dies(cluster, faults):
    policy = POLICY | {"keep_every_steps": 10}
    job = cluster.submit(elastic(faults.option, checkpoint=policy, workers="1:2"))
    before = pids(cluster.await_training(job, 2))
    faults.set("save.block.0")
    faults.await_fired("save.block.0")
    cluster.await_job(job, lambda s: "saving" in s["workers"][1]["activity"], "the other to wait")
    os.kill(before[0], signal.SIGKILL)
    cluster.await_job(job, lambda status: 0 not in pids(status), "the loss")
    cluster.await_training(job, 2)
    steps = cluster.json("pause", job)["step"] + 1
    cluster.resume({"id": job}, 1, f"training.steps={steps}")
    assert_kept(cluster, job)


def test_status_says_which_milestone_could_not_be_saved(cluster, faults):
    spec = {"timeouts": {"save_seconds": 1}}
    policy = {"keep_every_steps": 10}
    job = cluster.submit(elastic(faults.option, workers=2, checkpoint=policy, spec=spec))
    cluster.await_training(job, 2)
    faults.set("save.full")
    status = cluster.await_job(job, lambda s: s.get("missed_checkpoints"), "a miss")
    faults.clear("save.full")
    step = status["missed_checkpoints"][0]["step"]
    assert step % 10 == 0
    assert step not in saved_steps(cluster, job)
    assert f"step {step}: " in cluster.cli("status", job).stdout.partition("not kept")[2]
    assert_undisturbed(cluster, job)


def test_a_job_that_runs_out_of_restarts_saves_first(cluster, faults):
    job = cluster.submit(elastic(faults.option, spec={"max_restarts": 0}))
    before = cluster.await_training(job, 4)
    os.kill(pids(before)[0], signal.SIGKILL)
    failed = cluster.json("wait", job, status=1)
    assert "killed by signal 9" in failed["message"]
    assert "killed by signal 9" in failed["failure"]["cause"]
    assert failed["latest_checkpoint"]["step"] == failed["step"] >= before["step"]
    cluster.cli("resume", job)
    assert_undisturbed(cluster, job, restores=1)


def test_a_job_whose_evaluation_fails_on_one_worker_saves_first(cluster, faults):
    faults.set("eval.throw.0")
    faults.set("eval.throw.1")
    spec = probe(faults.option, "eval=4", workers="1:3", steps=5, spec={"max_restarts": 0})
    failed = cluster.fail(spec)
    assert "told to throw" in failed["message"]
    assert failed["latest_checkpoint"]["step"] == 5


def test_the_first_workers_score_decides_what_is_best(cluster, tmp_path):
    spec = tiny_script(
        tmp_path,
        eval_data="torch.ones(2, 1)",
        predict="lambda model, batch: model(batch)",
        score="lambda _: {'loss': context().step} if context().is_main else {}",
        eval_every_steps=1,
        steps=4,
    )
    job = cluster.train(spec | {"workers": 2, "checkpoint": {"keep": 1, "keep_best": "eval_loss"}})
    assert saved_steps(cluster, job["id"]) == {1, 4}


def test_one_worker_writes_the_manifest(cluster, faults):
    faults.set("renames")
    cluster.train(probe(faults.option, "width=1100", workers=3, steps=1))
    names = (faults.folder / "renames").read_text().split()
    assert sum(name.endswith("/manifest.json") for name in names) == 1


def test_every_step_has_its_metrics_when_an_agent_freezes(new_cluster, faults):
    cluster = new_cluster(BALLAST_HEARTBEAT_TIMEOUT="3").up(2)
    job = cluster.submit(elastic(faults.option, checkpoint={"every_steps": 1}))
    workers = pids(cluster.await_training(job, 2)).values()
    ((name, node),) = cluster.nodes().items()
    os.kill(node["agent_pid"], signal.SIGSTOP)
    try:
        until(lambda: cluster.nodes()[name]["state"] == "NODE_STATE_LOST", "the loss")
        until(lambda: not any(map(is_alive, workers)), "the workers to exit")
    finally:
        os.kill(node["agent_pid"], signal.SIGCONT)
    cluster.await_training(job, 2)
    assert_undisturbed(cluster, job, restores=1)


def test_a_backlog_of_metrics_does_not_silence_the_heartbeat(new_cluster, tmp_path):
    """The backlog is larger than any one message may be."""
    cluster = new_cluster().up(1)
    loss = "lambda m, b: ballast.Loss(m(b).sum(), metrics={f'{i:0>1000}': i for i in range(50)})"
    gates = Gates(tmp_path / "gates", 2, 402)
    job = cluster.submit(gates.wrap(tiny_script(tmp_path, loss=loss, replicas=1, steps=403)))
    with gates.at(cluster, job, 2):
        os.kill(cluster.info["server_pid"], signal.SIGKILL)
    until((gates.folder / "402.reached").exists, "400 steps")
    cluster.info = cluster.json("up")
    (gates.folder / "402").unlink()
    cluster.wait(job)
    assert cluster.events(job, "WORKER_LOST") == []
    assert cluster.rows("SELECT count(*) FROM points") == [(403,)]


def test_what_follows_fit_runs_to_its_end_and_its_failure_is_the_jobs(cluster, tmp_path):
    gate, result = tmp_path / "gate", tmp_path / "result.pt"
    after = f"""
        while not os.path.exists("{gate}"):
            time.sleep(0.01)
        torch.save(result.model.state_dict(), "{result}")
        raise OSError("the upload failed")
    """
    job = cluster.submit(tiny_script(tmp_path, after=after, steps=2))
    cluster.await_job(job, lambda s: "the rest of the program" in s["message"], "fit to return")
    gate.touch()
    failed = cluster.json("wait", job, status=1)
    assert result.exists()
    assert failed["message"].startswith("training finished and was saved, but then rank 0")
    assert "OSError: the upload failed" in failed["failure"]["log_tail"]
    assert failed["latest_checkpoint"]["step"] == 2
