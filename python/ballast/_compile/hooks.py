"""Stands between Dynamo and each function that it is about to compile."""

import contextlib
import dataclasses
import os
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
import torch._inductor.config
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import config, convert_frame, eval_frame, output_graph, trace_rules
from torch._dynamo.callback import callback_handler
from torch._dynamo.types import ConvertFrameReturn

from ballast import _engine, _generators
from ballast._compile import batch_norm, options, skips
from ballast._errors import PermanentError
from ballast._torch_setup import replacing

# Those that `ballast selftest --speed` trains. They are compiled as a user's are.
_MODELS_PACKAGE = "ballast._speed"
_MANY_VERSIONS = 32
_ADVICE = (
    "Pad the batches to a few shapes, and keep numbers and lists that change out of compiled "
    "code. TORCH_LOGS=recompiles shows what differs"
)


def _name_of(code: types.CodeType) -> str:
    name = code.co_name.removeprefix("torch_dynamo_resume_in_")
    return f"{name} in {os.path.basename(code.co_filename)}"


class _Hooks:
    """Each method takes the place of a function of Dynamo's, which is its first argument."""

    def __init__(self, worker: _engine.Worker) -> None:
        self._worker, self._device = worker, torch.device(worker.device())
        self._process, self._thread = os.getpid(), threading.current_thread()
        # By the kind of call.
        self._skipped: dict[Hashable, ConvertFrameReturn] = {}
        self._compiled: set[Hashable] = set()
        self._told: set[str] = set()
        # Of the frame in hand.
        self._name = ""
        self._refusal: PermanentError | None = None

    def _tell(self, tell: Callable[[str], None], messages: Iterable[str]) -> None:
        for message in messages:
            # A loader is a fork, which must leave the engine alone.
            if message not in self._told and os.getpid() == self._process:
                self._told.add(message)
                tell(message)

    def _end_same_bits(self, *causes: str) -> None:
        self._tell(_engine.end_same_bits, causes)

    def enter_compiled(self, choose: Callable[[Any], Any], callback: Any) -> Any:
        if callback:
            options.check_settings()
            self._end_same_bits(*options.causes_in_stance(eval_frame._stance))
        return choose(callback)

    def convert(self, convert: Callable[..., Any], converter: Any, frame: Any, *rest: Any) -> Any:
        """For a call that no compiled version fits."""
        package = frame.f_globals.get("__package__") or ""
        if package.partition(".")[0] == "ballast" and package != _MODELS_PACKAGE:
            # The engine calls back into Python, on this thread or another as the workers have it.
            return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
        exports = getattr(converter._torchdynamo_orig_backend, "_export", False)
        if exports or trace_rules.check(frame.f_code):
            return convert(converter, frame, *rest)
        kind = skips.kind_of_call(frame)
        if kind in self._skipped:
            return self._skipped[kind]

        self._name, self._refusal = _name_of(frame.f_code), None
        try:
            with config.patch(options.for_tracing()), batch_norm.breaking_graphs():
                result = convert(converter, frame, *rest)
        finally:
            if self._refusal is not None:
                raise self._refusal from None
        if result.guarded_code is not None:
            self._compiled.add(kind)
            if converter.hooks.guard_filter_fn is not None:
                self._end_same_bits(
                    "torch.compile's guard_filter_fn runs the code of a worker's earlier calls"
                )
        elif result.frame_exec_strategy.cur_action == _FrameAction.SKIP:
            if kind in self._compiled:
                self._end_same_bits(
                    f"torch.compile gave up on {self._name}, after it had compiled a like call. "
                    "TORCH_LOGS=graph_breaks shows why"
                )
            result = self._skipped[kind] = dataclasses.replace(result, apply_to_code=False)
        return result

    def check_limit(self, check: Callable[..., Any], versions: Any, *rest: Any) -> Any:
        exceeded, limit = check(versions, *rest)
        if exceeded:
            self._end_same_bits(
                f"torch.compile reached its {limit} for {self._name}, so each worker has compiled "
                f"only the calls that it saw first. {_ADVICE}"
            )
        elif versions.num_cache_entries == _MANY_VERSIONS:
            warning = (
                f"torch.compile has made {_MANY_VERSIONS} versions of {self._name}, and the "
                f"same-bits promise ends after {config.recompile_limit}. {_ADVICE}"
            )
            self._tell(_engine.warn, [warning])
        return exceeded, limit

    def compile_graph(self, build: Callable[..., Any], graph: Any, module: Any, inputs: Any) -> Any:
        if graph.export:
            return build(graph, module, inputs)
        backend = graph.compiler_fn
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        try:
            if options.turn_off_cuda_graphs(backend):
                warning = (
                    "torch.compile's CUDA graphs are refused, and the code runs without them: a "
                    "worker's replicas would overwrite each other's activations"
                )
                self._tell(_engine.warn, [warning])
        except PermanentError as error:
            self._refusal = error  # Dynamo would wrap it, or suppress it.
            raise
        if timed := options.allow_timing(backend):
            self._end_same_bits(f"torch.compile's {timed[0]} picks kernels by timing them")
        self._end_same_bits(*options.causes_in_backend(backend), *options.causes_in_inputs(inputs))
        try:
            return build(graph, module, inputs)
        except torch._dynamo.exc.BackendCompilerFailed:
            if config.suppress_errors:
                self._end_same_bits(
                    f"torch.compile failed for {self._name}, which suppress_errors lets this "
                    "worker run uncompiled"
                )
            raise

    @contextlib.contextmanager
    def compiling(self, announce: Callable[..., Any], *what: Any) -> Iterator[None]:
        """Around a frame's compilation, and that of a backward pass, which comes when it runs."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(announce(*what))
            stack.enter_context(torch._inductor.config.patch(options.for_kernels()))
            if os.getpid() != self._process:
                yield
                return
            if _engine.is_in_pass() or threading.current_thread() is self._thread:
                self._worker.set_compiling(True)
                stack.callback(self._worker.set_compiling, False)
                # Only some workers compile in this pass, and the compiler draws numbers.
                stack.enter_context(_generators.borrowed())
                if self._device.type == "cuda":
                    stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
            yield


def install(stack: contextlib.ExitStack, worker: _engine.Worker) -> None:
    # What ran before was compiled under other rules, with BatchNorm inside.
    torch._dynamo.reset_code_caches()
    batch_norm.install(stack)

    def wrap(owner: object, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        stack.enter_context(replacing(owner, name, lambda *args: hook(original, *args)))

    hooks = _Hooks(worker)
    wrap(eval_frame, "_callback_from_stance", hooks.enter_compiled)
    wrap(convert_frame.CatchErrorsWrapper, "__call__", hooks.convert)
    wrap(convert_frame, "exceeds_recompile_limit", hooks.check_limit)
    wrap(output_graph.OutputGraph, "call_user_compiler", hooks.compile_graph)
    wrap(callback_handler, "install_callbacks", hooks.compiling)
