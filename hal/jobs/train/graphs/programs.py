"""Part of a joint graph as a graph that a backend can take."""

from __future__ import annotations

import operator
from typing import Collection, Sequence

from torch import fx

from hal.graph.graph import Graph, Weight
from hal.graph.nodes import (
    example_of,
    examples_of,
)
from hal.jobs.train.graphs.editing import add_argument, ancestors, descendants
from hal.jobs.train.graphs.joint import Joint


def assertions(joint: Joint, forward_only: bool = False) -> list[fx.Node]:
    """The nodes that only check values, as of indices."""
    graph = joint.module.graph
    backward = descendants(graph, joint.grad_outputs.values()) if forward_only else ()
    checks = [node for node in graph.nodes if node.op == "call_function" and not examples_of(node)]
    return [node for node in checks if not node.users and node not in backward and _checks_values(node)]


def _checks_values(node: fx.Node) -> bool:
    return node.target is not operator.getitem and "_assert_tensor_metadata" not in str(node.target)


def as_graph(
    joint: Joint,
    arguments: Sequence[fx.Node],
    names: Sequence[str],
    results: Sequence[fx.Node],
    checks: Collection[fx.Node],
) -> Graph:
    """All that computes the results and the checks from the arguments. Its only weights are constants."""
    needed, graph = ancestors([*results, *checks]), fx.Graph()
    constants = [node for node in joint.constants if node in needed]
    copies = {node: add_argument(graph, node.name, example_of(node)) for node in (*constants, *arguments)}
    for node in joint.module.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.pop("original", None)
    graph.output(tuple(copies[node] for node in results))
    weights = tuple(Weight(node.name, joint.constants[node]) for node in constants)
    return Graph(fx.GraphModule(joint.module, graph), weights, tuple(names))
