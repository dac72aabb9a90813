import argparse
import dataclasses
import json
import os
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from ballast import _scratch_cluster
from ballast._errors import Error
from ballast._scratch_cluster import Json
from ballast._selftest import speed
from ballast._selftest.checks import CHECKS, Check, NotTried
from ballast._selftest.machine import Machine, examine

# Room for the three workers of one check, with their CUDA contexts.
_GPU_BYTES_FOR_A_CHECK = 6 << 30


@dataclasses.dataclass
class Result:
    name: str
    result: Literal["passed", "failed", "not tried"]
    seconds: float
    detail: str


def attempt(check: Check, machine: Machine) -> Result:
    start = time.monotonic()
    result = Result(check.name, "passed", 0, "")
    try:
        result.detail = check.run(machine)
    except NotTried as reason:
        result.result, result.detail = "not tried", str(reason)
    except (Error, OSError) as error:
        result.result, result.detail = "failed", str(error)
    except Exception:  # The other checks are still worth having.
        result.result, result.detail = "failed", traceback.format_exc().strip()
    result.seconds = round(time.monotonic() - start, 1)
    return result


def run_checks(checks: list[Check], machine: Machine) -> Iterator[Result]:
    """Most of a check's time is Python starting, so several run at once where there is room."""
    room = [gpu.memory_bytes // _GPU_BYTES_FOR_A_CHECK for gpu in machine.gpus]
    at_once = max(1, min(3, len(os.sched_getaffinity(0)) // 2, *room))
    with ThreadPoolExecutor(at_once) as pool:
        try:
            yield from pool.map(lambda c: attempt(c, machine), [c for c in checks if not c.alone])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    yield from (attempt(check, machine) for check in checks if check.alone)


def devices(machine: Machine) -> list[str]:
    gpus = [f"{gpu.name}, {gpu.memory_bytes >> 20} MiB" for gpu in machine.gpus]
    return gpus or [f"CPU, {machine.cpu}"]


def print_row(name: str, result: str, seconds: str, detail: str) -> None:
    columns = f"{name:24}{result:11}{seconds:>7}  "
    print(columns + detail.replace("\n", "\n" + " " * len(columns)), flush=True)


def selftest(as_json: bool, timing: bool = False) -> bool:
    machine = examine()
    figures: dict[str, Json] = {}
    if not as_json:
        print(", ".join(f"{name} {version}" for name, version in machine.versions.items()))
        print(*(f"{n} x {each}" for each, n in Counter(devices(machine)).items()), "", sep="\n")
        if timing:
            print(*(f"{k}: {v}." for k, v in speed.settings(machine).items()), "", sep="\n")
        print_row("CHECK", "RESULT", "SECONDS", "DETAIL")
    results = []
    for each in run_checks(speed.checks(figures) if timing else CHECKS, machine):
        results.append(each)
        if not as_json:
            print_row(each.name, each.result, f"{each.seconds:.0f}", each.detail)
    counts = Counter(each.result for each in results)
    if as_json:
        checks = [dataclasses.asdict(each) for each in results]
        report = {"versions": machine.versions, "devices": devices(machine), "checks": checks}
        if timing:
            report |= {"settings": speed.settings(machine), "speed": figures}
        print(json.dumps({"passed": not counts["failed"]} | report, indent=2))
    else:
        totals = (
            f"{counts['passed']} passed, {counts['failed']} failed, {counts['not tried']} not tried"
        )
        print(f"\n{totals}." + ("" if machine.gpus else " Nothing ran on a GPU."))
    return not counts["failed"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    _scratch_cluster.run_command(lambda: selftest(arguments.json, arguments.speed))
