"""lightning_probe.py FOLDER [stream]: a job whose weights depend on all of its Lightning state.

If FOLDER/die-saving exists, the first worker that writes a checkpoint removes it and dies.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, random_split

import ballast

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.lightning_parts import Flow, Model, Thaw, pl, samples

folder = Path(sys.argv[1])


class Data(pl.LightningDataModule):
    steps = 0

    def prepare_data(self):
        with open(folder / "prepared", "a") as file:
            file.write(f"{torch.rand(())}\n")

    def setup(self, stage):
        assert (folder / "prepared").read_text()
        self.parts = random_split(samples(70), [57, 13])

    def train_dataloader(self):
        if "stream" in sys.argv[2:]:
            return DataLoader(Flow(57), 2, num_workers=1)
        return DataLoader(self.parts[0], 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Flow(13, 1) if "stream" in sys.argv[2:] else self.parts[1], 2)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Probe(Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.history = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.history.append(outputs["loss"].item())
        self.trainer.datamodule.steps += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]


class Nudge(pl.Callback):
    epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1

    def on_train_batch_end(self, trainer, module, *_):
        logged = sum(value.item() for value in trainer.callback_metrics.values())
        total = self.epochs + trainer.datamodule.steps + sum(module.history) + logged
        module.net[3].bias.data[0] += 1e-4 * total

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Clock(pl.Callback):
    """Logs what differs between workers. It is too small to change what Nudge adds."""

    def on_train_epoch_end(self, trainer, module):
        self.log("clock", 1e-30 * time.monotonic())


class Mortal(pl.plugins.TorchCheckpointIO):
    def save_checkpoint(self, *args, **options):
        if (folder / "die-saving").exists():
            (folder / "die-saving").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        super().save_checkpoint(*args, **options)


torch.manual_seed(0)
model = Probe(schedule="plateau")
callbacks = [
    Nudge(),
    Clock(),
    Thaw(),
    pl.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=-1, save_last=True),
    pl.callbacks.EarlyStopping("val_loss", min_delta=9, patience=2),
    pl.callbacks.EMAWeightAveraging(decay=0.5),
]
trainer = pl.Trainer(
    max_epochs=9,
    max_time="00:01:00:00",
    accumulate_grad_batches=2,
    logger=[pl.loggers.CSVLogger(folder), pl.loggers.TensorBoardLogger(folder, "board")],
    log_every_n_steps=1,
    callbacks=callbacks,
    plugins=[Mortal()],
    devices=3,
    strategy="ddp",
)
ballast.lightning.fit(trainer, model, Data())
(result,) = trainer.test(model, DataLoader(samples(8), 4), ckpt_path="best")
(folder / f"tested-{os.getpid()}").write_text(repr(result))
