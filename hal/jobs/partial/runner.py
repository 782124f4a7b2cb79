"""One of Dynamo's graphs as a compiled model."""

from __future__ import annotations

import threading
from typing import Any, Callable, Mapping, Protocol, Sequence

import torch
from torch import fx, nn

from hal._torch.eager import set_grad_enabled
from hal.frontend.pools import Pool
from hal.frontend.shadow import slots
from hal.jobs.partial.views import Views
from hal.report import Report


class Compiled(Protocol):
    """What this package uses of a `hal.CompiledModel`."""

    @property
    def report(self) -> Report: ...
    def __call__(self, *args: Any) -> Any: ...
    def ir(self, stage: str) -> str: ...
    def load_state_dict(self, state_dict: Mapping[str, Any], *, strict: bool) -> Any: ...
    def close(self) -> None: ...


Compiler = Callable[[nn.Module], Compiled]
Weights = Mapping[int, nn.Parameter]
Pools = Callable[[Sequence[nn.Parameter]], Pool]


class DynamoGraph(nn.Module):
    """A graph as a module, with the arguments at some positions as its `weights`. It runs in the given `grad_mode`."""

    def __init__(self, graph: fx.GraphModule, weights: Weights, pool: Pool | None, grad_mode: bool) -> None:
        super().__init__()
        self._grad_mode = grad_mode
        self.graph = graph
        self._names = {place: pool.name_of(weights[place]) if pool else str(n) for n, place in enumerate(weights)}
        self.weights = nn.ParameterDict({name: weights[place] for place, name in self._names.items()})
        if pool is not None and not slots(graph):
            pool.add(self)
        self.training = graph.training = self.weights.training = False

    def forward(self, *inputs: Any) -> Any:
        """Run the graph. `inputs` are the arguments that are not weights."""
        arguments = list(inputs)
        for position, name in self._names.items():
            arguments.insert(position, self.weights[name])
        with torch.set_grad_enabled(self._grad_mode):
            return self.graph.forward(*arguments)  # A GraphModule's __call__ would print each error.


class Runner:
    """Compiles a graph at its first call. Symbolic sizes arrive as integers, so each set of them is a variant.

    `pool_for` finds the pool in which the graph's weights are shared with other graphs.
    """

    def __init__(
        self, graph: fx.GraphModule, compile: Compiler, pool_for: Pools | None = None, gradients: bool = False
    ) -> None:
        self._pool_for, self._gradients = pool_for, gradients
        self.compiled: Compiled | None = None
        self._views = Views(graph)
        self._compile = compile
        self._grad_modes = [node.args[0] for node in graph.graph.nodes if node.target is set_grad_enabled]
        self._weights: Weights = {}
        self._lock = threading.Lock()

    @property
    def report(self) -> Report | None:
        """The report of the latest compilation."""
        return None if self.compiled is None else self.compiled.report

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            compiled, weights = self._current(arguments), self._weights
        with torch.set_grad_enabled(self._gradients):
            results = compiled(*[argument for position, argument in enumerate(arguments) if position not in weights])
        if self._grad_modes:  # The graph may end inside a `with torch.no_grad()`, or leave one.
            torch.set_grad_enabled(bool(self._grad_modes[-1]))
        return self._views.finish(arguments, results)

    def _current(self, arguments: Sequence[Any]) -> Compiled:
        """The compiled model. Identical layers share a graph, so a parameter that changes becomes a plain input."""
        if self.compiled is None:
            weights = {position: value for position, value in enumerate(arguments) if type(value) is nn.Parameter}
        else:
            weights = {position: value for position, value in self._weights.items() if arguments[position] is value}
        if self.compiled is None or len(weights) != len(self._weights):
            pool = self._pool_for([*weights.values()]) if self._pool_for else None
            grad_mode = self._gradients and torch.is_grad_enabled()
            self.compiled = self._compile(DynamoGraph(self._views.head, weights, pool, grad_mode))
        self._weights = weights
        return self.compiled


def needs_gradients(graph: fx.GraphModule) -> bool:
    """Whether autograd records any of the graph's operators."""
    values = [node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"]
    return any(getattr(value, "grad_fn", None) is not None for value in values)
