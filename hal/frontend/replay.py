"""Running a graph in PyTorch, in the place of a model's Python code."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import OpOverload

if TYPE_CHECKING:
    from hal.graph import Graph

_CPU = torch.device("cpu")


class Replay:
    """Runs a graph with a model's weights. Where those now have another dtype or device, it follows them."""

    def __init__(self, model: nn.Module, graph: Graph, precision: torch.dtype | None) -> None:
        self._graph, self._precision = graph, precision
        self._modules: dict[torch.device, nn.Module] = {}
        self._getters = [
            attrgetter(weight.name.partition(".")[2]) if weight.constant is None else lambda _, own=weight.constant: own
            for weight in graph.weights
        ]
        self._dtypes = {i: self._getters[i](model).dtype for i, w in enumerate(graph.weights) if w.constant is None}

    def prepare(self, model: nn.Module, inputs: Sequence[Tensor]) -> torch.device:
        """Make the module for the weights' device. That takes seconds, which loading native code can do without."""
        weights = (self._getters[index](model) for index in self._dtypes)
        device = next((tensor.device for tensor in chain(weights, inputs)), _CPU)
        if device not in self._modules:
            recorded = [node.meta["val"].dtype for node in self._graph.arguments]
            dtypes = {recorded[i]: new for i, new in self._dtypes.items() if new != recorded[i]}
            if self._precision is not None and not self._dtypes:
                dtypes = {old: self._precision for old in recorded if old.is_floating_point}
            results: Any = self._graph.module.graph.output_node().args[0]
            first = {node: place for place, node in reversed(list(enumerate(results)))}
            self._own = [first[node] == place and _allocates(node.target) for place, node in enumerate(results)]
            self._modules[device] = self._graph.in_dtypes(dtypes, device)
        return device

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Results that share no memory with weights or inputs."""
        device = self.prepare(model, inputs)
        arguments = [tensor.to(device) for tensor in (*(get(model).detach() for get in self._getters), *inputs)]
        results = self._modules[device](*arguments)
        return [result if is_own else result.clone() for result, is_own in zip(results, self._own)]


class FlatGraph(nn.Module):
    """`Request.module` for a graph that a job has traced, which has no weights but constants."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.model = model = nn.Module().eval()
        replay = self._replay = Replay(model, graph, None)
        vars(model)["forward"] = lambda *inputs: replay.run(model, inputs)
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The graph's results."""
        self._replay.prepare(self.model, inputs)  # Outside the child's forward, which a backend may trace.
        return tuple(self.model(*inputs))


def _allocates(op: Any) -> bool:
    return isinstance(op, OpOverload) and not op.is_view and "view" not in op.name()
