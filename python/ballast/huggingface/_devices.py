"""Keeps a Trainer to the worker's own device. A worker sees its node's other GPUs too."""

from transformers import Trainer, TrainingArguments

from ballast import _process
from ballast._errors import PermanentError
from ballast._framework import FrameworkRun


def count_one_gpu_in_a_worker() -> None:
    """TRL's trainers refuse several GPUs as they are made, which is before `train` is called."""
    if not _process.is_alone():
        count = TrainingArguments.n_gpu.fget
        TrainingArguments.n_gpu = property(lambda args: min(count(args), 1))


def use_one_gpu(trainer: Trainer) -> None:
    """With more, the Trainer would multiply its batch and use DataParallel."""
    trainer.args._n_gpu = min(trainer.args.n_gpu, 1)
    trainer._train_batch_size = trainer.args.train_batch_size


def check(trainer: Trainer, run: FrameworkRun) -> None:
    if trainer.args.device.type != run.device.type:
        raise PermanentError(
            f"the Trainer is on {trainer.args.device}, and the job on {run.device}. Leave out "
            "use_cpu, or give the job `device: cpu`; with no cluster, empty CUDA_VISIBLE_DEVICES"
        )
    for name, parameter in trainer.model.named_parameters():
        if parameter.device != run.device:
            raise PermanentError(
                f"{name} is on {parameter.device}, and a worker has only {run.device}. Load the "
                "model with no device_map; in TRL, set model_init_kwargs={'device_map': None}"
            )
