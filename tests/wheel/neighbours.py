"""neighbours.py before|after: a job whose process has others' gRPC, Protobuf, Arrow and OpenSSL."""

import ctypes
import importlib
import os
import sys
from pathlib import Path


def import_neighbours():
    # The worst case: their symbols come first for all that is loaded later.
    usual = sys.getdlopenflags()
    sys.setdlopenflags(usual | os.RTLD_GLOBAL)
    for name in ("ssl", "sqlite3", "grpc", "pyarrow.fs", "pyarrow.flight"):
        importlib.import_module(name)
    sys.setdlopenflags(usual)
    importlib.import_module("tensorboard.compat.proto.event_pb2")


if sys.argv[1] == "before":
    import_neighbours()
ballast = importlib.import_module("ballast")
assert ballast.Client
assert ballast.fit
import_neighbours()
torch, pyarrow = map(importlib.import_module, ["torch", "pyarrow"])


def exceptions_in_flight():
    return ctypes.CDLL("libstdc++.so.6")._ZSt19uncaught_exceptionsv()


# One copy of libstdc++ throws this, and the other catches it.
try:
    ballast.load(torch.nn.Linear(1, 1), "absent.pt")
except ballast.PermanentError:
    assert exceptions_in_flight() == 0
else:
    sys.exit("it loaded a file that is not there")

rows = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
ballast.fit(
    model=lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)),
    data=rows,
    loss=lambda model, batch: (model(batch) - batch).square().mean(),
    optimizer={"kind": "sgd", "lr": 0.1},
    global_batch=16,
    steps=4,
)
assert pyarrow.array([1, 2]).sum().as_py() == 3
print(*{line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}, sep="\n")
