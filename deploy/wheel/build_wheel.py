"""Builds the wheel: the programs and the runtime once, and an engine for each PyTorch."""

import argparse
import os
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import downloads
import metadata
from bundle import Bundle, BundleError

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DIST = ROOT / "dist"
PREFIX = Path(sys.prefix)
PYTHONS = ["3.11", "3.12", "3.13"]
TORCHES = (HERE / "torch-versions.txt").read_text().split()
# Compiled in, where the rest are libraries.
HEADER_PACKAGES = {"cli11", "cpp-httplib", "nlohmann_json", "plotly", "pybind11", "xxhash"}
MOST_BYTES = 50 << 20
CORES = os.process_cpu_count() or 1

Settings = dict[str, object]


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def configure(source: Path, folder: Path, python: Path, settings: Settings) -> None:
    settings = settings | {
        "CMAKE_PREFIX_PATH": PREFIX,
        "OPENSSL_ROOT_DIR": PREFIX,
        "CMAKE_CXX_COMPILER": PREFIX / "bin/g++",
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_LINKER_TYPE": "MOLD",
        "CMAKE_INSTALL_MESSAGE": "NEVER",
        # The bundle sets the run paths.
        "CMAKE_SKIP_INSTALL_RPATH": "ON",
        "Python_EXECUTABLE": python,
    }
    flags = ["-GNinja", "--log-level=WARNING", "-Wno-unused-cli", "-U*Python*"]
    run("cmake", "-S", source, "-B", folder, *flags, *(f"-D{k}={v}" for k, v in settings.items()))


def build(
    source: Path, folder: Path, pythons: list[Path], settings: Settings, install: Path, jobs: int
) -> None:
    """Builds and installs once for each Python. Only the Python modules are made again."""
    for python in pythons:
        configure(source, folder, python, settings)
        run("cmake", "--build", folder, "--parallel", jobs)
        run("cmake", "--install", folder, "--prefix", install)


def version_of(torch: Path) -> str:
    return str(runpy.run_path(str(torch / "version.py"))["__version__"])


def engine_settings(work: Path, cache: Path) -> Settings:
    return {
        "RUNTIME_LIBRARY": work / "lib/libballast_runtime.so",
        "OLDEST_LIBSTDCXX": downloads.oldest_libstdcxx(cache),
        "CUDA_HEADERS": downloads.cuda_headers(cache),
    }


def build_engines(
    torches: list[Path], pythons: list[Path], work: Path, package: Path, cache: Path
) -> None:
    shared = engine_settings(work, cache)
    at_once = min(len(torches), CORES)

    def build_one(torch: Path) -> None:
        name = "torch_{}_{}".format(*version_of(torch).split("."))
        # From nothing, because the last build may have been for another PyTorch of this version.
        shutil.rmtree(work / name, ignore_errors=True)
        settings = shared | {"TORCH_ROOT": torch}
        build(HERE, work / name, pythons, settings, package / "_engines" / name, CORES // at_once)
        (package / "_engines" / name / "built_for.txt").write_text(version_of(torch))
        shutil.rmtree(work / name)

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(build_one, torches))


def configure_engine(torch: Path, work: Path, cache: Path) -> Path:
    """Builds nothing. Returns a folder with each source's compile command, for the linters."""
    folder = work / "configured"
    shutil.rmtree(folder, ignore_errors=True)
    settings = engine_settings(work, cache) | {"TORCH_ROOT": torch, "CMAKE_UNITY_BUILD": "OFF"}
    configure(HERE, folder, Path(sys.executable), settings)
    return folder


def pack(contents: Path, info: Path, pythons: list[str], out: Path) -> Path:
    names = ["cp" + version.replace(".", "") for version in pythons]
    tags = "".join(f"Tag: {a}-{b}-manylinux_2_28_x86_64\n" for a in names for b in names)
    header = "Wheel-Version: 1.0\nGenerator: ballast\nRoot-Is-Purelib: false\n"
    (info / "WHEEL").write_text(header + tags)
    subprocess.run(
        ["wheel", "pack", "-d", contents.parent, contents], check=True, stdout=subprocess.DEVNULL
    )
    (wheel,) = contents.parent.glob("*.whl")
    if wheel.stat().st_size > MOST_BYTES:
        raise BundleError(f"{wheel} is over {MOST_BYTES >> 20} MiB")
    out.mkdir(parents=True, exist_ok=True)
    if out == DIST:  # So that dist/ballast-*.whl names one file.
        for earlier in out.glob("ballast-*.whl"):
            earlier.unlink()
    return Path(shutil.move(wheel, out / wheel.name))


def build_wheel(options: argparse.Namespace) -> Path:
    work, cache = options.build, options.cache
    versions = sorted(set(options.python or PYTHONS))
    pythons = [downloads.python(cache, version) for version in versions]
    wanted = options.torch or ([] if options.torch_folder or options.no_torch else TORCHES)
    torches = [downloads.torch(cache, version) for version in sorted(set(wanted))]
    if options.torch_folder:
        torches.append(options.torch_folder.resolve())
        # If it lacks a header, that is better known before the long build.
        configure_engine(torches[0], work, cache)

    shutil.rmtree(work / "staging", ignore_errors=True)
    installed, contents = work / "staging/installed", work / "staging/contents"
    package = contents / "ballast"
    settings: Settings = {"BALLAST_WORKER": "OFF", "BALLAST_PYTHON": "ON", "BALLAST_TESTS": "OFF"}
    # With a checkout's own flags, the compiler cache has all of this already.
    settings["BALLAST_WERROR"] = PREFIX.name == "env-cpu"
    build(ROOT, work, pythons, settings, installed, CORES)
    for each in installed.glob("lib/python*/site-packages/ballast"):
        shutil.copytree(each, package, dirs_exist_ok=True)
    shutil.copytree(installed / "bin", package / "bin")
    if torches:
        build_engines(torches, pythons, work, package, cache)

    bundle = Bundle(contents / "ballast.libs", installed / "lib", PREFIX)
    bundle.link(
        runtime_side=[*package.glob("bin/*"), *package.glob("*.so")],
        engine_side=[*package.glob("_engines/*/*.so"), *package.glob("_engines/*/ballast-train")],
    )
    info = metadata.write_dist_info(contents)
    bundle.copy_licenses(info / "licenses", HEADER_PACKAGES)
    return pack(contents, info, versions, options.out)


def minor_version(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+", text):
        raise argparse.ArgumentTypeError(f"give a minor version, X.Y, and not {text!r}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    repeated: dict[str, Any] = {"action": "append", "type": minor_version, "metavar": "X.Y"}
    parser.add_argument("--python", help=f"default: {', '.join(PYTHONS)}", **repeated)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--torch", help=f"from PyPI; default: {', '.join(TORCHES)}", **repeated)
    which.add_argument("--torch-folder", type=Path, help="the `torch` package of an installed one")
    which.add_argument("--no-torch", action="store_true", help="only the client and the daemons")
    parser.add_argument("--out", type=Path, default=DIST, help="default: dist")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--configure-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.cache /= "wheel"
    try:
        if options.configure_only:
            newest = downloads.torch(options.cache, TORCHES[-1])
            print(configure_engine(newest, options.build, options.cache))
        else:
            print(build_wheel(options))
    except (BundleError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"wheel: {error}")


if __name__ == "__main__":
    main()
