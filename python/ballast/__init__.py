"""Data-parallel training whose result does not depend on the number of GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from ballast._errors import Error, PermanentError

if TYPE_CHECKING:
    from ballast import huggingface as huggingface
    from ballast import lightning as lightning
    from ballast._context import Context, context
    from ballast._fit import Result, fit
    from ballast._load import load
    from ballast._passes import Loss, gather
    from ballast._run import Run, Step, init
    from ballast._streams.cursor import Stream
    from ballast._tokens import TokenDataset
    from ballast.client import Client

__all__ = [
    "Client",
    "Context",
    "Error",
    "Loss",
    "PermanentError",
    "Result",
    "Run",
    "Step",
    "Stream",
    "TokenDataset",
    "context",
    "fit",
    "gather",
    "init",
    "load",
]

# Each is imported on first use, so that the client needs no torch and a worker no grpc.
_HOMES = {
    "Client": "client",
    "Context": "_context",
    "Loss": "_passes",
    "Result": "_fit",
    "Run": "_run",
    "Step": "_run",
    "Stream": "_streams.cursor",
    "TokenDataset": "_tokens",
    "context": "_context",
    "fit": "_fit",
    "gather": "_passes",
    "init": "_run",
    "load": "_load",
}
# Each imports its framework, which is an optional extra.
_FRONT_ENDS = {"huggingface", "lightning"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _FRONT_ENDS:
            importlib.import_module("ballast._engine")
            return importlib.import_module(f"ballast.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'ballast' has no attribute {name!r}")
        if name != "Client":
            # Before anything imports torch, so that one that is missing or not served is named.
            importlib.import_module("ballast._engine")
        globals()[name] = getattr(importlib.import_module(f"ballast.{_HOMES[name]}"), name)
        return globals()[name]
