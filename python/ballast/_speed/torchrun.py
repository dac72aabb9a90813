"""Starts and stops the peer's processes."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ballast._errors import Error

# What a Ballast worker on the CPU sets for itself. Without them, glibc hands activations back to
# the kernel after every step.
PEER_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "THP_MEM_ALLOC_ENABLE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Torchrun:
    def __init__(
        self, words: Sequence[object], workers: int, restarts: int, log: Path, /, **environment: str
    ) -> None:
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            port = unused.getsockname()[1]
        command = [sys.executable, "-P", "-m", "torch.distributed.run"]
        command += [f"--nproc-per-node={workers}", f"--max-restarts={restarts}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, words)]
        self._log = log
        with log.open("a") as output:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **PEER_ENVIRONMENT, **environment},
                cwd=log.parent,
                stdout=output,
                stderr=output,
            )
        self.pid = self._process.pid

    def check(self) -> None:
        if self._process.poll() is not None:
            # What follows is torchrun's own traceback, which does not give the cause.
            said = self._log.read_text(errors="replace").partition("failed (exitcode")[0]
            raise Error("the peer stopped:\n" + "\n".join(said.splitlines()[-15:]))

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()
