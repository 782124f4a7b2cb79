"""The graphs between a model's graph breaks. Each is compiled if it can be, and otherwise runs in PyTorch."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from hal._torch.dynamo import PrivateDynamo
from hal._torch.eager import GLOBAL_HOOKS, storage_identity
from hal._torch.patches import patched
from hal._torch.tracing import fake_tensors
from hal.frontend.tensors import type_of
from hal.jobs.partial.copies import eagerly
from hal.jobs.partial.refusals import as_refusal
from hal.jobs.partial.runner import Compiler, Runner, needs_gradients
from hal.report import Report

if TYPE_CHECKING:
    from hal.api.module import CompiledModel
    from hal.graph.arithmetic import Work

MAX_SIZES = 8
"""How often a part is compiled for one signature of the model. Sizes that follow values might never stop changing."""
_MAX_GRAPHS = 64
"""For one function of the model, whose further forms run in PyTorch."""
_MAX_REMEMBERED = 1024


@dataclass
class Trace:
    """What one call of the model did."""

    signature: Hashable
    counted: bool = False
    compiling: ContextManager[None] = field(default_factory=nullcontext)
    """The time limit, which runs only while the call is tracing or compiling."""
    compiled: dict[Part, Report] = field(default_factory=dict)
    refused: dict[Part, str] = field(default_factory=dict)
    """The parts that ran in PyTorch, with why."""
    work: list[tuple[Work, Report]] = field(default_factory=list)
    """If it is `counted`, for each run of a compiled part."""
    error: Exception | None = None

    @property
    def path(self) -> Hashable:
        """Equal for calls that run the same parts."""
        return self.signature, frozenset(self.compiled), frozenset(self.refused)

    @property
    def outline(self) -> Hashable:
        """Looser than `path`: equal too where Dynamo has made new graphs of the same code, as for a counter."""
        return self.signature, *(frozenset(part.outline for part in parts) for parts in (self.compiled, self.refused))


class Parts:
    """Runs a model under a Dynamo of its own, one call at a time."""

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
        if hooks != self._global_hooks:  # Dynamo has no guard for these.
            self._global_hooks = hooks
            self.release()
        self._dynamo = self._dynamo or PrivateDynamo(
            _with_own_code(eagerly), self._add, _MAX_GRAPHS, lambda: self.trace.compiling
        )
        self.trace = trace
        try:
            with _with_frames(model, self._forwards), _hiding_compiled(model):
                return self._dynamo.run(model, args, kwargs)
        finally:
            if trace.error is not None:  # The model's own code may have caught it.
                raise trace.error

    def models(self) -> Iterator[CompiledModel]:
        """The compiled models of the parts."""
        return (part.runner.compiled for part in self._parts if part.runner and part.runner.compiled is not None)

    def release(self) -> None:
        """Let go of the compiled code and the weights, which Dynamo's caches would keep alive."""
        for part in self._parts:
            part.runner = None
        if self._dynamo is not None:
            self._dynamo.retire()
        self._parts, self._dynamo = [], None

    def _add(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        if _only_views(graph):
            return graph.forward
        self._parts.append(Part(graph, self))
        return self._parts[-1].run


class Part:
    """One of Dynamo's graphs, with what became of it at each set of sizes."""

    def __init__(self, graph: fx.GraphModule, parts: Parts) -> None:
        self._graph, self._parts = graph, parts
        self.outline = tuple((str(node.target), node.stack_trace) for node, _ in _examples(graph) if node.args)
        self._unfit = _why_unfit(graph)
        self.runner = None if self._unfit else Runner(graph, parts.compile)
        self._outcomes: dict[Hashable, Report | str] = {}
        self._attempts: Counter[Hashable] = Counter()

    def run(self, *arguments: Any) -> Any:
        """The graph's results."""
        if self._unfit:
            return self._run_in_pytorch(arguments, self._unfit)
        trace = self._parts.trace
        sizes = tuple([type_of(value) if isinstance(value, Tensor) else value for value in arguments])
        known = self._outcomes.get(sizes)
        if isinstance(known, str):
            return self._run_in_pytorch(arguments, known)
        if known is None and self._attempts[trace.signature] >= MAX_SIZES:
            why = f"a part's sizes keep changing, and only the first {MAX_SIZES} were compiled"
            return self._run_in_pytorch(arguments, why)
        work = self._count(arguments) if trace.counted else None
        try:
            with trace.compiling if known is None else nullcontext():
                results, report = self._run_compiled(arguments, known)
        except Exception as error:
            refusal = as_refusal(error)
            if refusal is None:
                trace.error = error
                raise
        else:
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

    def _run_compiled(self, arguments: Sequence[Any], known: Report | None) -> tuple[Any, Report]:
        assert self.runner is not None
        before = self.runner.report
        results = self.runner(*arguments)
        latest = self.runner.report
        assert latest is not None
        self._parts.compilations += latest is not before
        return results, latest if known is None or latest is not before else known

    def _remember(self, sizes: Hashable, outcome: Report | str) -> None:
        if len(self._outcomes) > _MAX_REMEMBERED:
            self._outcomes.clear()
            self._attempts.clear()
        self._attempts[self._parts.trace.signature] += sizes not in self._outcomes
        self._outcomes[sizes] = outcome

    def _count(self, arguments: Sequence[Any]) -> Work:
        from hal.graph.arithmetic import counting

        copies = [value.clone() if type(value) is Tensor else value for value in arguments]
        with torch.set_grad_enabled(torch.is_grad_enabled()), counting() as work:
            self._graph.forward(*copies)
        return work


def _examples(graph: fx.GraphModule) -> list[tuple[fx.Node, Tensor]]:
    pairs = [(node, node.meta.get("example_value")) for node in graph.graph.nodes]
    return [(node, value) for node, value in pairs if isinstance(value, Tensor)]


def _only_views(graph: fx.GraphModule) -> bool:
    """Whether it makes no tensor of its own, and so has nothing worth compiling."""
    memory = {node: storage_identity(t) if t.layout == torch.strided else node for node, t in _examples(graph)}
    return set(memory.values()) == {value for node, value in memory.items() if node.op == "placeholder"}


def _why_unfit(graph: fx.GraphModule) -> str | None:
    if needs_gradients(graph) or any(node.target == "requires_grad_" for node in graph.graph.nodes):
        return "a part takes gradients"
    for _, value in _examples(graph):
        if value.layout != torch.strided or value.is_nested or type(value) is not fake_tensors()[0]:
            return "a part computes with sparse or nested tensors, or a subclass of Tensor"
    return None


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy with its own code object: when Dynamo gives up on a function, it does so for all that share that."""
    return FunctionType(function.__code__.replace(), function.__globals__)


@contextmanager
def _hiding_compiled(model: nn.Module) -> Iterator[None]:
    """Dynamo must not trace hal's own code, in a compiled model that this one holds."""
    with ExitStack() as stack:
        for module in model.modules():
            if "_program" in vars(module):
                stack.enter_context(patched(module, "forward", torch.compiler.disable(module.forward)))
        yield


@contextmanager
def _with_frames(model: nn.Module, forwards: Mapping[type, Callable[..., Any]]) -> Iterator[None]:
    """Give torch's own layers a `forward` outside torch, since Dynamo never starts a graph in torch's code.

    Otherwise a Linear in a loop with a graph break would run eagerly.
    """
    layers = [
        module
        for module in model.modules()
        if not isinstance(module, torch.jit.ScriptModule)
        and getattr(type(module).forward, "__module__", "").startswith("torch.nn.modules.")
        and "forward" not in vars(module)
    ]
    try:
        for module in layers:
            vars(module)["forward"] = MethodType(forwards[type(module)], module)
        yield
    finally:
        for module in layers:
            vars(module).pop("forward", None)
