"""rattler_install.py PREFIX PACKAGE... installs from conda-forge where there is no conda."""

import asyncio
import sys

import rattler


async def main(prefix: str, packages: list[str]) -> None:
    machine = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
