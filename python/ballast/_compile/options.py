"""What becomes of the compiler's options. docs/compile.md has the same list."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import config

from ballast._errors import PermanentError

RECOMPILE_LIMIT = 128
_USUAL_RECOMPILE_LIMIT = 8

_TIMED = """max_autotune max_autotune_gemm max_autotune_pointwise coordinate_descent_tuning
    benchmark_fusion benchmark_combo_kernel""".split()  # noqa: SIM905
_EAGER_BACKENDS = "torch._dynamo.backends.debugging"
_STANCES = ("default", "force_eager", "fail_on_recompile")


def for_tracing() -> dict[str, Any]:
    """Dynamo's settings, under which a graph follows from the call alone."""
    limit = config.recompile_limit
    return {
        # Or a size becomes a symbol once this worker has seen two values of it.
        "automatic_dynamic_shapes": False,
        # Or one call with nothing to compile leaves the function uncompiled for all others.
        "allow_empty_graphs": True,
        # Or a hook that is added later runs only on workers that compile later.
        "skip_nnmodule_hook_guards": False,
        # Each shape now counts, and each layer of a model that BatchNorm cuts into pieces.
        "recompile_limit": RECOMPILE_LIMIT if limit == _USUAL_RECOMPILE_LIMIT else limit,
    }


def for_kernels() -> dict[str, Any]:
    """Inductor's."""
    threads = torch._inductor.config.cpp.threads
    return {
        # It then times nothing that could change the bits.
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        # A sum's order follows the threads, which the cache on disk only tells apart like this.
        "cpp.threads": threads if threads > 0 else torch.get_num_threads(),
    }


def check_settings() -> None:
    for name in ("compiled_autograd", "caching_precompile"):
        if getattr(config, name):
            raise PermanentError(
                f"torch._dynamo.config.{name} is refused: its graphs would not wait for the other "
                "replicas at a BatchNorm or a gather. Turn it off"
            )


def causes_in_stance(stance: Any) -> Iterator[str]:
    if stance.stance not in _STANCES:
        yield f"torch.compile's stance {stance.stance} follows the calls that a worker has seen"
    if stance.skip_guard_eval_unsafe:
        yield "torch.compile's skip_guard_eval_unsafe runs the code of a worker's earlier calls"


def causes_in_inputs(inputs: Sequence[object]) -> Iterator[str]:
    if any(isinstance(each, torch.SymInt) for each in inputs):
        yield (
            "torch.compile has dynamic shapes, whose kernels are tuned for the first shape that a "
            "worker sees. Take out dynamic=True and mark_dynamic"
        )


def turn_off_cuda_graphs(backend: Any) -> bool:
    """Returns whether they were on. A replay would overwrite what a waiting replica has saved."""
    if getattr(backend, "compiler_name", None) == "cudagraphs":
        raise PermanentError(
            "torch.compile's back end cudagraphs is refused: a worker's replicas would overwrite "
            "each other's activations. Use inductor"
        )
    if not _is_inductor(backend) or not backend.get_compiler_config()["triton.cudagraphs"]:
        return False
    backend.config["triton.cudagraphs"] = False
    return True


def _is_inductor(backend: Any) -> bool:
    return isinstance(backend, torch._TorchCompileInductorWrapper)


def allow_timing(backend: Any) -> list[str]:
    """Lets the options that ask for it time their kernels, and returns their names.

    With Inductor's `deterministic` among the same options, they time nothing.
    """
    if not _is_inductor(backend):
        return []
    settings = backend.get_compiler_config()
    timed = [name for name in _TIMED if settings.get(name)]
    return timed if timed and not backend.config.setdefault("deterministic", False) else []


def causes_in_backend(backend: Any) -> Iterator[str]:
    if _is_inductor(backend):
        if backend.get_compiler_config()["freezing"]:
            yield "torch.compile's freezing keeps the weights that a worker had when it compiled"
        return
    function = getattr(backend, "compiler_fn", backend)
    name = getattr(backend, "compiler_name", getattr(function, "__name__", type(function).__name__))
    if name != "aot_eager" and getattr(function, "__module__", "") != _EAGER_BACKENDS:
        yield f"Ballast cannot tell whether torch.compile's back end {name} is deterministic"
