"""An engine is compiled against one minor version of PyTorch. Each has a folder here."""

import importlib.util
import re
import runpy
from pathlib import Path

from ballast._errors import Error

_HERE = Path(__file__).parent


def served() -> list[str]:
    found = (tuple(map(int, each.name.split("_")[1:])) for each in _HERE.glob("torch_*"))
    return ["{}.{}".format(*version) for version in sorted(found)]


def torch_folder() -> Path:
    """Of the PyTorch that would be imported, which this does not do."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        which = f" This Ballast serves {', '.join(served())}." if served() else ""
        raise Error(f"training needs PyTorch, and there is none here: pip install torch.{which}")
    return Path(spec.origin).parent


def folder() -> Path:
    """The engine for that PyTorch."""
    version: str = runpy.run_path(str(torch_folder() / "version.py"))["__version__"]
    major, minor = re.findall(r"\d+", version)[:2]
    engine = _HERE / f"torch_{major}_{minor}"
    if not engine.is_dir():
        raise Error(
            f"this Ballast has no engine for PyTorch {version}. It serves "
            f"{', '.join(served()) or 'no version'}. Install one of those, or build Ballast for "
            "this one (2.10 or later): `pip install --force-reinstall --no-deps --no-cache-dir "
            "git+URL` with its repository's URL, or in a checkout "
            f"`./dev wheel --torch {major}.{minor}`"
        )
    return engine
