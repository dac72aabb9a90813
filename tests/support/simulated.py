"""simulated.py MODULE ARG...: runs a Python program on its simulated device."""

import ctypes
import os
import runpy
import shutil
import sys
import types
from pathlib import Path

import torch

from ballast import _process


def plugin():
    return ctypes.CDLL(str(Path(shutil.which("probe-worker")).with_name("libsim_plugin.so")))


def use_simulated_device():
    _process.open_device = ctypes.cast(plugin().OpenSimulatedDevice, ctypes.c_void_p).value
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", types.SimpleNamespace(is_available=lambda: False))


if __name__ == "__main__":
    # The device's capacity stands in for the limit on CUDA's allocator.
    limits = [word for word in sys.argv if word.startswith("--memory-limit=")]
    os.environ["SIM_CAPACITY"] = limits[0].partition("=")[2] if limits else str(1 << 40)
    os.environ["SIM_LEDGER"] += f"-{os.getpid()}"
    sys.argv = [word for word in sys.argv[1:] if word not in limits]
    use_simulated_device()
    runpy.run_module(sys.argv[0], run_name="__main__")
