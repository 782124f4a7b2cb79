"""A job for one signature or size bucket, and the request that a backend gets for it."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from torch import Tensor

from hal._torch.tracing import require_graphs
from hal.compiler.selection import Selection
from hal.contract.executable import Executable
from hal.contract.request import LazyGraph, Request
from hal.errors import OR_FALL_BACK, ArtifactError, CompileError
from hal.frontend.calls import Call
from hal.frontend.flat import FlatModule
from hal.frontend.replay import FlatGraph
from hal.frontend.results import ResultSpec
from hal.frontend.source import Source
from hal.frontend.tensors import blank, spec_of
from hal.runtime.variant import Variant
from hal.sizes.buckets import Bucket

if TYPE_CHECKING:
    from hal.graph import Graph


@dataclass(frozen=True)
class Specialization:
    """It holds no weights and no eager results, so a variant can keep it, to make its request again."""

    selection: Selection
    call: Call
    results: ResultSpec
    bucket: Bucket | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the request."""
    traced: Graph | None = None
    """The job's own graph, if it does not compile the model's call."""
    captured: Callable[[], Graph] | None = None
    """Gives the graph of the model's call, if that is known without a capture."""
    expected: Sequence[Tensor] = ()
    """Meta tensors like eager's results, which a captured graph must match."""

    def request(self, source: Source, examples: Sequence[Tensor] | None = None) -> Request:
        """A request over a new shadow of the source. `examples` are for a graph that the job has traced."""
        request = replace(self.selection.request(source, self.results), carried=self.results.carried, **self.fields)
        if self.traced is not None:
            return _with_graph(request, self.traced, examples)
        call, bucket = self.call, self.bucket
        module = source.flat(request.model, call, self.results, self.selection.precision)
        request = replace(
            request,
            inputs=tuple(call.tensors),
            input_names=call.spec.tensor_names(),
            result_dtypes=self.results.dtypes,
            shared=source.shared,
            lends_weights=request.lends_weights or request.config.quantize is not None,
            _module=module,
            _graph=LazyGraph(self.captured or (bucket.graph if bucket else lambda: self._capture(source, module))),
        )
        return bucket.request(request) if bucket else request

    def variant(self, executable: Executable, request: Request) -> Variant:
        """The variant for what the backend has made of one of its requests."""
        kept = replace(self, fields={**self.fields, "route": request.route}, captured=None)
        if self.traced is None and (graph := request._captured) is not None:
            from hal.graph.stored.restored import RestoredGraph

            with suppress(ArtifactError):  # As text, a graph takes a fraction of the memory.
                kept = replace(
                    kept, captured=functools.partial(RestoredGraph, graph.stored.text, graph.stored.constants)
                )
        return Variant(self.selection.plugin, executable, request, kept.request, self.call, self.results, self.bucket)

    def _capture(self, source: Source, module: FlatModule) -> Graph:
        """Export can be mistaken, as about `out=` or autocast, so its shapes are checked even without verification."""
        require_graphs('use backend="torch"')  # The import itself fails on an older torch.
        from hal.graph.capture.exporting import capture

        call, decompositions = self.call, self.selection.plugin.decompositions()
        graph = capture(module, call.tensors, call.spec.tensor_names(), decompositions, source.graph(call))
        for name, traced, eager in zip(self.results.names, _result_examples(graph), self.expected):
            if not isinstance(traced, Tensor) or not all(isinstance(size, int) for size in traced.shape):
                continue
            if traced.shape != eager.shape or (self.selection.config.precision is None and traced.dtype != eager.dtype):
                raise CompileError(
                    f"the model cannot be exported: {name} would be {spec_of(traced)}, not {spec_of(eager)}",
                    code="export",
                    help=f"give any out= argument its result's shape, and run an LSTM outside autocast; {OR_FALL_BACK}",
                    stage="export",
                )
        return graph


def _with_graph(request: Request, graph: Graph, examples: Sequence[Tensor] | None) -> Request:
    if examples is None:
        likes = [node.meta["val"] for node in graph.arguments[len(graph.weights) :]]
        examples = [blank(like.shape, like.dtype, like.device) for like in likes]
    return replace(
        request,
        inputs=tuple(examples),
        input_names=graph.input_names,
        result_dtypes=tuple(like.dtype for like in _result_examples(graph)),
        _module=FlatGraph(graph),
        _graph=LazyGraph(lambda: graph, graph),
    )


def _result_examples(graph: Graph) -> list[Any]:
    results: Any = graph.module.graph.output_node().args[0]
    return [node.meta.get("val") for node in results]
