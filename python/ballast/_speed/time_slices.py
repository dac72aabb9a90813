"""Lets a side's workers train only when told to, and stop between two steps.

SIGSTOP will not do on GPUs: it can leave an NCCL kernel spinning for a peer that was stopped
before it launched its own, and that kernel would take time from the other side.
"""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

from ballast._errors import Error
from ballast._scratch_cluster import polls

# Asking whether a side still lives takes processor time, so it is done only after this long.
_SILENT_SECONDS = 5


class TimeSlicer(contextlib.ExitStack):
    """The end that grants the time slices. `check` raises if the side has failed."""

    def __init__(self, address: Path, workers: int, check: Callable[[], None]) -> None:
        super().__init__()
        self._count, self._check = workers, check
        self._workers: list[socket.socket] = []
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._listener.bind(str(address))
        self._listener.listen(workers)
        self._listener.settimeout(_SILENT_SECONDS)

    def take(self, steps: int) -> float:
        """Returns the seconds for a step, over `steps` of them that follow one to warm up."""
        for _ in polls("the workers to start"):
            with contextlib.suppress(TimeoutError):
                while len(self._workers) < self._count:
                    self._workers.append(self.enter_context(self._listener.accept()[0]))
                    self._workers[-1].settimeout(_SILENT_SECONDS)
                break
            self._check()
        for worker in self._workers:
            with contextlib.suppress(ConnectionError):  # Reading will tell why.
                worker.send(b"%d" % steps)
        return max(self._answer(worker) for worker in self._workers) / steps

    def _answer(self, worker: socket.socket) -> float:
        for _ in polls("a worker's steps"):
            with contextlib.suppress(TimeoutError, ConnectionError):
                if answer := worker.recv(64):
                    break
            self._check()
        return float(answer)


class TimeSliceClient:
    """A worker's end."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.connect(address)

    def wait(self) -> int:
        """Returns how many steps to time."""
        if not (steps := self._socket.recv(64)):
            raise Error("the comparison is over")
        return int(steps)

    def answer(self, seconds: float) -> None:
        self._socket.send(b"%f" % seconds)
