"""The private names of PyTorch that Ballast leans on. A release may move any of them."""

import operator

import torch
from torch import nn

from ballast._errors import PermanentError


def _require(owner: object, label: str, *names: str) -> None:
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise PermanentError(
                f"PyTorch {torch.__version__} has no {label}.{name}, which Ballast needs. Use a "
                "PyTorch that this Ballast serves"
            ) from None


def check() -> None:
    _require(
        torch,
        "torch",
        "_C._jit_set_profiling_mode",
        "_C._set_graph_executor_optimize",
        "jit._fuser.optimized_execution",
        "nn.functional._verify_batch_size",
    )
    _require(nn.Module(), "nn.Module", "_buffers", "_modules", "_non_persistent_buffers_set")
    _require(nn.LazyLinear(1), "nn.LazyLinear", "_initialize_hook")
    _require(torch.ops.aten.add_.Tensor, "ops.OpOverload", "_schema")


def check_compiler() -> None:
    """How what is compiled gets recognised. Only the self-test asks, because this takes seconds."""
    _require(torch.compile(nn.Identity()), "torch.compile(module)", "_orig_mod")
    _require(torch.compile(lambda x: x), "torch.compile(function)", "_torchdynamo_orig_callable")
