"""The modes and patches that surround a model while it is traced, and the errors that say why a trace failed."""

from __future__ import annotations

import inspect
import io
import logging
import re
import sys
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from hal._torch.eager import tree_map, without_operator_modes
from hal._torch.patches import patch, patched
from hal._torch.tracing import CONTROL_FLOW, TRACER_LOGGERS, confined_tracer, leaving_no_caches
from hal.errors import OR_FALL_BACK, OR_WITHOUT_EXPORT, CompileError, HalError, summarize
from hal.frontend.frames import source_of
from hal.frontend.int8 import as_floats
from hal.graph.capture.assertions import assertion_at
from hal.graph.capture.ranges import Ranges
from hal.quiet import silenced

log = logging.getLogger("hal")

Decompositions = Mapping[Any, Any]
"""By operator, its decomposition; or None, to keep the operator undecomposed."""
OWN_GENERATOR = "it draws from a torch.Generator of its own", "draw without generator=..."
"""A cause, and its remedy."""
_NO_BRANCHES = "use torch.where or torch.cond instead of branching, and keep values in tensors"
# By a function that the model called: the cause, and the change that lets it export.
_CAUSES = {
    "_pack_padded_sequence": ("it packs sequences, whose sizes depend on values", "pad and mask instead"),
    "grad": ("it takes gradients inside forward", "write the derivative out"),
    "backward": ("it takes gradients inside forward", "write the derivative out"),
    "numpy": ("it passes a tensor to NumPy", "use torch's operators instead"),
    "__array__": ("it passes a tensor to NumPy", "use torch's operators instead"),
}


def decomposition_table(decompositions: Decompositions) -> Any:
    """The table that decomposes to Core ATen, with these changes."""
    table = torch.export.default_decompositions()
    for op, decomposition in decompositions.items():
        if decomposition is None:
            table.pop(op, None)
        else:
            table[op] = decomposition
    return table


def inline_effects(graph: fx.Graph) -> None:
    """Call operators with side effects, such as error checks, directly. Tracing wraps them to pass a token on."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, node.target, *arguments = node.args
        node.args = tuple(arguments)
        results = node.meta["val"][1:]
        node.meta["val"] = results[0] if len(results) == 1 else results
        for user in list(node.users):
            if user.args[1] == 0 or len(results) == 1:
                user.replace_all_uses_with(node if user.args[1] else token)
                graph.erase_node(user)
            else:
                user.update_arg(1, user.args[1] - 1)


class Tracing(TorchFunctionMode):
    """Traces stand-ins, assertions and `.data`. `called` has the functions that the model calls, to explain errors."""

    def __init__(self, stand_ins: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._stand_ins, self._ranges = stand_ins, Ranges()
        self.called: set[str] = set()
        self.in_torch = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.called.add(getattr(function, "__name__", ""))
        if function is Tensor.__bool__ and args[0].numel() == 1 and (assertion := assertion_at(inspect.currentframe())):
            return assertion.check(args[0])
        # The tracer loses track of a tensor at `.data`; `.detach()` means the same.
        if getattr(function, "__self__", None) is Tensor.data and function.__name__ == "__get__":
            return args[0].detach()
        if getattr(function, "__self__", None) is Tensor.data and args[0].shape == args[1].shape:
            with torch.no_grad():
                args[0].copy_(args[1])
            return None
        if any(function is op for op in CONTROL_FLOW):
            args = tree_map(as_floats, args)
        with patched(self, "in_torch", True):
            return self._ranges.call(self._stand_ins.get(function, function), args, kwargs or {})


class _Stderr:
    """Stands for `sys.stderr`. What the `thread` writes goes to `captured`."""

    def __init__(self) -> None:
        self.captured = io.StringIO()
        self.thread: int | None = get_ident()
        self._usual = sys.stderr or self.captured

    def __getattr__(self, name: str) -> Any:
        return getattr(self.captured if get_ident() == self.thread else self._usual, name)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keep a trace from the caller's dispatch modes, and from leaving warnings, output or cache entries behind.

    Other threads do not notice the trace. If it fails it prints its partial graph, which goes to hal's debug log.
    """
    stderr = _Stderr()
    with ExitStack() as stack:
        stack.callback(lambda: log.debug("torch.export printed: %s", stderr.captured.getvalue() or "nothing"))
        stack.callback(setattr, stderr, "thread", None)  # A log handler that was made meanwhile keeps the stream.
        stack.enter_context(patch("stderr", lambda _: stderr))
        stack.enter_context(silenced(TRACER_LOGGERS))
        stack.enter_context(confined_tracer())
        stack.enter_context(leaving_no_caches())
        stack.enter_context(without_operator_modes())
        yield


@contextmanager
def explaining_failures(module: nn.Module, called: set[str]) -> Iterator[None]:
    """Turn what the tracer raises into a refusal. `called` collects the names of the functions that the model calls."""
    try:
        yield
    except HalError:
        raise
    except Exception as error:
        notes = [f"at {place}"] if (place := source_of(error)) else []
        if names := sorted(called.intersection(_CAUSES)):
            refusal = export_refusal(module, *_CAUSES[names[0]], [*notes, f"torch.export says: {summarize(error)}"])
        elif re.search("DataDependent|data.dependent", f"{type(error).__name__} {error}"):  # torch's text, not hal's.
            refusal = export_refusal(module, "its Python code depends on the values in a tensor", _NO_BRANCHES, notes)
            refusal.code = "data-dependent"
        else:
            refusal = export_refusal(module, summarize(error), "keep forward to torch operators on tensors", notes)
        raise refusal from error


def export_refusal(module: nn.Module, cause: str, remedy: str, notes: Sequence[str] = ()) -> CompileError:
    """The error for a model that cannot be exported, for this cause."""
    if any(".quantized" in type(each).__module__ for each in module.modules()):
        cause, remedy = "it has quantized modules, whose packed weights are not tensors", "compile the float model"
    help = f"{remedy}; {OR_WITHOUT_EXPORT}"
    return CompileError(f"the model cannot be exported: {cause}", code="export", notes=notes, help=help)


def unfollowable_write(name: str) -> CompileError:
    """The error for a write that the tracer found, and the eager run did not."""
    return CompileError(
        f"forward writes to a tensor in a way that hal cannot follow: {name}",
        code="python-state",
        help=f"make it a buffer, with register_buffer; {OR_FALL_BACK}",
    )
