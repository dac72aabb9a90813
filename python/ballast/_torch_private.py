"""The private names of PyTorch that Ballast leans on. A release may move any of them."""

import importlib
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


def check_dynamo() -> None:
    """Once the program has imported it, because that takes seconds."""
    dynamo = importlib.import_module("torch._dynamo")
    _require(
        dynamo,
        "torch._dynamo",
        "callback.callback_handler.install_callbacks",
        "config.allow_empty_graphs",
        "config.automatic_dynamic_shapes",
        "config.caching_precompile",
        "config.compiled_autograd",
        "config.skip_nnmodule_hook_guards",
        "convert_frame.CatchErrorsWrapper",
        "convert_frame.exceeds_recompile_limit",
        "eval_frame._callback_from_stance",
        "eval_frame._stance.skip_guard_eval_unsafe",
        "eval_frame.always_optimize_code_objects.refs",
        "exc.unimplemented",
        "external_utils.wrap_inline",
        "output_graph.OutputGraph.call_user_compiler",
        "reset_code_caches",
        "trace_rules.check",
        "types.ConvertFrameReturn.apply_to_code",
    )
    _require(
        torch,
        "torch",
        "_C._dynamo.eval_frame._FrameExecStrategy",
        "_C._len_torch_dispatch_stack",
        "_TorchCompileInductorWrapper.get_compiler_config",
    )
    _require(torch.ops.aten.batch_norm.default, "ops.OpOverload", "py_kernels", "_dispatch_cache")


def check_compiler() -> None:
    """Only the self-test asks, because this takes seconds."""
    check_dynamo()
    _require(torch.compile(nn.Identity()), "torch.compile(module)", "_orig_mod", "dynamo_ctx")
