"""A graph with symbolic sizes, and which of them may be padded or split."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Collection, Mapping

from hal._torch.tracing import leaving_no_caches
from hal.frontend.domain import Constraint, Domain, Size, Values, symbols_in

if TYPE_CHECKING:
    from hal.graph import Graph


@dataclass(frozen=True, eq=False)
class SymbolicGraph:
    """A graph with its domain, and what `analysed` found. An artifact stores that, so loading needs no analysis."""

    graph: Graph
    domain: Domain
    example: Values
    """The sizes that it was captured at, all 2 or more."""
    results: tuple[tuple[Size | None, ...], ...]
    """The shapes of its results."""
    extents: tuple[str, ...]
    """Every symbolic dimension in it. Padding must make none of them shorter."""
    exact: Mapping[str, str]
    """The symbols that cannot be padded, each with the operator in the way."""
    rows: tuple[str, ...]
    """The symbols along which a call may be split, since each row's results come from that row alone."""
    verified_on: set[str | None] = field(default_factory=set)
    """The routes on which a program of it has passed the whole of verification."""
    anticipated: dict[tuple[int, ...], Graph] = field(default_factory=dict)
    """By their sizes, graphs with no padding that a backend has started on. `at` gives each once."""

    def at(self, values: Values, padded: Collection[str] = ()) -> Graph:
        """A graph of fixed shapes. With `padded` symbols, it has a further input for each real length that it needs."""
        ready = None if padded else self.anticipated.pop(tuple(values.values()), None)
        return ready or _specialized(self.graph, self.domain, values, padded)[0]


def analysed(graph: Graph, domain: Domain, example: Values, may_split: bool) -> SymbolicGraph:
    """Find which symbols of a restored graph can be padded, by trying to; and along which a call can be split."""
    from hal.graph import describe
    from hal.sizes.layouts import is_multiple
    from hal.sizes.padder import PaddingShows, shape_of

    exact: dict[str, str] = {}
    while True:
        try:
            mixed = _specialized(graph, domain, example, example.keys() - exact.keys())[1]
            break
        except PaddingShows as error:
            where = "a result" if error.node.op == "output" else str(describe(error.node))
            exact.update(dict.fromkeys(error.symbols, where))
    nodes = list(graph.module.graph.nodes)
    extents = {size for node in nodes for size in shape_of(node) if isinstance(size, str)}
    outputs: Any = nodes[-1].args[0]
    results = tuple(map(shape_of, outputs))
    derived = [size for shape in domain.shapes for size in shape if size not in example]
    uneven = {s for shape in results for size in shape for s in symbols_in(size) if not is_multiple(size, s)}
    equal = symbols_in(*(each.text for each in _relations(domain) if "==" in each.text))
    joined = {*mixed, *exact, *symbols_in(*derived), *uneven, *equal}
    rows = tuple(symbol for symbol in example if may_split and symbol not in joined)
    return SymbolicGraph(graph, domain, example, results, tuple(sorted(extents)), exact, rows)


def unpadded(graph: Graph, domain: Domain, example: Values) -> SymbolicGraph:
    """Without the analysis, for a job whose caller does any padding."""
    from hal.graph.stored.serializing import result_sizes

    results = result_sizes(graph.stored.text)
    return SymbolicGraph(graph, domain, example, results, (), dict.fromkeys(example, "its caller"), ())


def _relations(domain: Domain) -> list[Constraint]:
    """The constraints between symbols."""
    return [each for each in domain.constraints if len(symbols_in(each.text)) > 1]


@leaving_no_caches()
def _specialized(graph: Graph, domain: Domain, values: Values, padded: Collection[str]) -> tuple[Graph, set[str]]:
    """The graph at these sizes, which needs neither the model nor the tracer; and the padder's `mixed` symbols."""
    from hal.graph import Graph
    from hal.graph.editing import fold_sizes
    from hal.graph.stored.serializing import decode_at
    from hal.sizes.padder import Padder
    from hal.sizes.rules import rule_for

    module = decode_at(graph.stored.text, values)
    padder = Padder(module.graph, values, padded, [symbols_in(each.text) for each in _relations(domain)])
    lengths = padder.run(rule_for)
    fold_sizes(module)
    return Graph(module, graph.weights, (*graph.input_names, *lengths)), padder.mixed
