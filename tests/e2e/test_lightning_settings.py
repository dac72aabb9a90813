"""Each of Lightning's settings is honoured, refused by name, or without effect for a reason."""

import collections
import inspect
import re

import pytest
import torch
import torchmetrics
from support.lightning_parts import QUIET, Flow, Model, hooks_of, pl, samples
from support.scripts import EXAMPLES
from torch.utils.data import BatchSampler, DataLoader, Subset, WeightedRandomSampler

import ballast
from ballast.lightning import _support

pytestmark = pytest.mark.filterwarnings("ignore")
PAGE = EXAMPLES.parent / "docs/lightning.md"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self"}


def all_hooks():
    hooks = pl.core.hooks
    kinds = pl.Callback, hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks
    # The module's other methods are for the script to call.
    pattern = r"on_.*|configure_.*|.*_step|optimizer_.*|backward|.*state_dict"
    own = hooks_of(pl.LightningModule) + hooks_of(pl.LightningDataModule)
    return {x for kind in kinds for x in hooks_of(kind)} | {
        x for x in own if re.fullmatch(pattern, x)
    }


LISTS = {
    "TRAINER": lambda: arguments(pl.Trainer.__init__),
    "FIT": lambda: arguments(pl.Trainer.fit),
    "LOADER": lambda: arguments(DataLoader.__init__),
    "LOG": lambda: arguments(pl.LightningModule.log),
    "HOOKS": all_hooks,
    "CALLBACKS": lambda: set(pl.callbacks.__all__),
}


@pytest.mark.parametrize("table", LISTS)
def test_every_name_of_the_library_is_classified_once(table):
    support = getattr(_support, table)
    names = [*support.honoured, *support.refused, *support.no_effect]
    assert sorted(names) == sorted(LISTS[table]())
    assert [name for name in support.refused if name not in PAGE.read_text()] == []


def test_fit_takes_the_arguments_of_lightnings_in_their_order():
    ours = list(inspect.signature(ballast.lightning.fit).parameters)
    assert ours[1:-1] == list(inspect.signature(pl.Trainer.fit).parameters)[1:]


def fit(model=Model, loader=None, given=None, **settings):
    usual = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    trainer = pl.Trainer(**QUIET | usual | settings)
    loaders = loader if loader is not None else DataLoader(samples(8), 2), DataLoader(samples(4), 2)
    ballast.lightning.fit(trainer, model(), *loaders, **{"replicas": 2} | (given or {}))


def having(**members):
    return {"model": type("Changed", (Model,), members)}


def doing(action, hook="training_step", **attributes):
    """A module with those attributes, whose step does that first."""

    def start(self):
        Model.__init__(self)
        vars(self).update(attributes)

    def step(self, batch, batch_idx):
        action(self)
        return getattr(Model, hook)(self, batch, batch_idx)

    return having(__init__=start, **{hook: step})


def loading(**options):
    return {"loader": DataLoader(samples(8), **options)}


def callback(name, *args, **options):
    return {"callbacks": [getattr(pl.callbacks, name)(*args, **options)]}


class Meter:
    def __init__(self):
        self.count = 0

    def update(self):
        self.count += 1


