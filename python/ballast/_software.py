"""The code that a program is made of, so that a change to it during a job is noticed."""

import contextlib
import hashlib
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

# The job's platform covers the last two.
_LEFT_OUT = sys.stdlib_module_names | {"__mp_main__", "ballast", "torch"}
_INSTALLED = {"site-packages", "dist-packages"}


def survey() -> dict[str, str]:
    """By loaded module: an installed package's version, or a hash of the user's own file."""
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _LEFT_OUT:
                continue
            # sys.modules may hold anything.
            with contextlib.suppress(Exception):
                file = vars(module)["__file__"]
                if _INSTALLED.isdisjoint(file.split("/")):
                    digest = hashlib.blake2b(Path(file).read_bytes(), digest_size=8)
                    found[name] = f"{Path(file).name} {digest.hexdigest()}"
                elif "." not in name:
                    found[name] = f"{name} {module.__version__}"
    return dict(sorted(found.items()))


def describe_changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Empty if there are none. A module that only one side has loaded is no change."""
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    names = ", ".join(now[name].rpartition(" ")[0] for name in changed[:5])
    more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
    return f"the program's code has changed: {names}{more}" if changed else ""
