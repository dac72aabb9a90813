"""The package's metadata, from pyproject.toml and the version in CMakeLists.txt."""

import re
import shutil
import tomllib
from pathlib import Path

from pyproject_metadata import StandardMetadata

ROOT = Path(__file__).resolve().parents[2]


def read() -> StandardMetadata:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (version,) = re.findall(
        r"project\(ballast VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text()
    )
    project["project"] |= {"version": version, "dynamic": []}
    return StandardMetadata.from_pyproject(project, ROOT)


def write_dist_info(parent: Path) -> Path:
    metadata = read()
    folder = parent / f"ballast-{metadata.version}.dist-info"
    (folder / "licenses").mkdir(parents=True)
    shutil.copy(ROOT / "LICENSE", folder / "licenses")
    (folder / "METADATA").write_bytes(bytes(metadata.as_rfc822()))
    scripts = "".join(f"{name} = {target}\n" for name, target in metadata.scripts.items())
    (folder / "entry_points.txt").write_text("[console_scripts]\n" + scripts)
    return folder
