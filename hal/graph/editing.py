"""Small edits to a graph that keep each node's example right."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from hal.frontend.tensors import memory_order
from hal.graph.nodes import (
    example_of,
)


def traced(function: Callable[..., Any], *examples: Tensor) -> fx.Graph:
    """The graph of a small function of fake tensors, for `inline`."""
    graph: fx.Graph = make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(*examples).graph
    return graph


def inline(graph: fx.Graph, function: fx.Graph, arguments: Sequence[fx.Node]) -> Any:
    """Copy a traced function's nodes to where the graph is now inserting, and return its results."""
    return graph.graph_copy(function, dict(zip(function.find_nodes(op="placeholder"), arguments)))


def apply(graph: fx.Graph, function: Callable[..., Any], *arguments: fx.Node) -> Any:
    """Trace a function of these nodes, and inline it."""
    return inline(graph, traced(function, *map(example_of, arguments)), arguments)


def add_argument(graph: fx.Graph, name: str, example: Tensor) -> fx.Node:
    """A placeholder, wherever the graph is now inserting."""
    node = graph.placeholder(name)
    node.target, node.meta["val"] = node.name, example
    return node


def in_memory_order(example: Tensor) -> Tensor:
    """The example with its dimensions permuted so that it is contiguous. Graphs take and give only such tensors."""
    return example.new_empty([example.shape[dim] for dim in memory_order(example)])


def permuted(graph: fx.Graph, node: fx.Node, order: Sequence[int], back: bool = False) -> fx.Node:
    """The node with its dimensions in this order; or with that order undone, if `back`."""
    dims = sorted(range(len(order)), key=order.__getitem__) if back else list(order)
    result: fx.Node = node if dims == sorted(dims) else apply(graph, lambda x: x.permute(dims), node)
    return result


def filled(graph: fx.Graph, like: Tensor, number: int) -> fx.Node:
    """A node that is `number` everywhere, with the example's shape and strides."""
    example = in_memory_order(like)
    node = graph.call_function(
        torch.ops.aten.full.default, ([*example.shape], number), {"dtype": like.dtype, "device": like.device}
    )
    node.meta["val"] = example
    return permuted(graph, node, memory_order(like), back=True)


def ancestors(nodes: Iterable[fx.Node], stop: Callable[[fx.Node], bool] = lambda node: False) -> set[fx.Node]:
    """These nodes, and all that they are computed from; but nothing beyond those where it is to `stop`."""
    found, pending = set[fx.Node](), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += [] if stop(node) else node.all_input_nodes
    return found


def descendants(graph: fx.Graph, nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """These nodes, and all that are computed from them."""
    found = set(nodes)
    for node in graph.nodes:
        if node.op != "output" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
