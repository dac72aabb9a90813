"""Trains a `transformers.Trainer`, or TRL's SFT or DPO trainer, as a Ballast job."""

import ballast._engine  # noqa: F401 - First, so that a PyTorch that is not served is named.
from ballast.huggingface import _devices
from ballast.huggingface._train import train

__all__ = ["train"]

_devices.count_one_gpu_in_a_worker()
