"""The private names of PyTorch that Ballast leans on. A release may move any of them."""

import importlib
import operator
import types
from collections import OrderedDict
from typing import Any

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
    _require(torch, "torch", "_C._disabled_torch_function_impl")


def check_sharding() -> None:
    """Only for a job that is to be sharded."""
    _require(
        torch,
        "torch",
        "Tensor._make_wrapper_subclass",
        "_foreach_norm",
        "utils._foreach_utils._foreach_supported_types",
    )
    _require(
        importlib.import_module("torch.optim.optimizer"),
        "torch.optim.optimizer",
        "_global_optimizer_post_hooks.move_to_end",
        "_global_optimizer_pre_hooks.move_to_end",
    )
    # Of a class of its own, because making an optimizer changes its class's `step`.
    blank: Any = object.__new__(type("Blank", (torch.optim.Optimizer,), {}))
    blank.__setstate__({"defaults": {}})
    _require(blank, "optim.Optimizer", "_optimizer_step_post_hooks", "_optimizer_step_pre_hooks")
    total_norm_cell()


def global_step_hooks() -> tuple[OrderedDict[int, Any], OrderedDict[int, Any]]:
    """Those before the step of every optimizer, and those after it."""
    module = importlib.import_module("torch.optim.optimizer")
    return module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks


def step_hooks(
    optimizer: torch.optim.Optimizer,
) -> tuple[OrderedDict[int, Any], OrderedDict[int, Any]] | None:
    """Those of one optimizer. A wrapper such as Lookahead has none."""
    own = vars(optimizer)
    if "_optimizer_step_pre_hooks" not in own:
        return None
    return own["_optimizer_step_pre_hooks"], own["_optimizer_step_post_hooks"]


def total_norm_cell() -> types.CellType:
    """Where the decorator of `get_total_norm` keeps the function that it calls."""
    decorated = nn.utils.get_total_norm
    wrapped = getattr(decorated, "__wrapped__", None)
    cells = [each for each in decorated.__closure__ or () if callable(each.cell_contents)]
    if wrapped is None or len(cells) != 1:
        raise PermanentError(
            f"PyTorch {torch.__version__} has no decorator on get_total_norm, which Ballast "
            "needs. Use a PyTorch that this Ballast serves"
        )
    return cells[0]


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
