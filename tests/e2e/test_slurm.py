"""examples/train.sbatch under a real slurmctld and slurmd, on simulated GPUs."""

import time

import pytest
from support.cluster import digest, members, until
from support.elastic import elastic
from support.gpus import PLENTY, Machine
from support.launch import Run, slow_job
from support.scripts import EXAMPLES
from support.slurm import Slurm

STEPS = 3500


class Site(Run):
    def __init__(self, folder, faults):
        self.machine = Machine(folder / "gpus", ["Model A"] * 2)
        super().__init__(folder, **self.machine.env)
        self.env.pop("CUDA_VISIBLE_DEVICES", None)
        self.simulated = {"SIM_LEDGER": str(folder / "ledger"), "SIM_CAPACITY": str(PLENTY)}
        self.spec = slow_job(faults, STEPS, spec={"device": "gpu", "env": self.simulated})
        (folder / "out").touch()
        self.slurm = Slurm(folder / "slurm", ["n1", "n2", "n3"], self.env)

    def sbatch(self, *flags):
        words = ["--parsable", "--gpus-per-node=1", "--nodes=2-3", "--output=out", *flags]
        words += [EXAMPLES / "train.sbatch", self.directory, self.write(self.spec)]
        self.number = self.slurm.run("sbatch", *words, cwd=self.folder)

    def occupy(self, *flags):
        return self.slurm.run("sbatch", "--parsable", "--exclusive", "--output=/dev/null", *flags)

    def output(self):
        return (self.folder / "out").read_text()

    def await_slurm(self, what, **fields):
        def check():
            time.sleep(0.2)
            return fields.items() <= self.slurm.job(self.number).items()

        until(check, what, timeout=240)

    def assert_saved_all(self):
        status = self.status()
        assert status["latest_checkpoint"]["step"] == status["step"] > 0
        assert self.events(self.job, "FAILURE") == self.events(self.job, "WORKER_LOST") == []
        return status["step"]


@pytest.fixture
def site(tmp_path, faults):
    made = Site(tmp_path, faults)
    try:
        made.slurm.start()
        yield made
    finally:
        made.slurm.close()
        print(made.output())


def test_a_job_passes_a_time_limit_a_requeue_on_more_nodes_and_a_killed_node(
    site, faults, new_cluster
):
    slurm = site.slurm
    other = site.occupy("--nodelist=n3", "--wrap=sleep 600")
    until(lambda: slurm.job(other)["JobState"] == "RUNNING", "another job to take a node")
    site.sbatch("--time=1")
    # Each node has two GPUs, of which the job was given one.
    site.await_nodes("n1", "n2")
    slurm.run("scancel", other)
    site.await_slurm("the requeue", Restarts="1")
    slurm.run("scontrol", "update", f"JobId={site.number}", "TimeLimit=30")
    step = site.assert_saved_all()
    assert "the allocation ends in" in site.output()
    assert f"requeueing, to go on from step {step}" in site.output()

    before = site.await_nodes("n1", "n2", "n3")
    # Slurm cannot do without the node that runs the batch script.
    assert slurm.job(site.number)["BatchHost"] == "n1"
    slurm.kill_node("n2")
    after = site.await_nodes("n1", "n3")
    assert {w["pid"] for w in members(after)} < {w["pid"] for w in members(before)}
    until(lambda: "down" in slurm.run("sinfo", "-hn", "n2", "-o", "%T"), "Slurm to see the loss")
    site.await_nodes("n1", "n3")

    faults.clear()
    site.await_slurm("the end", JobState="COMPLETED", Restarts="1")
    final = site.status()
    assert (final["state"], final["same_bits"]) == ("JOB_STATE_SUCCEEDED", True)
    assert [e.split()[2] for e in site.events(site.job, "RESTORE")] == [str(step)]
    assert [point["step"] for point in site.points(site.job)] == list(range(1, STEPS + 1))
    alone = new_cluster(**site.machine.env).up(0)
    spec = elastic(workers=1, steps=STEPS, spec={"device": "gpu", "env": site.simulated})
    assert digest(final) == digest(alone.train(spec))


def test_it_saves_on_preemption_and_on_signals_and_stays_cancelled(site):
    slurm = site.slurm
    site.sbatch()
    site.await_nodes("n1", "n2", "n3")
    site.occupy("--partition=urgent", "--nodes=3", "--wrap=true")
    site.await_slurm("the pre-emption", Restarts="1")
    first = site.assert_saved_all()

    site.await_nodes("n1", "n2", "n3")
    slurm.run("scancel", "--signal=USR1", site.number)
    site.await_slurm("the requeue", Restarts="2")
    second = site.assert_saved_all()

    site.await_nodes("n1", "n2", "n3")
    slurm.run("scancel", site.number)
    site.await_slurm("the end", JobState="CANCELLED", Restarts="2")
    assert first < second < site.assert_saved_all()
