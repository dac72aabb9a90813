"""Reads from a trainer's DataLoader what Ballast's own loaders need."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, Subset
from transformers.trainer_utils import seed_worker

from ballast import _data
from ballast._errors import PermanentError
from ballast._framework import FrameworkRun
from ballast._run import Steps


def check_for_training(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        wrong = f"a {type(loader).__name__}, which is no DataLoader"
    elif loader.batch_size is None:
        wrong = "a batch_sampler, or no batch_size"
    elif getattr(loader.worker_init_fn, "func", loader.worker_init_fn) not in (None, seed_worker):
        wrong = "a worker_init_fn"
    elif not _data.is_stream(loader.dataset) and _data.shuffles(loader) is None:
        wrong = f"a {type(loader.sampler).__name__} that may not take every sample once"
    else:
        return
    raise PermanentError(
        f"get_train_dataloader gives {wrong}, which is refused: Ballast deals out the samples. For "
        "an order of your own, write a loop of your own and give run.steps `batches`"
    )


def micro_batch(run: FrameworkRun) -> int:
    """The samples of one pass of all replicas, which is what a Trainer's loaders count in."""
    return int(run.settings.global_batch // run.settings.accumulation)


def epoch_samples(run: FrameworkRun, loader: Any) -> int | None:
    """None for a stream."""
    if _data.is_stream(loader.dataset):
        return None
    size = len(loader.dataset)
    if loader.drop_last and size < micro_batch(run):
        raise PermanentError(
            f"dataloader_drop_last leaves none of the {size} samples, because a batch has "
            f"{micro_batch(run)}"
        )
    return size - size % micro_batch(run) if loader.drop_last else size


def steps(run: FrameworkRun, loader: Any) -> Steps:
    made = run.train_steps(
        loader.dataset,
        loader.collate_fn,
        shuffle=bool(_data.shuffles(loader)),
        epoch_samples=epoch_samples(run, loader),
    )
    if not run.total_steps:
        raise PermanentError(
            "set max_steps: a stream's epochs have no known length, and the scheduler needs one"
        )
    return made


def for_evaluation(loader: Any) -> tuple[Any, int]:
    """The samples in the loader's order, and its batch size. Accelerate may have wrapped it."""
    batches = getattr(loader, "base_dataloader", loader).batch_sampler
    if type(batches) is not BatchSampler:
        raise PermanentError(
            "an evaluation's DataLoader has a batch_sampler or no batch_size, which is refused: "
            "the workers share batches of one size"
        )
    in_order = type(batches.sampler) is SequentialSampler and not batches.drop_last
    if in_order or _data.is_stream(loader.dataset):
        return loader.dataset, batches.batch_size
    return Subset(loader.dataset, [i for batch in batches for i in batch]), batches.batch_size
