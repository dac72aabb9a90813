"""An engine is compiled against one minor version of PyTorch. Each has a folder here."""

import importlib.util
import re
import runpy
from pathlib import Path

from ballast._errors import Error

_HERE = Path(__file__).parent
_RELEASE = re.compile(r"\d+\.\d+\.\d+(\.post\d+)?(\+(cpu|cu\d+|rocm|xpu).*)?")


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


def _torch_version() -> str:
    return str(runpy.run_path(str(torch_folder() / "version.py"))["__version__"])


def refusal(why: str) -> Error:
    minor = ".".join(_torch_version().split(".")[:2])
    return Error(
        f"this Ballast has no engine for PyTorch {_torch_version()}{why}. It serves "
        f"{', '.join(served()) or 'no version'}. Install one of those, or build Ballast for this "
        "one (2.10 or later): `pip install --force-reinstall --no-deps --no-cache-dir git+URL` "
        f"with its repository's URL, or for a release on PyPI `./dev wheel --torch {minor}`"
    )


def folder() -> Path:
    """The engine for that PyTorch."""
    version = _torch_version()
    engine = _HERE / "torch_{}_{}".format(*version.split("."))
    if not engine.is_dir():
        raise refusal("")
    # The releases of a minor version agree on their structs. A nightly or a vendor's need not.
    record = engine / "built_for.txt"
    built_for = record.read_text() if record.exists() else version
    if built_for != version and not all(map(_RELEASE.fullmatch, (built_for, version))):
        raise refusal(f", only one for {built_for}")
    return engine
