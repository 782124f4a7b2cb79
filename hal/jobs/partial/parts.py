"""The graphs between a model's graph breaks, called its parts. Each is compiled, or else runs in PyTorch."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from hal._torch.dynamo import PrivateDynamo
from hal._torch.eager import GLOBAL_HOOKS, storage_identity
from hal._torch.tracing import fake_tensors
from hal.frontend.tensors import type_of
from hal.jobs.partial.copies import eagerly
from hal.jobs.partial.refusals import as_refusal
from hal.jobs.partial.runner import Compiled, Compiler, Runner, needs_gradients
from hal.report import Report

if TYPE_CHECKING:
    from hal.graph.arithmetic import Work

MAX_SIZES = 8
"""How often a part is compiled for one signature of the model. Sizes that follow values might never stop changing."""
_MAX_GRAPHS = 64
"""Dynamo's recompile limit for each function of the model. Past the limit, the function runs in PyTorch."""
MAX_REMEMBERED = 1024


@dataclass
class Trace:
    """Which parts one call of the model ran, and where."""

    signature: Hashable
    counts_work: bool = False
    deadline: ContextManager[None] = field(default_factory=nullcontext)
    """Entered only while the call is tracing or compiling."""
    compiled: dict[Part, Report] = field(default_factory=dict)
    refused: dict[Part, str] = field(default_factory=dict)
    """The parts that ran in PyTorch, each with the reason."""
    work: list[tuple[Work, Report]] = field(default_factory=list)
    """With `counts_work`: an item for each run of a compiled part."""
    error: Exception | None = None

    @property
    def path(self) -> Hashable:
        """Equal for calls that run the same parts."""
        return self.signature, frozenset(self.compiled), frozenset(self.refused)

    @property
    def outline(self) -> Hashable:
        """Looser than `path`: also equal where Dynamo has made new graphs of the same code, as for a counter."""
        return self.signature, *(frozenset(part.outline for part in parts) for parts in (self.compiled, self.refused))


