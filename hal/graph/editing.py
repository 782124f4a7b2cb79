"""Building, copying and walking graphs. Each new node gets its example."""

from __future__ import annotations

from typing import Any, Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, fx

from hal.frontend.tensors import memory_order
from hal.graph.nodes import example_of, graph_modules, is_number


def subgraph(
    module: fx.GraphModule, arguments: Sequence[fx.Node], nodes: Collection[fx.Node], results: Sequence[fx.Node]
) -> fx.GraphModule:
    """Copy some of a module's `nodes`, with their names, as a function from the `arguments` to the `results`."""
    graph = fx.Graph()
    copies = {node: add_argument(graph, node.name, example_of(node)) for node in arguments}
    for node in module.graph.nodes:
        if node in nodes and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].name = node.name
    graph.output(tuple(copies[node] for node in results))
    return fx.GraphModule(module, graph)


def add_argument(graph: fx.Graph, name: str, example: Tensor) -> fx.Node:
    """Add a placeholder at the graph's insertion point."""
    node = graph.placeholder(name)
    node.target, node.meta["val"] = node.name, example
    return node


def add_call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call of one operator at the insertion point. An operator that takes no tensor needs an active fake mode."""
    example_args, example_kwargs = fx.node.map_arg((args, kwargs), example_of)
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = op(*example_args, **example_kwargs)
    return node


def traced(function: Callable[..., Any], *examples: Tensor) -> fx.Graph:
    """The graph of a small function of fake tensors, for `inline`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph: fx.Graph = make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(*examples).graph
    return graph


def inline(graph: fx.Graph, function: fx.Graph, arguments: Sequence[fx.Node]) -> Any:
    """Copy a traced function's nodes to the graph's insertion point, and return its results."""
    return graph.graph_copy(function, dict(zip(function.find_nodes(op="placeholder"), arguments)))


def apply(graph: fx.Graph, function: Callable[..., Any], *arguments: fx.Node) -> Any:
    """Trace a function of these nodes, and inline it."""
    return inline(graph, traced(function, *map(example_of, arguments)), arguments)


def in_memory_order(example: Tensor) -> Tensor:
    """The example with its dimensions permuted so that it is contiguous. Graphs take and give only such tensors."""
    return example.new_empty([example.shape[dim] for dim in memory_order(example)])


def permuted(graph: fx.Graph, node: fx.Node, order: Sequence[int], back: bool = False) -> fx.Node:
    """The node with its dimensions in this order; or with that order undone, if `back`."""
    dims = sorted(range(len(order)), key=order.__getitem__) if back else list(order)
    return node if dims == sorted(dims) else add_call(graph, torch.ops.aten.permute.default, node, dims)


def filled(graph: fx.Graph, like: Tensor, number: int) -> fx.Node:
    """A node that is `number` everywhere, with the example's shape and strides."""
    example = in_memory_order(like)
    node = graph.call_function(
        torch.ops.aten.full.default, ([*example.shape], number), {"dtype": like.dtype, "device": like.device}
    )
    node.meta["val"] = example
    return permuted(graph, node, memory_order(like), back=True)


def fold_sizes(module: fx.GraphModule) -> None:
    """In a graph whose sizes are now known numbers, replace each node that computes a size by that number."""
    for part in graph_modules(module):
        for node in list(filter(is_number, part.graph.nodes)):
            for user in list(node.users):
                folded = {**{each: each for each in user.all_input_nodes}, node: example_of(node)}
                user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), folded.__getitem__)
            if node.op != "placeholder":  # A branch's arguments must go on matching its operands.
                part.graph.erase_node(node)
        part.recompile()


def ancestors(nodes: Iterable[fx.Node], stop: Callable[[fx.Node], bool] = lambda node: False) -> set[fx.Node]:
    """These nodes and all that they are computed from. The walk includes a `stop` node, but not its operands."""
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
