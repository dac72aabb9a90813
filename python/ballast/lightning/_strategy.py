"""Lightning's Strategy, for a process that is one of a job's workers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ballast import _passes, _process
from ballast._framework import FrameworkRun
from ballast.lightning._library import Library
from ballast.lightning._loaders import Batch
from ballast.lightning._support import refuse

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy

    from ballast.lightning._steps import Steps
else:
    Strategy = object  # `install` adds that of the script's own package.


class WorkerStrategy(Strategy):
    """It launches no process, and stays on the Trainer, where `test` then runs on one device."""

    strategy_name = "ballast"

    def __init__(self, replicas: int, **parts: Any) -> None:
        """`replicas` is a guess until the job is joined."""
        super().__init__(**parts)
        self.replicas = replicas
        # It stays when training has ended.
        self._joined: FrameworkRun | None = None
        # Which of its properties have been read.
        self.asked: set[str] = set()
        self.device = torch.device("cpu")
        self.is_main = _process.is_alone()
        # These are set only while training.
        self.steps: Steps | None = None
        self.run: FrameworkRun | None = None
        self.on_new_main: Callable[[], None] = lambda: None
        self.in_step = False

    def join(self, run: FrameworkRun) -> None:
        self.run, self.replicas, self._joined = run, run.settings.replicas, run
        self.device, self.is_main = run.device, run.is_main

    def follow_main(self) -> None:
        """After each call into the engine, in which the main worker may have died."""
        if self.run is not None and self.run.is_main != self.is_main:
            self.is_main = self.run.is_main
            self.on_new_main()

    @property
    def _in_pass(self) -> bool:
        return self.steps is not None and self.steps.are_running

    @property
    def root_device(self) -> torch.device:
        return self.device

    @property
    def is_global_zero(self) -> bool:
        return self.is_main

    @property
    def global_rank(self) -> int:
        """A data hook or a pass may seed from it, so there it does not follow the workers."""
        self.asked.add("global_rank")
        return 0 if self.is_main or self._in_pass or self._joined is None else 1

    local_rank = global_rank

    @property
    def world_size(self) -> int:
        self.asked.add("world_size")
        return self.replicas

    def setup_environment(self) -> None:
        """The engine has opened the device."""

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.device)

    def barrier(self, name: str | None = None) -> None:
        """Nothing is waited for here. `save_checkpoint` and `prepare_data` wait by themselves."""

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if src != 0:
            refuse("a broadcast from another rank than 0", "Only the main worker has a rank")
        if self.run is None or not self.in_step or self._in_pass:
            return obj
        shared = self.run.from_main(obj)
        self.follow_main()
        return shared

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self.broadcast(decision))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """A hook has every replica's results already."""
        if self._in_pass:
            refuse("strategy.reduce in a step", "Use self.log or self.all_gather")
        return tensor

    def all_gather(
        self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False
    ) -> torch.Tensor:
        if not self._in_pass:
            return tensor[None]
        return _passes.gather(tensor[None] if sync_grads else tensor[None].detach())

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        is_sharded = self._joined is not None and self._joined.is_sharded
        return {} if is_sharded else super().optimizer_state(optimizer)

    def _without_empty_optimizers(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Lightning then refuses to resume from the file, as from one that has only weights."""
        if self._joined is None or {} not in checkpoint.get("optimizer_states", []):
            return checkpoint
        self._joined.tell_of_missing_optimizer("Lightning's checkpoint files")
        return {key: value for key, value in checkpoint.items() if key != "optimizer_states"}

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        """If the main worker dies before the file is written, its successor writes it."""
        if self._in_pass:
            refuse("save_checkpoint in training_step or validation_step", "Call it in a hook")
        while True:
            written = self.is_main
            if written and not _process.is_replay():
                checkpoint = self._without_empty_optimizers(checkpoint)
                self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)
            if not self.in_step or self.broadcast(written):
                return

    def remove_checkpoint(self, filepath: Any) -> None:
        if not _process.is_replay():
            super().remove_checkpoint(filepath)

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        if isinstance(batch, Batch):
            return batch
        return super().batch_to_device(batch, device, dataloader_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.steps is None:
            return super().training_step(*args, **kwargs)
        return self.steps.train(*args)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.steps is None:
            return super().validation_step(*args, **kwargs)
        return self.steps.validate(*args)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.steps is None:
            return super().backward(closure_loss, *args, **kwargs)
        assert self.lightning_module is not None
        self.precision_plugin.pre_backward(closure_loss, self.lightning_module)
        self.steps.hand_over_gradients()
        return self.precision_plugin.post_backward(closure_loss, self.lightning_module)


def install(library: Library, trainer: Any, replicas: int) -> WorkerStrategy:
    kind = type("BallastStrategy", (WorkerStrategy, library.pl.strategies.Strategy), {})
    strategy: WorkerStrategy = kind(
        replicas,
        accelerator=library.pl.accelerators.CPUAccelerator(),
        checkpoint_io=trainer.strategy.checkpoint_io,
        precision_plugin=trainer.precision_plugin,
    )
    trainer._accelerator_connector.strategy = strategy
    library.pl.utilities.rank_zero_only.rank = 0 if strategy.is_main else 1
    return strategy
