"""Restoring views and strides. Code after a graph break may rely on them, but compiled results are fresh tensors."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

import torch
from torch import Tensor, fx

from hal._torch.eager import is_view, storage_identity
from hal.frontend.tensors import Strides, laid_out


class Views:
    """Splits a graph: `head` is compiled, and `finish` makes in PyTorch the results that alias an input or a result."""

    def __init__(self, module: fx.GraphModule) -> None:
        nodes = list(module.graph.nodes)
        self._arguments = [node for node in nodes if node.op == "placeholder"]
        self._results: Any = nodes[-1].args[0]
        users = Counter(_memory(node) for node in {*self._arguments, *nodes[-1].all_input_nodes})
        self._bases: dict[fx.Node, fx.Node] = {}
        for node in nodes[-1].all_input_nodes:
            while users[_memory(node)] > 1 and (base := _base(node)) is not None:
                self._bases[node], node = base, base
        self._replayed = [node for node in nodes if node in self._bases]
        self._in_place = {node for node, base in self._bases.items() if _example(node) is _example(base)}
        needed = [*nodes[-1].all_input_nodes, *self._bases.values()]
        needed += [used for node in self._replayed if node not in self._in_place for used in node.all_input_nodes]
        self._computed = [
            node for node in dict.fromkeys(needed) if node not in self._bases and node.op != "placeholder"
        ]
        self._orders = [_dimension_order(_example(node)) for node in self._computed]
        self._interpreter = fx.Interpreter(module)
        head = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        head.graph_copy(module.graph, copies)
        head.output(tuple(copies[node] for node in self._computed))
        for node in head.nodes:
            node.meta, node.type = {}, None
        self.head = fx.GraphModule(module, head)

    def finish(self, arguments: Sequence[Any], computed: Sequence[Any]) -> Any:
        """The original graph's results, given what `head` has `computed`."""
        values = dict(zip(self._arguments, arguments))
        for node, value, order in zip(self._computed, computed, self._orders):
            values[node] = laid_out(value, order)
        for node in self._replayed:
            if node in self._in_place:
                values[node] = values[self._bases[node]]
            else:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = getattr(self._interpreter, node.op)(node.target, args, kwargs)
        return fx.node.map_arg(self._results, values.__getitem__)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _memory(node: fx.Node) -> Any:
    """Equal for nodes that share storage. A list of views, as from `split`, counts as its first."""
    value = _example(node)
    value = value[0] if isinstance(value, (list, tuple)) and value else value
    return storage_identity(value) if isinstance(value, Tensor) and value.layout == torch.strided else node


def _base(node: fx.Node) -> fx.Node | None:
    """The input whose storage the node aliases. Taking a tensor from an operator's tuple of results is no aliasing."""
    owns_storage = isinstance(_example(node), Tensor) and not is_view(_example(node))
    inputs = [used for used in node.all_input_nodes if not owns_storage or isinstance(_example(used), Tensor)]
    return next((used for used in inputs if _memory(used) == _memory(node)), None)


def _dimension_order(example: Any) -> Strides | None:
    """The tensor's dimensions by falling stride; or None if that is the usual order."""
    if not isinstance(example, Tensor) or example.layout != torch.strided:
        return None
    # Comparing symbolic numbers would add guards.
    sizes, strides = (
        [getattr(getattr(n, "node", None), "hint", n) for n in ns] for ns in (example.shape, example.stride())
    )
    if None in (*sizes, *strides) or 0 in strides:
        return None
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    moved = [dim for dim in order if sizes[dim] > 1]
    return None if moved == sorted(moved) else Strides(tuple(order))
