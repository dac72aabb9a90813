"""Runs clang-tidy on a build's sources, except those that have passed with the same content.

A pass is remembered under a hash of the tool's version, its settings, the compiler's flags, the
installed packages, and the text of the source and of every project header that it reaches. Paths
are hashed relative to the checkout, so checkouts share the cache. The third-party headers that the
build precompiles are precompiled for clang too, which halves the time.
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
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
# GCC's precompiled headers mean nothing to clang.
GCC_ONLY = re.compile(r"-Winvalid-pch|-fpch-preprocess|-include|.*cmake_pch\.hxx")
PRECOMPILED = re.compile(r".*cmake_pch\.hxx")
# Precompiling takes as long as it saves on about this many sources.
WORTH_PRECOMPILING = 3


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


def precompiled_header(command: str) -> str | None:
    return next(filter(PRECOMPILED.fullmatch, shlex.split(command)), None)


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
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    marks = {
        source: cache / content_key(source, compiler_flags(command), folders, salt)
        for source, command in commands.items()
        if not source.is_relative_to(build) and (not only or source in only)
    }
    due = [source for source, mark in marks.items() if not mark.exists()]
    uses = Counter(precompiled_header(commands[source]) for source in due)
    headers = [header for header, n in uses.items() if header and n > WORTH_PRECOMPILING]
    shortcuts: dict[str | None, list[str]] = {}

    def precompile(header: str, folder: str) -> None:
        output = f"{folder}/{headers.index(header)}.pch"
        flags = [*compiler_flags(commands[Path(f"{header}.cxx")]), *toolchain, "-w"]
        subprocess.check_call(
            ["clang++-22", *flags, "-fpch-instantiate-templates", header, "-o", output]
        )
        shortcuts[header] = ["-include-pch", output]

    def check(source: Path) -> bool:
        command = commands[source]
        flags = compiler_flags(command) + shortcuts.get(precompiled_header(command), [])
        result = subprocess.run(
            ["clang-tidy", "--quiet", source, "--", *flags, *toolchain],
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode == 0:
            marks[source].touch()
        else:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(os.process_cpu_count()) as pool,
    ):
        list(pool.map(functools.partial(precompile, folder=folder), headers))
        results = list(pool.map(check, due))
    return 0 if all(results) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("sources", type=Path, nargs="*", help="only these")
    arguments = parser.parse_args()
    sources = [source.resolve() for source in arguments.sources]
    sys.exit(main(arguments.build.resolve(), arguments.cache, sources))
