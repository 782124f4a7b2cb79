"""Private names of Dynamo."""

from __future__ import annotations

import sys
from collections import defaultdict
from contextlib import nullcontext
from types import CodeType
from typing import Any, Callable, ClassVar, ContextManager

import torch

from hal._torch.patches import patch
from hal._torch.tracing import TRACER_LOGGERS
from hal.quiet import silenced


def is_from_dynamo(error: Exception) -> bool:
    return type(error).__module__.startswith("torch._dynamo")


def constant_for_dynamo(function: Any) -> None:
    """As `torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True


class PrivateDynamo:
    """`torch.compile(function, backend=backend)`, with its own settings, limits and record of the sizes seen.

    Dynamo keeps its cache on code objects, which every model of a class shares, and its other state in globals. Each
    frame is traced inside `tracing()`.
    """

    _retired: ClassVar[list[PrivateDynamo]] = []

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Callable[..., Any],
        limit: int,
        tracing: Callable[[], ContextManager[None]],
    ) -> None:
        validates = torch.distributions.Distribution._validate_args
        from torch._dynamo import config, optimize, pgo

        self._sweep()
        settings = {
            **dict.fromkeys(("suppress_errors", "automatic_dynamic_shapes", "assume_static_by_default"), True),
            **dict.fromkeys(("allow_rnn", "allow_unspec_int_on_nn_module"), True),
            **dict.fromkeys(("disable", "trace_numpy", "error_on_recompile", "fail_on_recompile_limit_hit"), False),
            **dict.fromkeys(("capture_scalar_outputs", "capture_dynamic_output_shape_ops"), False),
            "skip_nnmodule_hook_guards": False,
            **dict.fromkeys(("accumulated_recompile_limit", "accumulated_cache_size_limit"), sys.maxsize),
            **dict.fromkeys(("recompile_limit", "cache_size_limit"), limit),
        }
        self._settings = {name: value for name, value in settings.items() if hasattr(config, name)}
        self._frames: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self._sizes: Any = defaultdict(pgo.CodeState)
        # Dynamo tells caches apart by their backends, which it compares with ==; and keeps each backend for good.
        self._backend = lambda graph, examples: self._compile(graph, examples)
        self._compile: Any = backend
        self._tracing: Any = tracing
        isolates = hasattr(torch._C._dynamo.eval_frame, "set_eval_frame_isolate_recompiles_id")
        context: Any = optimize(self._backend, **({"isolate_recompiles": True} if isolates else {}))
        torch.distributions.Distribution.set_default_validate_args(validates)  # Dynamo's first use switches it off.
        if hasattr(context, "callback"):  # Otherwise the environment has switched Dynamo off.
            context.callback = self._privately(context.callback)
        self.run: Callable[..., Any] = context(function)

    def retire(self) -> None:
        """Have the next instance drop this one's cache. Not now: a finalizer may call this while Dynamo reads it."""
        self._compile, self._tracing, vars(self._backend)["retired"] = None, nullcontext, True
        self._retired.append(self)

    def _privately(self, convert: Any) -> Any:
        from torch._dynamo import config, convert_frame

        def callback(frame: Any, entry: Any, shared_state: Any) -> Any:
            with convert_frame.compile_lock, self._tracing(), config.patch(self._settings):
                # Dynamo would make `is_compiling()` true in every thread. The code that it traces sees True anyway.
                flag, sizes = patch("dynamo flag", lambda _: nullcontext), patch("dynamo sizes", lambda _: self._sizes)
                # Graph breaks are expected, and the report says what came of them.
                with flag, sizes, silenced(("torch._dynamo", *TRACER_LOGGERS)):
                    return convert(frame, entry, self._frames.setdefault(id(frame.f_code), (frame.f_code, {}))[1])

        vars(callback).update(vars(convert), _torchdynamo_orig_backend=convert, _torchdynamo_orig_callable=convert)
        return callback

    @classmethod
    def _sweep(cls) -> None:
        """Drop retired cache entries, which count against a shared limit. A code object can only lose all at once."""
        from torch._dynamo import convert_frame, eval_frame

        with convert_frame.compile_lock:
            retired = [cls._retired.pop() for _ in range(len(cls._retired))]
            for code, _ in [frame for each in retired for frame in each._frames.values()]:
                backends = [getattr(entry, "backend", None) for entry in eval_frame._debug_get_cache_entry_list(code)]
                if backends and all(getattr(backend, "retired", False) for backend in backends):
                    torch._C._dynamo.eval_frame.reset_code(code)
            for each in retired:
                each._frames.clear()
