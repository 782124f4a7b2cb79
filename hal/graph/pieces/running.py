"""Running a graph's nodes in PyTorch, and handing its pieces to a backend."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

from torch import Tensor, fx

from hal.contract.request import LazyGraph, Request
from hal.frontend.tensors import plain
from hal.graph.graph import Graph
from hal.graph.pieces.partitioning import Piece


def evaluate_all(graph: Graph, request: Request, inputs: Sequence[Tensor]) -> dict[fx.Node, Any]:
    """Every node's value."""
    interpreter = fx.Interpreter(graph.module, garbage_collect_values=False)
    interpreter.run(*(weight.read(request.module) for weight in graph.weights), *inputs)
    return interpreter.env


def request_for(piece: Piece, request: Request, inputs: Sequence[Tensor]) -> Request:
    """A request whose `graph()` is the piece's."""
    return replace(
        request,
        inputs=tuple(map(plain, inputs)),
        input_names=piece.graph.input_names,
        carried=(),
        resident_inputs=(),
        resident_results=(),
        _graph=LazyGraph(lambda: piece.graph, piece.graph),
    )
