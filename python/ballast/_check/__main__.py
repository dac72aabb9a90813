import dataclasses
import json
import os
import sys
from pathlib import Path

from ballast import _scratch_cluster
from ballast._check import advice, traces
from ballast._errors import Error
from ballast._scratch_cluster import Json, ScratchCluster, has_stopped
from ballast._selftest.machine import examine

STEPS, RESUMED_AFTER, WORKERS = 4, 2, 2
MOST_SUSPECTS = 5
# In the order in which each rules out the causes that the one before shows.
RUNS = {"again": "again", "several": "on several workers", "resumed": "through a resume"}
# The scratch cluster has one node, and a store of its own.
LEFT_OUT = {"name", "workers", "node_selector", "priority", "checkpoint", "pause_at_step"}


@dataclasses.dataclass
class Run:
    status: Json
    trace: traces.Trace

    @property
    def problems(self) -> list[str]:
        failed = self.status["state"] == "JOB_STATE_FAILED"
        return [*[self.status["message"]] * failed, *self.status["same_bits_ended_by"]]


class Runner:
    def __init__(self, cluster: ScratchCluster, spec: Json) -> None:
        self._cluster = cluster
        self._spec: Json = {k: v for k, v in spec.items() if k not in LEFT_OUT}

    def start(self, name: str, workers: str, steps: int, **training: object) -> None:
        folder = self._cluster.folder / f"trace-{name}"
        folder.mkdir()
        own = {
            "name": name,
            "workers": workers,
            "pause_at_step": steps,
            "max_restarts": 0,
            # The program may name a store of the user's.
            "checkpoint": {"store": str(self._cluster.folder / "checkpoints")},
            "env": self._spec.get("env", {}) | {"BALLAST_TRACE": str(folder)},
            # An audit would run the program's functions more often in some runs than in others.
            "training": self._spec.get("training", {}) | training | {"audit_every_steps": 0},
        }
        self._cluster.submit(self._spec | own, cwd=Path.cwd())

    def wait(self, name: str) -> Run:
        status = self._cluster.wait_until(name, has_stopped, "its end")
        return Run(status, traces.Trace(self._cluster.folder / f"trace-{name}"))

    def resume(self, name: str) -> None:
        if self.wait(name).status["state"] == "JOB_STATE_PAUSED":
            self._cluster.run("resume", name, "--set", f"pause_at_step={STEPS}")


def run_all(spec: Json) -> dict[str, Run]:
    machine = examine()
    if spec.get("device") == "DEVICE_CPU":
        machine.gpus = []
    with machine.cluster(WORKERS) as cluster:
        runner = Runner(cluster, spec)
        # First, because unless the program sets its replicas, they follow from these workers.
        runner.start("several", f"1:{WORKERS}", STEPS)
        several = runner.wait("several")
        if not any(place.step > 0 and place.kind != "variable" for place in several.trace.values):
            raise Error(f"the program took no step: {several.status['message']}")
        replicas = several.status["training"]["replicas"]
        for name, steps in {"resumed": RESUMED_AFTER, "first": STEPS, "again": STEPS}.items():
            runner.start(name, "1", steps, replicas=replicas)
        runner.resume("resumed")
        return {name: runner.wait(name) for name in ("first", *RUNS)}


def judge(runs: dict[str, Run]) -> Json:
    first = runs["first"]
    report: Json = {"passed": True, "steps": first.status["step"], "runs": {}}
    # Such as the time at which it started.
    noise = {each.name for each in first.trace.differences(runs["again"].trace)}
    for name in RUNS:
        place = traces.first_difference(first.trace, runs[name].trace)
        report["runs"][name] = "differs" if place else "same"
        if place and report["passed"]:
            names = traces.suspects(
                first.trace, runs[name].trace, place.step, set() if name == "again" else noise
            )
            report |= {
                "passed": False,
                "first_difference": {
                    "run": name,
                    **place._asdict(),
                    "text": advice.describe(place),
                },
                "suspects": names[:MOST_SUSPECTS],
                "advice": advice.advise(name, place),
            }
        if not place and runs[name].status["state"] == "JOB_STATE_FAILED":
            report["runs"][name] = "failed"
    if first.status["training"]["replicas"] == 1:
        report["runs"]["several"] = "not tried: the job has one replica"
    if first.status["step"] <= RESUMED_AFTER:
        report["runs"]["resumed"] = "not tried: the job ends before it"
    report["problems"] = list(dict.fromkeys(p for run in runs.values() for p in run.problems))
    report["passed"] &= not report["problems"]
    return report


def _printable(text: str) -> str:
    return "".join(
        each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text
    )


def show(report: Json) -> None:
    rows = [(RUNS[name], result) for name, result in report["runs"].items()]
    if "first_difference" in report:
        rows.append(("first difference", report["first_difference"]["text"]))
        if report["suspects"]:
            rows.append(("differs there too", ", ".join(report["suspects"])))
        rows.append(("what to do", report["advice"]))
    rows += [("problem", each) for each in report["problems"]]
    for label, text in rows:
        print(f"{label:20}{_printable(text)}")
    verdict = "keeps" if report["passed"] else "does not keep"
    print(f"\nThe program {verdict} its bits in its first {report['steps']} steps.")


def check(as_json: bool) -> bool:
    if not as_json:
        print(f"ballast: running the first {STEPS} steps in four ways", file=sys.stderr)
    report = judge(run_all(json.loads(os.environ["BALLAST_CHECK_SPEC"])))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    return bool(report["passed"])


if __name__ == "__main__":
    _scratch_cluster.run_command(lambda: check("--json" in sys.argv))
