"""Stands for the engine that suits the installed PyTorch. _engine.pyi describes it."""

import importlib
import sys

from ballast import _engines

_name = _engines.folder().name
# It loads the libraries that the engine needs.
importlib.import_module("torch")
try:
    sys.modules[__name__] = importlib.import_module(f"ballast._engines.{_name}._engine")
except ImportError as error:
    raise _engines.refusal(f" that loads ({error})") from None
