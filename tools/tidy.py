"""Runs clang-tidy on a build's sources, except those that have passed with the same content.

A pass is remembered under a hash of the tool's version, its settings, the compiler's flags, the
installed packages, and the text of the source and of every project header that it reaches. Paths
are hashed relative to the checkout, so checkouts share the cache.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
# GCC's precompiled headers mean nothing to clang.
GCC_ONLY = re.compile(r"-Winvalid-pch|-fpch-preprocess|-include|.*cmake_pch\.hxx")


@functools.cache
def includes(file: Path, folders: tuple[Path, ...]) -> list[Path]:
    names = INCLUDE.findall(file.read_text())
    return [folder / name for name in names for folder in folders if (folder / name).is_file()]


def content_key(source: Path, flags: list[str], folders: tuple[Path, ...], salt: bytes) -> str:
    reached, queue = {source}, [source]
    while queue:
        new = set(includes(queue.pop(), folders)) - reached
        reached |= new
        queue += new
    digest = hashlib.sha256(salt + " ".join(flags).replace(str(ROOT), "").encode())
    for file in sorted(reached):
        digest.update(str(file.relative_to(ROOT)).encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()


def compiler_flags(command: str) -> list[str]:
    words = shlex.split(command)
    return [word for word in words[1 : words.index("-o")] if not GCC_ONLY.fullmatch(word)]


def toolchain_flags() -> list[str]:
    """Points clang at the headers of the environment's GCC, which the build uses."""
    gcc, sysroot = (
        subprocess.check_output(["g++", flag], text=True).strip()
        for flag in ("-print-libgcc-file-name", "-print-sysroot")
    )
    install = Path(gcc).resolve().parent
    return [f"--gcc-install-dir={install}", f"--sysroot={sysroot}", f"-isystem{sys.prefix}/include"]


def main(build: Path, cache: Path, only: list[Path]) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    folders = (ROOT, build / "proto", build / "generated")
    salt = (ROOT / ".clang-tidy").read_bytes() + (Path(sys.prefix) / ".packages").read_bytes()
    toolchain = toolchain_flags()
    commands = {
        source: compiler_flags(entry["command"])
        for entry in json.loads((build / "compile_commands.json").read_text())
        if not (source := Path(entry["file"])).is_relative_to(build)
        and (not only or source in only)
    }

    def check(source: Path) -> bool:
        passed = cache / content_key(source, commands[source], folders, salt)
        if passed.exists():
            return True
        result = subprocess.run(
            ["clang-tidy", "--quiet", source, "--", *commands[source], *toolchain],
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode == 0:
            passed.touch()
        else:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        results = list(pool.map(check, commands))
    return 0 if all(results) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("sources", type=Path, nargs="*", help="only these")
    arguments = parser.parse_args()
    sources = [source.resolve() for source in arguments.sources]
    sys.exit(main(arguments.build.resolve(), arguments.cache, sources))
