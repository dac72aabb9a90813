"""Trains a LightningModule with its own Trainer. See docs/lightning.md."""

from ballast.lightning._fit import fit

__all__ = ["fit"]
