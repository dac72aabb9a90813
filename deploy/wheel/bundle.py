"""Puts the libraries that Ballast needs into the wheel, where no others can take their place.

A user's process has PyTorch's Protobuf, grpcio, pyarrow, an OpenSSL and the system's libstdc++.
New file names, which is all that auditwheel gives, would not be enough: the loader binds a symbol
to the first library that has the name, and PyTorch puts some of its own first. So each symbol of a
bundled library gets a suffix too, there and in everything that uses it.
"""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SUFFIX = ".ballast"
LIBSTDCXX = "libstdc++.so.6"
SYSTEM_LIBRARY = re.compile(r"(ld-linux-x86-64|lib(anl|c|dl|gcc_s|m|pthread|resolv|rt|util))\.so.*")
TORCH_LIBRARY = re.compile(r"lib(c10|torch).*")
# What manylinux_2_28 promises.
NEWEST_VERSIONS = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
# These keep their names: the runtime's entry points, which the engines call, and the thread's
# record of exceptions in flight, which the two copies of libstdc++ must share.
SHARED_SYMBOL = re.compile(r"_ZN7ballast7runtime.*|__cxa_get_globals(_fast)?")
# An engine with its own copy of these would disagree with PyTorch about streams or exceptions.
LIBSTDCXX_STATE = re.compile(r"_ZSt4cout|_ZNSt6locale10_S_classicE|__cxa_get_globals|_ZNSt.*2idE")
UNIX_CERTIFICATES = b"/etc/ssl/certs/ca-certificates.crt"


class BundleError(Exception):
    pass


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclasses.dataclass
class Binary:
    path: Path

    def __post_init__(self) -> None:
        self.needed = _output("patchelf", "--print-needed", self.path).split()

    def symbols(self, *flags: str) -> set[str]:
        """With their versions, as in memcpy@GLIBC_2.14."""
        rows = map(str.split, _output("nm", "--portability", *flags, self.path).splitlines())
        return {row[0] for row in rows if row[1] != "A"}

    def exports(self) -> set[str]:
        return {each.partition("@")[0] for each in self.symbols("--dynamic", "--defined-only")}

    def patch(self, *flags: str | Path) -> None:
        subprocess.run(["patchelf", *flags, self.path], check=True)


def _private_name(library: str) -> str:
    return library if library.startswith("libballast") else "libballast_" + library[len("lib") :]


def _remove_prefix(path: Path, prefix: Path) -> None:
    """Conda writes its prefix into libraries, which would then read settings from there."""

    def replace(found: re.Match[bytes]) -> bytes:
        text = found[0].replace(bytes(prefix / "ssl/cacert.pem"), UNIX_CERTIFICATES)
        text = text.replace(bytes(prefix), b"/nonexistent")
        if len(text) > len(found[0]):
            raise BundleError(f"the path {prefix} is too short to be replaced. Set BALLAST_CACHE")
        return text.ljust(len(found[0]), b"\0")

    path.write_bytes(re.sub(re.escape(bytes(prefix)) + rb"[^\0]*", replace, path.read_bytes()))


def _check_versions(binary: Binary) -> None:
    for symbol in binary.symbols("--dynamic", "--undefined-only"):
        found = re.fullmatch(r"(.*)@([A-Z]+)_([\d.]+)", symbol)
        if not found or found[2] not in NEWEST_VERSIONS or found[1].endswith(SUFFIX):
            continue
        if tuple(map(int, found[3].split("."))) > NEWEST_VERSIONS[found[2]]:
            raise BundleError(f"{binary.path.name} needs {symbol}, which is too new")


def _check_engine(binary: Binary) -> None:
    if state := sorted(filter(LIBSTDCXX_STATE.fullmatch, binary.symbols("--defined-only"))):
        raise BundleError(f"{binary.path.name} has its own copy of {', '.join(state)}")


