"""Takes the place of Trainer.fit, and calls the same hooks."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ballast import _data, _process
from ballast._errors import PermanentError
from ballast._framework import FrameworkRun
from ballast._run import Step
from ballast.lightning import _checks, _loaders, _prepare, _settings, _steps, _strategy, _support
from ballast.lightning._library import CALLER, Library
from ballast.lightning._loaders import Loader
from ballast.lightning._loop import Loop
from ballast.lightning._output import Output
from ballast.lightning._state import TrainerState
from ballast.lightning._support import refuse


def fit(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    ckpt_path: Any = None,
    weights_only: bool | None = None,
    **training: Any,
) -> None:
    """Does what `trainer.fit(model, ...)` would on `replicas` GPUs, on any number of workers.

    It returns on every worker once training has finished and is saved.

    Args:
        **training: Any field of the job spec's `training`, such as `replicas`. These win over the
            Trainer's settings, and the spec's win over both.
    """
    with _process.giving_up():
        library = Library(trainer)
        given = {"ckpt_path": ckpt_path or trainer.ckpt_path, "weights_only": weights_only}
        for name, advice in _support.FIT.refused.items():
            if given[name] is not None:
                refuse(f"`{name}`", advice)
        if isinstance(train_dataloaders, library.pl.LightningDataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        if datamodule is not None and (train_dataloaders, val_dataloaders) != (None, None):
            raise PermanentError(f"{CALLER} takes a data module or loaders, not both")
        fitting = _Fit(library, trainer, model, training)
        fitting.attach(train_dataloaders, val_dataloaders, datamodule)
        fitting.run()


class _Fit:
    def __init__(
        self, library: Library, trainer: Any, model: Any, training: Mapping[str, Any]
    ) -> None:
        self._library, self._trainer, self._training = library, trainer, training
        if not isinstance(getattr(model, "_orig_mod", model), library.pl.LightningModule):
            raise PermanentError(
                f"{CALLER} takes a {library.pl.__name__}.LightningModule with this Trainer, not a "
                f"{type(model).__name__}"
            )
        # As in Trainer.fit, a compiled module's steps are compiled in place.
        self._module = library.pl.utilities.compile._maybe_unwrap_optimized(model)
        _checks.check_trainer(library, trainer, training)
        _checks.check_module(library, self._module)
        self._devices = trainer.num_devices * trainer.num_nodes
        self._strategy = _strategy.install(
            library, trainer, training.get("replicas", self._devices)
        )

    def attach(self, train: Any, validation: Any, datamodule: Any) -> None:
        pl, trainer, module = self._library.pl, self._trainer, self._module
        states = pl.trainer.states
        trainer.state.fn, trainer.state.status = (
            states.TrainerFn.FITTING,
            states.TrainerStatus.RUNNING,
        )
        trainer.training, trainer.should_stop = True, False
        self._strategy.connect(module)
        trainer._data_connector.attach_data(
            module, train_dataloaders=train, val_dataloaders=validation, datamodule=datamodule
        )
        pl.utilities.parsing.clean_namespace(module.hparams)
        trainer._callback_connector._attach_model_callbacks()
        _checks.check_callbacks(self._library, trainer)
        trainer.fit_loop.min_epochs, trainer.fit_loop.max_epochs = (
            pl.loops.utilities._parse_loop_limits(
                trainer.min_steps,
                trainer.max_steps,
                trainer.min_epochs,
                trainer.max_epochs,
                trainer,
            )
        )
        pl.trainer.configuration_validator._verify_loop_configurations(trainer)

    def run(self) -> None:
        trainer, states = self._trainer, self._library.pl.trainer.states
        try:
            with contextlib.ExitStack() as stack:
                self._train(stack)
            trainer._teardown()
            self._call("on_fit_end")
            self._library.call._call_teardown_hook(trainer)
            trainer.state.status = states.TrainerStatus.FINISHED
        except BaseException as error:
            self._library.call._interrupt(trainer, error)
            raise
        finally:
            trainer.state.stage = None

    def _call(self, hook: str) -> None:
        self._library.call._call_callback_hooks(self._trainer, hook)
        self._library.call._call_lightning_module_hook(self._trainer, hook)

    def _train(self, stack: contextlib.ExitStack) -> None:
        library, trainer, strategy = self._library, self._trainer, self._strategy
        call, stage, source = library.call, trainer.state.fn, trainer.fit_loop._data_source
        output = Output(library, trainer)

        # The job cannot be joined without the batch size, so what gives the loader comes first.
        seed = _settings.settle_seed(self._training)
        trainer._data_connector.prepare_data = _prepare.Preparation(library, trainer)
        trainer._data_connector.prepare_data()
        strategy.asked.clear()
        if trainer.datamodule is not None:
            call._call_lightning_datamodule_hook(trainer, "setup", stage=stage)
        if is_set_up := source.instance is self._module:
            call._call_lightning_module_hook(trainer, "setup", stage=stage)
        loader = source.dataloader()
        _loaders.check_training(loader, trainer)
        own = _settings.of_trainer(trainer, loader, seed)
        run = FrameworkRun(CALLER, own, self._training)
        stack.callback(run.close)
        stack.callback(self._leave, run)
        _checks.check_data_hooks(strategy, loader, run.settings.replicas)
        self._enter(run, stack)

        strategy.on_new_main = output.open_loggers
        output.open_loggers()
        call._call_callback_hooks(trainer, "setup", stage=stage)
        if not is_set_up:
            call._call_lightning_module_hook(trainer, "setup", stage=stage)
        call._call_configure_model(trainer)
        stand_in, job_steps = self._set_data(run, loader)
        _settings.apply_length(trainer, run, own)
        trainer._logger_connector.reset_results()
        trainer._logger_connector.reset_metrics()
        strategy.setup(trainer)
        self._call("on_fit_start")
        if trainer.enable_autolog_hparams:
            library.pl.loggers.utilities._log_hyperparams(trainer)

        # A new worker runs all this too, and then takes the job's state over it.
        steps = strategy.steps = _steps.Steps(library, trainer, run)
        # This gives each callback the module's `log` as it is at that moment.
        share_log = trainer._callback_connector._attach_model_logging_functions
        stack.callback(share_log)
        stack.enter_context(steps.intercepting())
        share_log()
        run.track(model=self._module)
        self._module.zero_grad()
        with library.pl.utilities.seed.isolate_rng(include_cuda=False):
            trainer._run_sanity_check()
        stack.enter_context(torch.autograd.set_detect_anomaly(trainer._detect_anomaly))
        trainer.fit_loop.reset()
        trainer.fit_loop.on_run_start()
        steps.metrics.drop_caches()
        state = TrainerState(library, trainer, steps)
        self._track(run, state)
        run.warm_up_if_compiled(steps.warming_up)
        Loop(trainer, run, steps, state, output).train(job_steps, stand_in)
        trainer.fit_loop.on_run_end()

    def _enter(self, run: FrameworkRun, stack: contextlib.ExitStack) -> None:
        library, strategy = self._library, self._strategy
        _settings.tell_of_devices(run, self._devices)
        strategy.join(run)
        if run.device.type == "cuda":
            strategy.accelerator = library.pl.accelerators.CUDAAccelerator()
        strategy.precision_plugin = _settings.precision_plugin(library, run, is_training=True)
        if run.settings.float64:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        for layer in self._module.modules():
            if isinstance(layer, library.pl.LightningModule):
                layer._device = run.device

    def _leave(self, run: FrameworkRun) -> None:
        """From now on, each worker computes everything alone."""
        strategy = self._strategy
        strategy.run, strategy.steps, strategy.replicas = None, None, 1
        strategy.precision_plugin = _settings.precision_plugin(self._library, run, False)

    def _set_data(self, run: FrameworkRun, loader: Any) -> tuple[Loader, Iterable[Step]]:
        trainer, settings = self._trainer, run.settings
        samples = settings.global_batch / trainer.accumulate_grad_batches
        stand_in = trainer.fit_loop._data_source.instance = Loader(loader, loader.dataset, samples)
        trainer.fit_loop.setup_data()
        if trainer.num_training_batches == 0:
            refuse("a train_dataloader with no batch", f"One needs {samples:g} samples")
        if trainer.enable_validation:
            source = trainer.fit_loop.epoch_loop.val_loop._data_source
            source.instance = _loaders.for_validation(source.dataloader(), trainer, settings)
        collate = _steps.counting(loader.collate_fn)
        if _data.is_stream(loader.dataset):
            return stand_in, run.train_steps(loader.dataset, collate)
        return stand_in, run.train_steps(
            loader.dataset,
            collate,
            shuffle=bool(_data.shuffles(loader)),
            epoch_samples=stand_in.samples_in(trainer.num_training_batches),
        )

    def _track(self, run: FrameworkRun, state: TrainerState) -> None:
        (optimizer,) = self._trainer.optimizers
        if isinstance(optimizer, self._library.pl.core.optimizer._MockOptimizer):
            refuse("a module with no optimizer", "Return one from configure_optimizers")
        configs = self._trainer.lr_scheduler_configs
        schedulers = {f"scheduler_{i}": each.scheduler for i, each in enumerate(configs)}
        run.track(optimizer=optimizer, trainer=state, **schedulers)
