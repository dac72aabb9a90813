"""Stands for the engine that suits the installed PyTorch. _engine.pyi describes it."""

import importlib
import sys

from ballast import _engines

_name = _engines.folder().name
# It loads the libraries that the engine needs.
importlib.import_module("torch")
sys.modules[__name__] = importlib.import_module(f"ballast._engines.{_name}._engine")
