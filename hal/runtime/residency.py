"""Resident inputs for a backend that keeps only carried ones on its device: the program returns a copy of each."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor, fx, nn

from hal.contract.records import Backend
from hal.contract.request import LazyGraph, Request

if TYPE_CHECKING:
    from hal.graph import Graph


def for_backend(request: Request, backend: Backend) -> Request:
    """The request as this backend takes it. Without `resident_buffers`, resident results come back as tensors."""
    places, count = request.resident_inputs, len(request.result_dtypes)
    if backend.resident_buffers or not (places or request.resident_results):
        return request
    if not places:
        return replace(request, resident_results=())
    examples: Any = request.inputs
    return replace(
        request,
        carried=(*request.carried, *zip(places, range(count, count + len(places)))),
        resident_inputs=(),
        resident_results=(),
        result_dtypes=(*request.result_dtypes, *(examples[place].dtype for place in places)),
        _module=_ReturningInputs(request.module, places),
        _graph=LazyGraph(lambda: _returning_inputs(request.graph(), places)),
    )


class _ReturningInputs(nn.Module):
    _inner: Any

    def __init__(self, module: Any, places: Sequence[int]) -> None:
        super().__init__()
        self.model, self.training, self._places = module.model, module.training, places
        vars(self)["_inner"] = module  # As a child, it would list each weight under a second name.

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (*self._inner(*inputs), *(inputs[place].clone() for place in self._places))

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (*self._inner.compute(inputs), *(inputs[place].clone() for place in self._places))


def _returning_inputs(graph: Graph, places: Sequence[int]) -> Graph:
    copy, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    results: Any = copy.graph_copy(graph.module.graph, copies)
    inputs = [copies[graph.arguments[len(graph.weights) + place]] for place in places]
    clones = [copy.call_function(torch.ops.aten.clone.default, (node,)) for node in inputs]
    for clone, node in zip(clones, inputs):
        clone.meta.update(node.meta)
    copy.output((*results, *clones)).meta.update(graph.module.graph.output_node().meta)
    return replace(graph, module=fx.GraphModule(graph.module, copy))
