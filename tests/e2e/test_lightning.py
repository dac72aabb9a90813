"""ballast.lightning.fit with no cluster, against Lightning's own fit on the whole batch."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from support.lightning_parts import QUIET, REPLICAS, Model, Thaw, pl, samples, train
from torch.utils.data import DataLoader, random_split

import ballast

pytestmark = pytest.mark.filterwarnings("ignore")
callbacks = pl.callbacks


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


def compare(folder, **options):
    ours, theirs = train(True, folder / "ours", **options), train(False, folder / "its", **options)
    assert ours.hooks == theirs.hooks
    close = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-10)
    close(ours.model.state_dict(), theirs.model.state_dict())
    close(ours.outputs, theirs.outputs)
    # Lightning and torchmetrics keep some of these in float32.
    torch.testing.assert_close(ours.rows, theirs.rows, rtol=1e-6, atol=1e-7)
    assert ours.trainer.callback_metrics.keys() == theirs.trainer.callback_metrics.keys()
    assert ours.trainer.global_step > 0
    return ours, theirs


def stop_at(step):
    def stop(trainer, *_):
        trainer.should_stop |= trainer.global_step == step

    return callbacks.LambdaCallback(on_train_batch_end=stop)


class Lbfgs(Model):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def on_train_epoch_end(self):
        pass

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


class Hooked(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 1, batch[1]]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 2, batch[1]]

    def on_after_backward(self):
        self.net[3].bias.grad.mul_(3)

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(pl.utilities.grad_norm(self, 2))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("from_hook", outputs["loss"], on_epoch=True)

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.log("hits", (outputs.argmax(1) == batch[1]).double().mean())

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        self.net[0].weight.data.clamp_(-0.3, 0.3)


class Correlated(Model):
    """Metrics whose states cannot be added up."""

    def __init__(self):
        super().__init__()
        self.pearson = torchmetrics.PearsonCorrCoef()
        each = torchmetrics.Accuracy("multiclass", num_classes=3, average=None)
        self.by_class = torchmetrics.ClasswiseWrapper(each)

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.pearson.update(logits[:, 0], batch[0][:, 0])
        self.by_class(logits, batch[1])
        return logits

    def on_validation_epoch_end(self):
        self.log_dict({"pearson": self.pearson.compute(), **self.by_class.compute()})


CASES = {
    "a dataset that the batch does not divide": {},
    "a last batch with fewer samples than replicas": {"size": 26, "validation": [7]},
    "drop_last, and a schedule by epoch": {
        "drop_last": True,
        "model": lambda: Model(schedule="epoch"),
    },
    "accumulation": {
        "accumulate_grad_batches": 2,
        "model": lambda: Model(norm=False),
        "size": 36,
        "val_check_interval": 4,
    },
    "clipping by norm": {"gradient_clip_val": 0.1},
    "clipping by value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "limits": {"limit_train_batches": 3, "limit_val_batches": 0.7, "num_sanity_val_steps": -1},
    "several validation loaders": {"validation": [14, 9], "val_check_interval": 0.5},
    "validation by steps": {"check_val_every_n_epoch": None, "val_check_interval": 3},
    "validation in some epochs": {"check_val_every_n_epoch": 2, "log_every_n_steps": 2},
    "no validation": {"validation": []},
    "max_steps": {"max_epochs": None, "max_steps": 7},
    "max_epochs before max_steps": {"max_steps": 50},
    "fast_dev_run": {"fast_dev_run": 2},
    "a plateau": {
        "max_epochs": 3,
        "model": lambda: Model(schedule="plateau"),
        "callbacks": lambda: [callbacks.LearningRateMonitor()],
    },
    "early stopping": {
        "max_epochs": -1,
        "callbacks": lambda: [callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)],
    },
    "min_steps": {"max_epochs": 4, "min_steps": 8, "callbacks": lambda: [stop_at(2)]},
    "fine-tuning": {"model": lambda: Model(schedule="plateau"), "callbacks": lambda: [Thaw()]},
    "a moving average": {"callbacks": lambda: [callbacks.EMAWeightAveraging(decay=0.5)]},
    "a closure": {"model": Lbfgs, "max_epochs": 1},
    "hooks of the module": {"model": Hooked},
    "other metrics": {"model": Correlated},
    "streams": {"streams": True, "model": Hooked},
    "streams, by steps": {
        "streams": True,
        "max_steps": 8,
        "val_check_interval": 2,
        "limit_val_batches": 2,
    },
    "detect_anomaly": {"detect_anomaly": True, "max_epochs": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_lightning_on_the_whole_batch(tmp_path, case):
    compare(tmp_path, **CASES[case])


@pytest.mark.long
def test_pytorch_lightning_works_as_lightning_does():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-m", "not long"]
    subprocess.run(command, env=os.environ | {"LIGHTNING_PACKAGE": "pytorch_lightning"}, check=True)


def test_checkpoints_open_in_lightning_and_the_trainer_goes_on_to_test(tmp_path):
    def savers():
        return [callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)]

    ours, theirs = compare(tmp_path, callbacks=savers, enable_checkpointing=True, max_epochs=3)
    results, loader = [], DataLoader(samples(10, 5), 4)
    for each in ours, theirs:
        trainer, saver = each.trainer, each.trainer.checkpoint_callback
        best = Model.load_from_checkpoint(saver.best_model_path)
        assert best.hparams == each.model.hparams
        trainer.save_checkpoint(tmp_path / "by-hand.ckpt")
        by_hand = torch.load(tmp_path / "by-hand.ckpt")
        each.files = sorted(os.listdir(saver.dirpath)), by_hand["loops"]["fit_loop"]
        results.append(
            [
                best.state_dict(),
                by_hand["optimizer_states"][0]["state"],
                trainer.test(each.model, loader, ckpt_path="best", verbose=False),
                trainer.validate(each.model, loader, verbose=False),
                trainer.predict(each.model, loader),
            ]
        )
    assert ours.files == theirs.files
    assert len(ours.files[0]) == 3
    torch.testing.assert_close(*results)


def test_a_job_starts_from_a_lightning_checkpoint(tmp_path):
    earlier = train(False, tmp_path)
    earlier.trainer.save_checkpoint(tmp_path / "earlier.ckpt")
    start = {"init_from": {"path": tmp_path / "earlier.ckpt"}}
    later = train(True, tmp_path, lambda: Model(lr=0.0), training=start, max_epochs=1)
    torch.testing.assert_close(*(dict(each.model.named_parameters()) for each in (later, earlier)))


def test_a_step_whose_loss_is_not_finite_changes_no_weight(tmp_path):
    class Overflowing(Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)["loss"] * (torch.inf if batch_idx else 1)
            self.log("scaled", loss)
            return loss

    options = {"model": lambda: Overflowing(norm=False, schedule="epoch"), "max_epochs": 1}
    ours = train(True, tmp_path, limit_train_batches=2, **options)
    theirs = train(False, tmp_path, limit_train_batches=1, **options)
    assert ours.trainer.callback_metrics["scaled"] == torch.inf
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


def test_ddp_launches_nothing_and_its_devices_do_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    spread = train(True, tmp_path, devices=4, strategy="ddp", sync_batchnorm=True)
    spread.trainer.test(spread.model, DataLoader(samples(4), 2), verbose=False)
    assert not torch.distributed.is_initialized()
    plain = train(True, tmp_path)
    torch.testing.assert_close(spread.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"precision": "32-true"}, torch.float32),
        ({"precision": "bf16-mixed"}, torch.bfloat16),
        # Lightning turns 16-mixed into bf16-mixed on a CPU.
        ({"precision": "32-true", "training": {"precision": "float16"}}, torch.float16),
    ],
)
def test_the_steps_run_in_the_precision_that_was_asked_for(tmp_path, settings, dtype):
    seen = train(True, tmp_path, **settings)
    logits = [each["logits"] if isinstance(each, dict) else each for each in seen.outputs]
    assert {each.dtype for each in logits} == {dtype}
    assert seen.model.net[0].weight.dtype == torch.float32
    losses = [row["loss_epoch"] for row in seen.rows if "loss_epoch" in row]
    assert losses[1] < losses[0]


def test_the_jobs_length_and_batch_replace_the_trainers(tmp_path):
    ours = train(True, tmp_path, training={"steps": 7, "replicas": 2, "global_batch": 6})
    theirs = train(False, tmp_path, max_epochs=None, max_steps=7)
    assert (ours.trainer.global_step, ours.trainer.estimated_stepping_batches) == (7, 7)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


def test_a_short_last_step_under_accumulation_is_the_mean_over_its_samples(tmp_path):
    model = functools.partial(Model, norm=False)
    ours = train(True, tmp_path, model, accumulate_grad_batches=2, size=27, validation=[])
    torch.manual_seed(0)
    theirs = model()
    trainer = pl.Trainer(max_epochs=2, precision="64-true", barebones=True, accelerator="cpu")
    trainer.fit(theirs, DataLoader(samples(27), 4 * REPLICAS))
    torch.testing.assert_close(ours.model.state_dict(), theirs.state_dict(), rtol=0, atol=1e-10)


def test_max_time_ends_a_job_with_no_other_end(tmp_path):
    seen = train(True, tmp_path, max_epochs=None, max_time={"milliseconds": 300})
    assert seen.trainer.should_stop
    assert seen.trainer.global_step > 0


def test_all_gather_in_a_step_gives_every_replicas_tensor_with_its_gradient(tmp_path):
    class Contrastive(Lbfgs):
        configure_optimizers = Model.configure_optimizers

        def training_step(self, batch):
            everyone = self.all_gather(self(batch[0]), sync_grads=True).reshape(-1, 3)
            return (everyone @ everyone.T).logsumexp(1).mean()

    compare(tmp_path, model=Contrastive, drop_last=True)


class Split(pl.LightningDataModule):
    def prepare_data(self):
        self.prepared = self.trainer.is_global_zero

    def setup(self, stage):
        self.parts = random_split(samples(30), [24, 6])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 12 // self.trainer.world_size, shuffle=True)


def test_a_data_module_of_a_script_with_no_seed_splits_alike_every_time():
    modules = [Split(), Split()]
    for data in modules:
        torch.seed()
        trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **QUIET)
        ballast.lightning.fit(trainer, Model(), data, replicas=REPLICAS)
        assert (data.prepared, trainer.global_step) == (True, 2)
    assert modules[0].parts[0].indices == modules[1].parts[0].indices


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_the_default_logger_the_summary_and_a_progress_bar_work(tmp_path, capsys, bar):
    shown = {"enable_progress_bar": True, "enable_model_summary": True, "logger": True}
    train(True, tmp_path, callbacks=lambda: [getattr(callbacks, bar)()], **shown)
    printed = capsys.readouterr().out
    assert "Trainable params" in printed
    assert "5/5" in printed
    (events,) = Path(tmp_path, "lightning_logs/version_0").glob("events.*")
    assert b"val_loss" in events.read_bytes()