class Bundle:
    """Copies libraries into `folder`, from Ballast's `own` or from the conda `prefix`."""

    def __init__(self, folder: Path, own: Path, prefix: Path) -> None:
        self.folder, self.own, self.prefix = folder, own, prefix
        self.libraries: dict[str, Binary] = {}
        folder.mkdir()

    def _add(self, names: list[str]) -> list[str]:
        """Returns those that are not the system's, having copied them and what they need."""
        private = [name for name in names if not SYSTEM_LIBRARY.fullmatch(name)]
        for name in private:
            if name not in self.libraries:
                source = self.own if name.startswith("libballast") else self.prefix / "lib"
                copy = Path(shutil.copyfile(source / name, self.folder / _private_name(name)))
                self.libraries[name] = Binary(copy)
                self._add(self.libraries[name].needed)
        return private

    def _relink(self, binary: Binary, libraries: list[str], symbols: set[str]) -> None:
        subprocess.run(["strip", "--strip-unneeded", binary.path], check=True)
        # A name with one of glibc's versions is glibc's, even if a bundled library has it too.
        used = binary.symbols("--dynamic")
        names = {each.partition("@")[0] for each in used if not re.search("@(GLIBC|GCC)_", each)}
        with tempfile.NamedTemporaryFile("w") as renames:
            renames.writelines(f"{name} {name}{SUFFIX}\n" for name in sorted(names & symbols))
            renames.flush()
            if names & symbols:
                binary.patch("--rename-dynamic-symbols", renames.name)
        swaps = [w for name in libraries for w in ("--replace-needed", name, _private_name(name))]
        if swaps:
            binary.patch(*swaps)
        path = os.path.relpath(self.folder, binary.path.parent)
        binary.patch("--force-rpath", "--set-rpath", f"$ORIGIN:$ORIGIN/{path}")
        _check_versions(binary)

    def link(self, runtime_side: list[Path], engine_side: list[Path]) -> None:
        """The runtime's side gets a libstdc++ of its own. An engine shares PyTorch's."""
        users = [(each, self._add(each.needed)) for each in map(Binary, runtime_side)]
        engines = []
        for each in map(Binary, engine_side):
            _check_engine(each)
            shared = {LIBSTDCXX, "libballast_engine.so", *filter(TORCH_LIBRARY.match, each.needed)}
            engines.append((each, self._add([name for name in each.needed if name not in shared])))
        users += [(each, self._add(each.needed)) for each in list(self.libraries.values())]

        exports = {
            name: {symbol for symbol in each.exports() if not SHARED_SYMBOL.fullmatch(symbol)}
            for name, each in self.libraries.items()
        }
        everything = set().union(*exports.values())
        jobs = [(each, names, everything) for each, names in users]
        jobs += [
            (each, names, set().union(*map(exports.__getitem__, names))) for each, names in engines
        ]
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            list(pool.map(lambda job: self._relink(*job), jobs))

        for each in self.libraries.values():
            each.patch("--set-soname", each.path.name)
            _remove_prefix(each.path, self.prefix)
        for each, _ in users:
            # First in line, so that SHARED_SYMBOL is the system's whichever module loads first.
            if ".cpython-" in each.path.name:
                each.patch("--add-needed", LIBSTDCXX)

    def copy_licenses(self, folder: Path, also: set[str]) -> None:
        """Of the packages that the libraries came from, and of those named in `also`."""
        files = {f"lib/{name}" for name in self.libraries}
        index = []
        for path in sorted(self.prefix.glob("conda-meta/*.json")):
            package = json.loads(path.read_text())
            if package["name"] in also or not files.isdisjoint(package["files"]):
                index.append(f"{package['name']} {package['version']}: {package['license']}\n")
                texts = Path(package["link"]["source"], "info/licenses")
                if texts.exists():
                    shutil.copytree(texts, folder / package["name"])
        (folder / "BUNDLED.txt").write_text("".join(index))
