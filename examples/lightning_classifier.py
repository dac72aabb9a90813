"""A Lightning image classifier. Its plain form calls trainer.fit, and does not import ballast.

ballast run --workers 1:4 -- python examples/lightning_classifier.py
"""

import argparse
from typing import Any

import lightning as L
import shapes
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

import ballast.lightning

Batch = list[torch.Tensor]


class Shapes(L.LightningDataModule):
    def __init__(self, pictures: int, batch_size: int, shuffle: bool) -> None:
        super().__init__()
        self.pictures, self.batch_size, self.shuffle = pictures, batch_size, shuffle

    def setup(self, stage: str) -> None:
        whole = TensorDataset(*shapes.pictures(self.pictures, seed=0))
        self.train_set, self.val_set = random_split(whole, [0.8, 0.2])

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_set, self.batch_size, shuffle=self.shuffle)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val_set, self.batch_size)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(*shapes.pictures(self.pictures // 5, seed=1)), 64)


class Classifier(L.LightningModule):
    def __init__(self, lr: float, dropout: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        head = nn.Linear(shapes.FEATURES, shapes.CLASSES)
        self.net = nn.Sequential(shapes.make_backbone(), nn.Dropout(dropout), head)
        self.train_accuracy = MulticlassAccuracy(shapes.CLASSES, average="micro")
        self.val_accuracy = self.train_accuracy.clone()
        self.test_accuracy = self.train_accuracy.clone()

    def score(self, batch: Batch, stage: str) -> torch.Tensor:
        pictures, labels = batch
        logits, accuracy = self.net(pictures), getattr(self, f"{stage}_accuracy")
        loss = F.cross_entropy(logits, labels)
        accuracy(logits, labels)
        self.log(f"{stage}_loss", loss, on_epoch=True, prog_bar=True)
        self.log(f"{stage}_accuracy", accuracy, on_epoch=True)
        return loss

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        return self.score(batch, "train")

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.score(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.score(batch, "test")

    def configure_optimizers(self) -> Any:
        lr, steps = self.hparams["lr"], int(self.trainer.estimated_stepping_batches)
        optimizer = torch.optim.SGD(self.parameters(), lr, momentum=0.9, weight_decay=5e-4)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pictures", type=int, default=4000)
parser.add_argument("--batch-size", type=int, default=32, help="for each GPU")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--no-shuffle", action="store_true")
parser.add_argument("--precision", default="32-true")
parser.add_argument("--out", default="runs")
args = parser.parse_args()

L.seed_everything(0)
model = Classifier(lr=0.1, dropout=args.dropout)
data = Shapes(args.pictures, args.batch_size, shuffle=not args.no_shuffle)
trainer = L.Trainer(
    max_epochs=args.epochs,
    precision=args.precision,
    gradient_clip_val=1.0,
    logger=CSVLogger(args.out),
    log_every_n_steps=1,
    callbacks=[
        ModelCheckpoint(monitor="val_loss"),
        EarlyStopping("val_loss", patience=5),
        LearningRateMonitor(),
    ],
)
ballast.lightning.fit(trainer, model, datamodule=data)
trainer.test(model, datamodule=data, ckpt_path="best")
