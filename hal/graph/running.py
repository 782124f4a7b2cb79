"""Running a graph's nodes in PyTorch, and handing its pieces to a backend."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from hal.contract.request import LazyGraph, Request
from hal.graph.graph import Graph
from hal.graph.partitioning import Piece
from hal.model.calls import plain


def evaluate(
    graph: Graph, node: fx.Node, values: Mapping[fx.Node, Any], convert: Callable[[Any], Any] = lambda value: value
) -> Any:
    """One node's value, given those before it. Its other arguments pass through `convert`."""
    target: Any = node.target
    if node.op == "get_attr":
        return operator.attrgetter(target)(graph.module)
    args, kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs), lambda value: values[value] if isinstance(value, fx.Node) else convert(value)
    )
    return target(*args, **kwargs)


def evaluate_all(graph: Graph, request: Request, inputs: Sequence[Tensor]) -> dict[fx.Node, Any]:
    """Every node's value."""
    arguments = [*(weight.read(request.module) for weight in graph.weights), *inputs]
    values: dict[fx.Node, Any] = dict(zip(graph.module.graph.find_nodes(op="placeholder"), arguments))
    for node in graph.module.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            values[node] = evaluate(graph, node, values)
    return values


def request_for(piece: Piece, request: Request, inputs: Sequence[Tensor]) -> Request:
    """A request whose `graph()` is the piece's."""
    return replace(
        request,
        inputs=tuple(map(plain, inputs)),
        input_names=piece.graph.input_names,
        _graph=LazyGraph(lambda: piece.graph, piece.graph),
    )


def run_in_weights_precision(graph: Graph, module: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The graph's results in PyTorch. Where the weights now have another dtype, that replaces the recorded one."""
    placeholders = graph.module.graph.find_nodes(op="placeholder")
    weights = [weight.read(module) for weight in graph.weights]
    dtypes = {
        node.meta["val"].dtype: tensor.dtype
        for node, tensor, weight in zip(placeholders, weights, graph.weights)
        if weight.constant is None and tensor.dtype != node.meta["val"].dtype
    }

    def converted(value: Any) -> Any:
        return dtypes.get(value, value) if isinstance(value, torch.dtype) else value

    values = {n: t.to(converted(n.meta["val"].dtype)) for n, t in zip(placeholders, [*weights, *inputs])}
    last_use = {argument: node for node in graph.module.graph.nodes for argument in node.all_input_nodes}
    for node in graph.module.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            values[node] = evaluate(graph, node, values, converted)
            for argument in node.all_input_nodes:
                if last_use[argument] is node:
                    del values[argument]
    results: Any = graph.module.graph.output_node().args[0]
    return [values[node].clone() for node in results]
