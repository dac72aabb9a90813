"""Runs `prepare_data`, for which the workers cannot wait on each other in the job."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ballast import _generators, _process, _torch_setup
from ballast.lightning._library import Library
from ballast.lightning._support import refuse


def job_id() -> str:
    """Empty with no cluster."""
    return "" if _process.is_alone() else os.environ["BALLAST_JOB_ID"]


@contextlib.contextmanager
def _turn(marker: Path) -> Iterator[bool]:
    """Gives whether the work is still to be done. A worker that dies at it leaves it so."""
    marker.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(marker, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        is_due = not file.read()
        yield is_due
        if is_due:
            file.write("done\n")


def _folder_for(owner: Any, trainer: Any) -> Path:
    if owner.prepare_data_per_node:
        return Path(tempfile.gettempdir())
    if "://" in trainer.default_root_dir:
        refuse(
            "prepare_data_per_node=False with a URL as default_root_dir",
            "The nodes take turns through a file there, so give a folder that they share",
        )
    return Path(trainer.default_root_dir)


class Preparation:
    """One worker of each node prepares the data, once in the job, and the others wait for it."""

    def __init__(self, library: Library, trainer: Any) -> None:
        self._library, self._trainer = library, trainer
        # Every worker runs the same script, so it meets them in the same order.
        self._owners: list[Any] = []

    def __call__(self) -> None:
        trainer, call = self._trainer, self._library.call
        for owner, run_hook in [
            (trainer.datamodule, call._call_lightning_datamodule_hook),
            (trainer.lightning_module, call._call_lightning_module_hook),
        ]:
            if self._library.overrides(owner, "prepare_data"):
                with self._turn_of(owner) as is_due:
                    if is_due:
                        with self._as_main():
                            run_hook(trainer, "prepare_data")

    def _turn_of(self, owner: Any) -> contextlib.AbstractContextManager[bool]:
        if not job_id():
            return contextlib.nullcontext(True)
        if owner not in self._owners:
            self._owners.append(owner)
        name = f".ballast-{job_id()}-prepared-{self._owners.index(owner)}"
        return _turn(_folder_for(owner, self._trainer) / name)

    @contextlib.contextmanager
    def _as_main(self) -> Iterator[None]:
        """The generators are put back, or this worker would draw another split in `setup`."""
        with (
            _generators.borrowed(),
            _torch_setup.replacing(self._trainer.strategy, "is_main", True),
            _torch_setup.replacing(self._library.pl.utilities.rank_zero_only, "rank", 0),
        ):
            yield
