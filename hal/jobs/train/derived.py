"""Programs that the core derives from a model's joint graph. To a backend, each is an ordinary graph."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, Sequence

from torch import Tensor

from hal.compiler.reference import Reference
from hal.contract.executable import Executable
from hal.contract.request import LazyGraph, Request
from hal.frontend.replay import FlatGraph
from hal.frontend.source import Source
from hal.frontend.tensors import blank
from hal.runtime.variant import Variant
from hal.verify.verdict import Verdict

if TYPE_CHECKING:
    from hal.graph import Graph


class Derived(Protocol):
    """What the routes need to know of such a program."""

    def variant(self, executable: Executable, request: Request) -> Variant:
        """For what the backend has compiled."""

    def verify(self, variant: Any) -> Verdict:
        """Raise `VerificationError` unless it agrees with eager."""


class DerivedVariant(Variant):
    """Its flat results are named by `names`, of which the first may be the model's own."""

    def __init__(self, reference: Reference, executable: Executable, request: Request, names: Sequence[str]) -> None:
        results = reference.results._replace(names=tuple(names), carried=request.carried)
        super().__init__(reference.selection, reference.call, results, executable, request, reference=reference)
        self._own_graph = request.graph()

    def request(self, source: Source) -> Request:
        request = derived_request(self._selection.request(source), self._own_graph, None, self.results.carried)
        return replace(request, route=self.report.route)


def derived_request(
    request: Request, graph: Graph, inputs: Sequence[Tensor] | None, carried: Sequence[tuple[int, int]] = ()
) -> Request:
    """The request for a derived graph, from one that has no inputs yet. Without `inputs`, the examples are zeros."""
    likes = [node.meta["val"] for node in graph.arguments[len(graph.weights) :]]
    return replace(
        request,
        inputs=tuple(blank(like.shape, like.dtype, like.device) for like in likes) if inputs is None else tuple(inputs),
        input_names=graph.input_names,
        carried=tuple(carried),
        atomic=bool(carried),
        _module=FlatGraph(graph),
        _graph=LazyGraph(lambda: graph, graph),
    )
