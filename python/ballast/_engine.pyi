from collections.abc import Callable
from typing import NoReturn

import torch

class Settings:
    seed: int
    loader_workers: int
    float64: bool
    has_own_optimizer: bool
    evaluates_periodically: bool

class Offloaded:
    def __init__(self, tensor: torch.Tensor) -> None: ...
    def take(self) -> torch.Tensor: ...

def run(
    make_program: Callable[[Settings, torch.device], object],
    spec: bytes,
    lone_command: list[str] | None,
    save_on_interrupt: bool,
    open_device: int,
    /,
) -> tuple[int, dict[str, float], str]: ...
def load(
    targets: list[tuple[str, torch.Tensor]],
    extra_states: list[str],
    path: str,
    ema: bool,
    key: str,
    allow_missing: list[str],
    ignore: list[str],
    rename: dict[str, str],
    /,
) -> tuple[list[str], dict[str, tuple[str, dict[str, torch.Tensor]]]]: ...
def open_gpu() -> None: ...
def fail_job(cause: str, /) -> NoReturn: ...
def end_same_bits(reason: str, /) -> None: ...
def warn(message: str, /) -> None: ...
def report_nondeterminism(warning: str, /) -> bool: ...
def is_offloading() -> bool: ...
