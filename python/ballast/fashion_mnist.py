"""Puts Fashion-MNIST (Zalando Research, MIT licence) in a folder, as four gzipped IDX files."""

import argparse
import gzip
import hashlib
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import zlib
from pathlib import Path

from ballast._errors import Error

DEBIAN_PACKAGE = "dataset-fashion-mnist"
DEBIAN_FOLDER = Path("usr/share/datasets/fashion-mnist")
PUBLISHER = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"

# SHA-256 of the contents. Debian compresses the files anew, so the archives themselves differ.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def is_whole(folder: Path) -> bool:
    try:
        return all(
            hashlib.sha256(gzip.decompress((folder / f"{name}.gz").read_bytes())).hexdigest() == sha
            for name, sha in CHECKSUMS.items()
        )
    except (OSError, EOFError, zlib.error):
        return False


def from_debian(scratch: Path) -> Path:
    """Downloads and unpacks the package with lists of its own, which needs no root."""
    (scratch / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
    for words in (["update"], ["download", DEBIAN_PACKAGE]):
        # One broken source fails the update, and the package may still come from another.
        subprocess.run(apt + words, cwd=scratch, capture_output=True, timeout=600, check=False)
    for package in scratch.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, scratch], check=True)
    return scratch / DEBIAN_FOLDER


def from_publisher(scratch: Path) -> Path:
    for name in CHECKSUMS:
        with urllib.request.urlopen(f"{PUBLISHER}/{name}.gz", timeout=60) as response:
            (scratch / f"{name}.gz").write_bytes(response.read())
    return scratch


def fetch(folder: Path) -> None:
    if is_whole(folder):
        return
    print(f"fetching Fashion-MNIST into {folder}", file=sys.stderr)
    problem = "its files do not match their checksums"
    for source in (from_debian, from_publisher):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                found = source(Path(scratch))
            except (OSError, subprocess.SubprocessError) as error:
                problem = str(error)
                continue
            if is_whole(found):
                folder.mkdir(parents=True, exist_ok=True)
                for name in CHECKSUMS:
                    shutil.copyfile(found / f"{name}.gz", folder / f"{name}.gz")
                return
    raise Error(f"could not fetch Fashion-MNIST: {problem}. Put its four .gz files in {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m ballast.fashion_mnist", description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        fetch(parser.parse_args().folder)
    except (Error, OSError) as error:
        sys.exit(str(error))
