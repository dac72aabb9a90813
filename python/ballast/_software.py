"""The code that a program is made of, so that a change to it during a job is noticed."""

import contextlib
import hashlib
import os
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

# The job's platform covers the last two.
_LEFT_OUT = sys.stdlib_module_names | {"__mp_main__", "ballast", "torch"}
_INSTALLED = {"site-packages", "dist-packages"}


def _start_time() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _hash(file: Path, started: float) -> str:
    # What is in a source file now may not be what was imported. Generated modules live elsewhere.
    if started < file.stat().st_mtime < time.time() and file.is_relative_to(sys.path[0]):
        return "edited-while-starting"
    return hashlib.blake2b(file.read_bytes(), digest_size=8).hexdigest()


def is_users_own(name: str) -> bool:
    """Whether the module is neither Python's nor an installed package's."""
    if name.partition(".")[0] in _LEFT_OUT:
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return _INSTALLED.isdisjoint(file.split("/"))


def survey() -> dict[str, str]:
    """By loaded module: an installed package's version, or a hash of the user's own file."""
    found = {}
    started = _start_time() + 0.05  # It is counted in hundredths of a second.
    with warnings.catch_warnings(action="ignore"):
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _LEFT_OUT:
                continue
            # sys.modules may hold anything.
            with contextlib.suppress(Exception):
                file = vars(module)["__file__"]
                if _INSTALLED.isdisjoint(file.split("/")):
                    found[name] = f"{Path(file).name} {_hash(Path(file), started)}"
                elif "." not in name:
                    found[name] = f"{name} {module.__version__}"
    return dict(sorted(found.items()))


def describe_changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Empty if there are none. A module that only one side has loaded is no change."""
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    names = ", ".join(now[name].rpartition(" ")[0] for name in changed[:5])
    more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
    return f"the program's code has changed: {names}{more}" if changed else ""
