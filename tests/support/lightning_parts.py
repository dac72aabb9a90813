"""A small LightningModule that uses much of Lightning, and ways to train it."""

import importlib
import inspect
import os
import types

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import ballast

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))

REPLICAS = 3
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 5, generator=generator, dtype=torch.float32)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Flow(IterableDataset):
    def __init__(self, count, seed=0):
        self.samples = samples(count, seed)

    def __iter__(self):
        return iter(self.samples)


def dealt_in_pairs(count):
    """Streams that give the replicas the batches that they would get of `samples(count)`."""

    def make(replica, replicas):
        return [each for i, each in enumerate(samples(count)) if i // 2 % replicas == replica]

    return ballast.Stream(make)


class Model(pl.LightningModule):
    def __init__(self, norm=True, schedule="step", lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(5, 8, bias=False), middle, nn.Tanh(), nn.Linear(8, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.average = torchmetrics.MeanMetric()
        self.scores = torchmetrics.MetricCollection(
            {
                "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
                "precision": torchmetrics.Precision("multiclass", num_classes=3, average="macro"),
                "recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro"),
            }
        )
        self.labels, self.guesses = [], {}

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        logits = self(inputs)
        losses = F.cross_entropy(logits, labels, reduction="none")
        self.accuracy(logits, labels)
        self.average.update(logits.detach().round().flatten())
        self.labels.append(labels)
        self.log("loss", losses.mean(), on_epoch=True, prog_bar=True)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log("worst", losses.max(), on_step=False, on_epoch=True, reduce_fx=max)
        self.log("seen", float(len(labels)), on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": losses.mean(), "logits": logits.detach()}

    def on_train_epoch_end(self):
        labels = torch.cat(self.labels).double()
        self.log("label_order", labels @ torch.arange(len(labels)).double())
        self.log("average", self.average.compute())
        self.labels.clear()
        self.average.reset()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        inputs, labels = batch
        logits = self(inputs)
        self.scores.update(logits, labels)
        self.guesses.setdefault(dataloader_idx, []).append(logits[:, 0])
        self.log("val_loss", F.cross_entropy(logits, labels), sync_dist=True)
        self.log("val_index", float(batch_idx))
        self.log_dict(self.scores)
        return logits

    def on_validation_epoch_end(self):
        for number, guesses in self.guesses.items():
            self.log(f"guess_order_{number}", torch.cat(guesses).cumsum(0).mean())
        self.guesses.clear()

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.SGD(trained, self.hparams.lr, momentum=0.9)
        kinds, schedule = torch.optim.lr_scheduler, self.hparams.schedule
        if schedule == "plateau":
            scheduler = kinds.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return [optimizer], [{"scheduler": scheduler, "monitor": "val_loss"}]
        length = self.trainer.estimated_stepping_batches
        scheduler = kinds.CosineAnnealingLR(optimizer, length if 0 < length < 1e6 else 20)
        return [optimizer], [{"scheduler": scheduler, "interval": schedule}]


class Thaw(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        self.rows.append(metrics | {"step": step})


def hooks_of(kind):
    names = [name for name, each in vars(kind).items() if inspect.isfunction(each)]
    return [name for name in names if not name.startswith("_")]


def tracer(seen):
    """A callback that notes each hook with the Trainer's counters, and each batch's output."""

    def hook(name):
        def note(trainer, module, *args, **kwargs):
            seen.hooks.append((name, trainer.current_epoch, trainer.global_step))
            if name.endswith("batch_end"):
                batches = trainer.num_training_batches if trainer.training else None
                seen.hooks.append((args[2:], batches, trainer.is_last_batch))
                seen.outputs.append(args[0])

        return note

    names = [name for name in hooks_of(pl.Callback) if not name.endswith(("dict", "checkpoint"))]
    return pl.callbacks.LambdaCallback(**{name: hook(name) for name in names})


def train(
    on_ballast,
    folder,
    model=Model,
    callbacks=list,
    size=29,
    validation=(14,),
    drop_last=False,
    streams=False,
    training=None,
    **settings,
):
    """With Lightning alone, one process takes the batches of all the replicas."""
    seen = types.SimpleNamespace(hooks=[], outputs=[])
    torch.manual_seed(0)
    seen.model, logger = model(), Rows()
    usual = {"max_epochs": 2, "precision": "64-true", "log_every_n_steps": 1, "logger": logger}
    usual |= {"enable_checkpointing": False, "default_root_dir": folder}
    seen.trainer = pl.Trainer(callbacks=[tracer(seen), *callbacks()], **QUIET | usual | settings)
    batch_size = 2 if on_ballast else 2 * REPLICAS
    make = Flow if streams else samples
    data = dealt_in_pairs(size) if streams and on_ballast else make(size)
    loader = DataLoader(data, batch_size, drop_last=drop_last)
    others = [DataLoader(make(count, count), batch_size) for count in validation]
    if on_ballast:
        training = {"replicas": REPLICAS} | (training or {})
        ballast.lightning.fit(seen.trainer, seen.model, loader, others or None, **training)
    else:
        seen.trainer.fit(seen.model, loader, others or None)
    seen.rows = logger.rows
    return seen
