"""Running a graph's nodes in PyTorch, and handing its pieces to a backend."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, Mapping, Sequence

from torch import Tensor, fx

from hal.contract.request import Request
from hal.graph.graph import Graph
from hal.graph.partitioning import Piece
from hal.model.calls import plain


def evaluate(graph: Graph, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """One node's value, given those before it."""
    target: Any = node.target
    if node.op == "get_attr":
        return operator.attrgetter(target)(graph.module)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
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
        _graphs=dict.fromkeys(request._graphs, piece.graph),
    )


def captured(request: Request) -> Graph:
    """The graph that the backend last asked for."""
    return list(request._graphs.values())[-1]
