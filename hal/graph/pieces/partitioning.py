"""Cutting a graph into pieces, and giving a piece its inputs and its request."""

from __future__ import annotations

import operator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Collection, Sequence

import torch
from torch import Tensor, fx

from hal.contract.request import LazyGraph, Request
from hal.frontend.tensors import plain
from hal.graph.editing import subgraph
from hal.graph.graph import Graph
from hal.graph.nodes import examples_of, has_tag, is_static, is_static_tensor, is_view


@dataclass(frozen=True, eq=False)
class Piece:
    """Some nodes of a graph, as a graph of their own. `inputs` and `outputs` are nodes of the full graph."""

    graph: Graph
    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]


def extract(graph: Graph, nodes: Collection[fx.Node]) -> Piece:
    """The piece that these nodes make. Its results are the tensors that anything outside it uses."""
    chosen = set(nodes)
    chosen |= {arg for node in chosen for arg in node.all_input_nodes if arg.op == "get_attr"}
    ordered = [node for node in graph.module.graph.nodes if node in chosen]
    weights = dict(zip(graph.arguments, graph.weights))
    needed = list(dict.fromkeys(arg for node in ordered for arg in node.all_input_nodes if arg not in chosen))
    weight_nodes, inputs = [arg for arg in needed if arg in weights], [arg for arg in needed if arg not in weights]
    outputs = [node for node in ordered if is_static_tensor(node) and not chosen.issuperset(node.users)]
    module = subgraph(graph.module, [*weight_nodes, *inputs], chosen, outputs)
    piece = Graph(module, tuple(weights[node] for node in weight_nodes), tuple(node.name for node in inputs))
    return Piece(piece, tuple(ordered), tuple(inputs), tuple(outputs))


def evaluate_all(request: Request, inputs: Sequence[Tensor]) -> dict[fx.Node, Any]:
    """Run the request's graph in PyTorch, and return every node's value. Any piece finds its inputs among them."""
    graph = request.graph()
    interpreter = fx.Interpreter(graph.module, garbage_collect_values=False)
    interpreter.run(*(weight.read(request.module) for weight in graph.weights), *inputs)
    return interpreter.env


def request_for(piece: Piece, request: Request, inputs: Sequence[Tensor]) -> Request:
    """The request to compile one piece of `request.graph()`."""
    return replace(
        request,
        inputs=tuple(map(plain, inputs)),
        input_names=piece.graph.input_names,
        carried=(),
        resident_inputs=(),
        resident_results=(),
        _graph=LazyGraph(lambda: piece.graph, piece.graph),
    )


def partition(graph: Graph, unsupported: Collection[str]) -> list[Piece | fx.Node]:
    """The graph as steps in running order: the largest pieces with no `unsupported` node, and single nodes for PyTorch.

    A piece takes and gives only dense tensors of fixed shapes, so nodes that need anything else stay outside.
    """
    from graphlib import TopologicalSorter
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    nodes = graph.module.graph.nodes
    outside = {node for node in nodes if node.name in unsupported or not _can_be_inside(node)}
    for node in reversed(nodes):
        # A piece's results are fresh copies, in which as_strided would not find the storage that it addresses.
        if node in outside and (is_view(node) or "as_strided" in str(node.target)) and _feeds_as_strided(node):
            outside.update(arg for arg in node.all_input_nodes[:1] if is_view(arg))
    outside |= {node for node in nodes if node.target is operator.getitem and node.args[0] in outside}
    support = create_op_support(lambda modules, node: node.op == "call_function" and node not in outside)
    draws = [node for node in nodes if node in outside and has_tag(node, torch.Tag.nondeterministic_seeded)]
    after = dict(zip(draws[1:], draws))  # Random operators keep eager's order, so that a seed gives eager's numbers.
    with ExitStack() as undo:
        for later, earlier in after.items():
            if later not in earlier.users:  # The partitioner knows of no order but that of users.
                earlier.users[later] = None
                undo.callback(earlier.users.pop, later)
        partitioner = CapabilityBasedPartitioner(graph.module, support, allows_single_node_partition=True)
        proposed = partitioner.propose_partitions()

    steps: dict[fx.Node, Piece | fx.Node] = {node: node for node in nodes if node.op in ("call_function", "get_attr")}
    for group in proposed:
        piece = extract(graph, group.nodes)
        steps.update(dict.fromkeys(piece.nodes, piece) if piece.outputs else {})
    sorter: TopologicalSorter[Piece | fx.Node] = TopologicalSorter()
    for node, step in steps.items():
        earlier = [*node.all_input_nodes, after.get(node, node)]
        sorter.add(step, *(steps[arg] for arg in earlier if steps.get(arg, step) is not step))
    return list(sorter.static_order())


def _can_be_inside(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and _can_be_inside(node.args[0])
    results = examples_of(node)
    return bool(results) and all(map(is_static, results)) and all(map(is_static_tensor, node.all_input_nodes))


def _feeds_as_strided(node: fx.Node) -> bool:
    return "as_strided" in str(node.target) or (is_view(node) and any(map(_feeds_as_strided, node.users)))
