"""What the engines are compiled against. Each is fetched once, into the cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Of PyTorch's 5 GB, with NVIDIA's libraries.
TORCH_PARTS = (
    "torch/version.py",
    "torch/include",
    "torch/lib/libc10*.so",
    "torch/lib/libtorch*.so",
    "nvidia/*/include",
)


def from_pypi(folder: Path, requirements: list[str], parts: tuple[str, ...]) -> Path:
    """Keeps the files that match `parts`. The folder appears whole or not at all."""
    if folder.exists():
        return folder
    print(f"wheel: fetching {' '.join(requirements)}", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        everything, kept = Path(scratch, "everything"), Path(scratch, "kept")
        subprocess.run(
            ["uv", "pip", "install", "--quiet", "--target", everything, *requirements],
            env={"UV_CACHE_DIR": f"{scratch}/cache"} | os.environ | {"UV_PYTHON": sys.executable},
            check=True,
        )
        for path in [path for part in parts for path in everything.glob(part)]:
            target = kept / path.relative_to(everything)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        kept.rename(folder)
    return folder


def from_conda_forge(prefix: Path, package: str) -> Path:
    subprocess.run([ROOT / "tools/conda_install.sh", prefix, package], check=True)
    return prefix


def torch(cache: Path, version: str) -> Path:
    """The newest patch release. Its C++ side is the same for every Python."""
    return from_pypi(cache / f"torch-{version}", [f"torch=={version}.*"], TORCH_PARTS) / "torch"


def cuda_headers(cache: Path) -> Path:
    """The compiler's own, which CUDA's headers include and PyTorch does not always bring."""
    packages = ["nvidia-cuda-crt==13.*", "nvidia-cuda-cccl==13.*"]
    parts = ("nvidia/cu13/include/crt", "nvidia/cu13/include/nv")
    return from_pypi(cache / "cuda-headers", packages, parts) / "nvidia/cu13/include"


def python(cache: Path, version: str) -> Path:
    """With its headers, which the user's own may lack."""
    if version == "{}.{}".format(*sys.version_info):
        return Path(sys.executable)
    return from_conda_forge(cache / f"python-{version}", f"python={version}") / "bin/python"


def oldest_libstdcxx(cache: Path) -> Path:
    """It has the symbols that manylinux_2_28 promises, and no more."""
    return from_conda_forge(cache / "libstdcxx", "libstdcxx-ng=7.5") / "lib/libstdc++.so.6"
