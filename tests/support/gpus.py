"""Machines with stand-in GPUs, and the memory of the simulated devices behind them."""

import shutil
import struct
from pathlib import Path

from support.cluster import probe

PLENTY = 1 << 30


class Machine:
    """The folder that fake_nvml.cc reads."""

    def __init__(self, folder, models):
        self.folder = folder
        folder.mkdir()
        self.write("gpus", "\n".join(models))
        library = Path(shutil.which("probe-worker")).parents[1] / "fake_nvml"
        visible = ",".join(map(str, range(len(models))))
        self.env = {
            "LD_LIBRARY_PATH": str(library),
            "FAKE_NVML": str(folder),
            "CUDA_VISIBLE_DEVICES": visible,
        }

    def write(self, name, text=""):
        (self.folder / "draft").write_text(str(text))
        (self.folder / "draft").rename(self.folder / name)


def on_gpus(ledger, *options, capacity=PLENTY, spec=None, **fields):
    """A spec for probe-worker on simulated devices, which count their memory in `ledger`."""
    env = {"SIM_LEDGER": str(ledger), "SIM_CAPACITY": str(capacity)}
    return probe(*options, spec={"device": "gpu", "env": env} | (spec or {}), **fields)


def peaks(ledger):
    """By worker id, the most bytes that it ever had on each device that it touched."""
    values = list(struct.iter_unpack("qq", ledger.read_bytes()))[: 32 * 8]
    used = {}
    for position, (_, peak) in enumerate(values):
        if peak:
            used.setdefault(position // 8, {})[position % 8] = peak
    return used


def forget_peaks(ledger):
    """While the workers are held still."""
    with ledger.open("r+b") as file:
        for now, _ in struct.iter_unpack("qq", ledger.read_bytes()[: 32 * 8 * 16]):
            file.write(struct.pack("qq", now, now))


def highest(ledger):
    return max(peak for devices in peaks(ledger).values() for peak in devices.values())
