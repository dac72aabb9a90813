"""The backend of `pip install git+URL`. It runs `./dev wheel` for the PyTorch that is there."""

import os
import subprocess
import sys
from pathlib import Path

import metadata

FIND_TORCH = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"


def installed_torch() -> Path | None:
    # Pip hides the environment's packages from a build by variables, which -E ignores.
    origin = subprocess.check_output([sys.executable, "-E", "-P", "-c", FIND_TORCH], text=True)
    return Path(origin.strip()).parent if origin.strip() else None


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    torch = installed_torch()
    if torch is None:
        print(
            "There is no PyTorch here, so this builds only the client and the daemons.", flush=True
        )
    command = ["bash", f"{metadata.ROOT}/dev", "wheel", "--out", wheel_directory]
    command += ["--python", "{}.{}".format(*sys.version_info)]
    command += ["--torch-folder", str(torch)] if torch else ["--no-torch"]
    # The build has a Python and a compiler of its own, for which the user's settings are not meant.
    foreign = ("PYTHON", "CFLAGS", "CPPFLAGS", "CXXFLAGS", "LDFLAGS", "LD_LIBRARY_PATH")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
    environment["BALLAST_PYTHON"] = sys.executable
    said = subprocess.check_output(command, env=environment, text=True)
    return Path(said.splitlines()[-1]).name


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    return metadata.write_dist_info(Path(metadata_directory)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """Of the last commit."""
    package = metadata.read()
    name = f"ballast-{package.version}"
    info = f"--add-virtual-file={name}/PKG-INFO:{package.as_rfc822()}"
    archive = Path(sdist_directory, f"{name}.tar.gz").resolve()
    command = ["git", "archive", f"--prefix={name}/", info, f"--output={archive}", "HEAD"]
    subprocess.run(command, cwd=metadata.ROOT, check=True)
    return archive.name