REFUSED = {
    "benchmark": lambda: {"benchmark": True},
    "model_registry": lambda: {"model_registry": "name"},
    "overfit_batches": lambda: {"overfit_batches": 2},
    "profiler": lambda: {"profiler": "simple"},
    "reload_dataloaders_every_n_epochs": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "val_check_interval": lambda: {"val_check_interval": "00:00:01:00"},
    "max_epochs=0": lambda: {"max_epochs": 0},
    "bf16-true": lambda: {"precision": "bf16-true"},
    "Own": lambda: {"plugins": [type("Own", (pl.plugins.Precision,), {})()]},
    "AsyncCheckpointIO": lambda: {"plugins": [pl.plugins.AsyncCheckpointIO()]},
    "ddp_comm_hook": lambda: {"strategy": pl.strategies.DDPStrategy(ddp_comm_hook=print)},
    "use_distributed_sampler": lambda: {"use_distributed_sampler": False},
    "ckpt_path": lambda: {"given": {"ckpt_path": "last"}},
    "weights_only": lambda: {"given": {"weights_only": True}},
    "batch_sampler": lambda: loading(batch_sampler=BatchSampler(range(8), 2, False)),
    "worker_init_fn": lambda: loading(worker_init_fn=print),
    "batch_size=None": lambda: loading(batch_size=None),
    "WeightedRandomSampler": lambda: loading(sampler=WeightedRandomSampler([1] * 8, 8)),
    "drop_last=True over a stream": lambda: {"loader": DataLoader(Flow(8), 2, drop_last=True)},
    "limit_train_batches": lambda: {"loader": DataLoader(Flow(8), 2), "limit_train_batches": 1},
    "no batch": lambda: loading(batch_size=5, drop_last=True),
    "a list as train_dataloader": lambda: {"loader": [DataLoader(samples(8))] * 2},
    "manual optimization.*ballast.init": lambda: having(automatic_optimization=False),
    "backward": lambda: having(backward=lambda self, loss: loss.backward()),
    "dataloader_iter": lambda: having(training_step=lambda self, dataloader_iter: None),
    "no loss": lambda: having(training_step=lambda self, batch: None),
    "no optimizer": lambda: having(configure_optimizers=lambda self: None),
    "-1 from on_train_batch_start": lambda: having(on_train_batch_start=lambda *_: -1),
    "reads a training `batch`": lambda: having(on_train_batch_start=lambda _, batch, i: batch[0]),
    "training mode": lambda: having(on_validation_model_eval=lambda self: None),
    "enable_graph": lambda: doing(lambda self: self.log("x", 1.0, enable_graph=True)),
    "rank_zero_only": lambda: doing(lambda self: self.log("x", 1.0, rank_zero_only=True)),
    "sync_dist_group": lambda: doing(lambda self: self.log("x", 1.0, sync_dist_group="group")),
    "self.accuracy.compute": lambda: doing(lambda self: self.accuracy.compute()),
    "changes self.count": lambda: doing(lambda m: setattr(m, "count", m.count + 1), count=0),
    "changes self.hits": lambda: doing(lambda m: m.hits.add_(1), hits=torch.zeros(3)),
    "changes self.sums": lambda: doing(
        lambda m: m.sums.update("a"), "validation_step", sums=collections.Counter()
    ),
    "changes self.meter": lambda: doing(
        lambda m: m.meter.update(), "validation_step", meter=Meter()
    ),
    "the metric self.plain": lambda: doing(print, plain={"x": torchmetrics.SumMetric()}),
    "BatchSizeFinder": lambda: callback("BatchSizeFinder"),
    "GradientAccumulationScheduler": lambda: callback("GradientAccumulationScheduler", {1: 2}),
    "LearningRateFinder": lambda: callback("LearningRateFinder"),
    "ModelPruning": lambda: callback("ModelPruning", "l1_unstructured"),
    "OnExceptionCheckpoint": lambda: (
        callback("OnExceptionCheckpoint", ".") | {"enable_checkpointing": True}
    ),
    "save_on_exception": lambda: (
        callback("ModelCheckpoint", save_on_exception=True) | {"enable_checkpointing": True}
    ),
    "SpikeDetection": lambda: callback("SpikeDetection"),
    "StochasticWeightAveraging": lambda: callback("StochasticWeightAveraging", 0.1),
    "ThroughputMonitor": lambda: callback("ThroughputMonitor", len),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name(name):
    with pytest.raises(ballast.PermanentError, match=f"refuses .*{name}"):
        fit(**REFUSED[name]())


class Sharded(pl.LightningDataModule):
    def train_dataloader(self):
        rank, size = self.trainer.global_rank, self.trainer.world_size
        return DataLoader(Subset(samples(8), range(rank, 8, size)))


def test_a_data_hook_that_splits_by_rank_is_refused():
    with pytest.raises(ballast.PermanentError, match=r"splits the data by trainer\.global_rank"):
        ballast.lightning.fit(pl.Trainer(**QUIET), Model(), Sharded(), replicas=2)


def test_all_that_the_tables_refuse_is_tried():
    tables = [getattr(_support, each) for each in LISTS]
    assert {name for table in tables for name in table.refused} <= REFUSED.keys()


@pytest.mark.parametrize("name", ["DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy"])
def test_a_sharding_strategy_is_refused_by_name(name):
    trainer, kind = pl.Trainer(**QUIET), getattr(pl.strategies, name)
    # Making one takes its own package, or a GPU.
    trainer._accelerator_connector.strategy = kind.__new__(kind)
    with pytest.raises(ballast.PermanentError, match=f"refuses the strategy {name}"):
        ballast.lightning.fit(trainer, Model())


def test_a_lightning_that_lacks_a_private_name_is_named(monkeypatch):
    monkeypatch.delattr(pl.trainer.call, "_interrupt")
    with pytest.raises(ballast.PermanentError, match=r"has no .*call\._interrupt"):
        fit()


def test_an_attribute_that_a_step_only_sets_is_undone_with_a_warning(capfd):
    seen = []
    options = doing(lambda self: setattr(self, "latest", torch.ones(1)), latest=None)
    hook = callback("LambdaCallback", on_train_end=lambda _, module: seen.append(module.latest))
    fit(**options, **hook)
    assert seen == [None]
    assert "a step sets self.latest" in capfd.readouterr().err


def test_an_exception_reaches_the_callbacks_and_the_caller_and_lightning_is_as_before():
    seen, log = [], pl.LightningModule.log
    hook = callback("LambdaCallback", on_exception=lambda *args: seen.append(args[-1]))
    with pytest.raises(ZeroDivisionError):
        fit(**doing(lambda self: 1 / 0), **hook, precision="64-true")
    assert list(map(type, seen)) == [ZeroDivisionError]
    assert (pl.LightningModule.log, torch.get_default_dtype()) == (log, torch.float32)