class Parts:
    """Runs a model under a private Dynamo. Hold the compile lock: `trace` belongs to the one call that is running."""

    def __init__(self, compile: Compiler) -> None:
        self.compile = compile
        self.trace = Trace(None)
        self.compilations = 0
        self._parts: list[Part] = []
        self._forwards: dict[type, Callable[..., Any]] = defaultdict(lambda: _with_own_code(_forward))
        self._dynamo: PrivateDynamo | None = None
        self._global_hooks: list[list[int]] = []

    def run(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], trace: Trace) -> Any:
        """Call the model, and note in `trace` what ran where."""
        hooks = [list(table) for table in GLOBAL_HOOKS]
        if self._dynamo is None or hooks != self._global_hooks:  # Dynamo has no guard for global hooks.
            self.release()
            self._global_hooks = hooks
            self._dynamo = PrivateDynamo(_with_own_code(eagerly), self._add, _MAX_GRAPHS, lambda: self.trace.deadline)
        self.trace = trace
        try:
            with self._patched_for_dynamo(model):
                return self._dynamo.run(model, args, kwargs)
        finally:
            if trace.error is not None:  # The model's own code may have caught the error.
                raise trace.error

    def models(self, parts: Iterable[Part] | None = None) -> list[Compiled]:
        """The compiled models of these parts, or of all."""
        runners = [part.runner for part in (self._parts if parts is None else parts)]
        return [runner.compiled for runner in runners if runner and runner.compiled is not None]

    def release(self) -> None:
        """Drop the compiled code and the weights, which Dynamo's caches would keep alive."""
        for part in self._parts:
            part.runner = None
        if self._dynamo is not None:
            self._dynamo.retire()
        self._parts, self._dynamo = [], None

    def _add(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """The backend that Dynamo calls with each new graph."""
        memory = {node: storage_identity(t) if t.layout == torch.strided else node for node, t in _examples(graph)}
        if set(memory.values()) == {storage for node, storage in memory.items() if node.op == "placeholder"}:
            return graph.forward  # The graph only makes views of its inputs, so there is nothing to compile.
        self._parts.append(Part(graph, self))
        return self._parts[-1].run

    @contextmanager
    def _patched_for_dynamo(self, model: nn.Module) -> Iterator[None]:
        """Replace `forward` on two kinds of module.

        - A compiled model inside this one is hidden from Dynamo, which must not trace hal's own code.
        - A torch.nn layer gets a `forward` outside torch, since Dynamo never starts a graph in torch's code.
          Otherwise a Linear in a loop with a graph break would run eagerly.
        """
        originals = []  # Not `patched_attributes`, which would add about a microsecond a layer to every call.
        try:
            for module in model.modules():
                attributes = vars(module)
                if "_program" in attributes:
                    forward = torch.compiler.disable(module.forward)
                elif "forward" not in attributes and _is_torch_layer(module):
                    forward = MethodType(self._forwards[type(module)], module)
                else:
                    continue
                originals.append((attributes, attributes.get("forward")))
                attributes["forward"] = forward
            yield
        finally:
            for attributes, original in originals:
                attributes.pop("forward", None) if original is None else attributes.update(forward=original)


class Part:
    """One of Dynamo's graphs. For each set of sizes, it remembers a report, or else why PyTorch runs the graph."""

    def __init__(self, graph: fx.GraphModule, parts: Parts) -> None:
        self._graph, self._parts = graph, parts
        self.outline = tuple((str(node.target), node.stack_trace) for node, _ in _examples(graph) if node.args)
        self._unsupported = _why_unsupported(graph)
        self.runner = None if self._unsupported else Runner(graph, parts.compile)
        self._outcomes: dict[Hashable, Report | str] = {}
        self._sizes_tried: Counter[Hashable] = Counter()
        """By signature of the model."""

    def run(self, *arguments: Any) -> Any:
        """The graph's results."""
        trace, runner = self._parts.trace, self.runner
        if self._unsupported:
            return self._run_in_pytorch(arguments, self._unsupported)
        assert runner is not None
        sizes = tuple([type_of(value) if isinstance(value, Tensor) else value for value in arguments])
        known = self._outcomes.get(sizes)
        if isinstance(known, str):
            return self._run_in_pytorch(arguments, known)
        if known is None and self._sizes_tried[trace.signature] >= MAX_SIZES:
            why = f"a part's sizes keep changing, and only the first {MAX_SIZES} were compiled"
            return self._run_in_pytorch(arguments, why)
        work, before = self._count(arguments) if trace.counts_work else None, runner.report
        try:
            with trace.deadline if known is None else nullcontext():
                results = runner(*arguments)
        except Exception as error:
            refusal = as_refusal(error)
            if refusal is None:
                trace.error = error
                raise
        else:
            has_compiled = runner.report is not before
            report = runner.report if has_compiled or known is None else known
            assert report is not None
            self._parts.compilations += has_compiled
            self._remember(sizes, report)
            trace.compiled[self] = report
            trace.work += [(work, report)] if work else []
            return results
        results = self._run_in_pytorch(arguments, refusal.message)  # If this raises too, the values are at fault.
        if known is None:
            self._remember(sizes, refusal.message)
        return results

    def _run_in_pytorch(self, arguments: Sequence[Any], why: str) -> Any:
        self._parts.trace.refused[self] = why
        return self._graph.forward(*arguments)

    def _remember(self, sizes: Hashable, outcome: Report | str) -> None:
        if len(self._outcomes) > MAX_REMEMBERED:
            self._outcomes.clear()
            self._sizes_tried.clear()
        self._sizes_tried[self._parts.trace.signature] += sizes not in self._outcomes
        self._outcomes[sizes] = outcome

    def _count(self, arguments: Sequence[Any]) -> Work:
        from hal.graph.arithmetic import counting

        copies = [value.clone() if type(value) is Tensor else value for value in arguments]
        with torch.set_grad_enabled(torch.is_grad_enabled()), counting() as work:  # The graph may switch grad mode.
            self._graph.forward(*copies)
        return work


def _examples(graph: fx.GraphModule) -> list[tuple[fx.Node, Tensor]]:
    """Each node that gives a tensor, with Dynamo's fake tensor for it."""
    pairs = [(node, node.meta.get("example_value")) for node in graph.graph.nodes]
    return [(node, value) for node, value in pairs if isinstance(value, Tensor)]


def _why_unsupported(graph: fx.GraphModule) -> str | None:
    if needs_gradients(graph) or any(node.target == "requires_grad_" for node in graph.graph.nodes):
        return "a part takes gradients"
    for _, value in _examples(graph):
        if value.layout != torch.strided or value.is_nested or type(value) is not fake_tensors()[0]:
            return "a part computes with sparse or nested tensors, or a subclass of Tensor"
    return None


def _is_torch_layer(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return not is_scripted and getattr(type(module).forward, "__module__", "").startswith("torch.nn.modules.")


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy with a new code object. When Dynamo gives up on a function, it gives up on all that share its code."""
    return FunctionType(function.__code__.replace(), function.__globals__)
