"""A symbolic graph at given sizes. It needs neither the model nor the tracer."""

from __future__ import annotations

from typing import Callable

from torch import fx

from hal._torch.tracing import leaving_no_caches
from hal.frontend.domain import Values
from hal.graph.graph import Graph
from hal.graph.nodes import graph_modules
from hal.graph.stored.serializing import decode_at


@leaving_no_caches()
def specialized(graph: Graph, values: Values, edit: Callable[[fx.Graph], list[str]]) -> Graph:
    """The graph with fixed shapes, at these values of its symbols.

    `edit` may first change the graph, while each node still has its symbolic shape or value in `meta["sizes"]`.
    It returns the names of any inputs that it adds.
    """
    module = decode_at(graph.stored.text, values)
    added = edit(module.graph)
    for part in graph_modules(module):
        _fold_sizes(part.graph)
        part.recompile()
    return Graph(module, graph.weights, (*graph.input_names, *added))


def _fold_sizes(graph: fx.Graph) -> None:
    """Replace each node that computes a size, which is now a known number, by that number."""
    for node in list(graph.nodes):
        if isinstance(value := node.meta.get("val"), (bool, int, float)):
            for user in list(node.users):
                folded = {**{each: each for each in user.all_input_nodes}, node: value}
                user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), folded.__getitem__)
            if node.op != "placeholder":  # A branch's arguments must go on matching its operands.
                graph.erase_node(node)
