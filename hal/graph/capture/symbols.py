"""The tracer's guards on symbolic sizes, which make up a graph's domain."""

from __future__ import annotations

import inspect
import os
from contextlib import contextmanager
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, fx, nn

from hal._torch.eager import scalar_assertion
from hal._torch.tracing import assume, expression_of, size_conditions, size_hint, watch_size_guards
from hal.errors import ArtifactError
from hal.frontend.domain import Constraint, Domain
from hal.frontend.frames import source_at
from hal.graph.capture.stand_ins import sizes_as_numbers
from hal.graph.nodes import SYMBOLIC, adds_zero
from hal.graph.stored.examples import SizePrinter

aten = torch.ops.aten
_VIEWS = (aten.unsqueeze.default, aten.view.default, aten.slice.Tensor, aten.expand.default, aten.alias.default)


class _Guard(NamedTuple):
    expression: Any
    place: str
    incidental: bool
    """Whether torch asked for its own reasons, such as strides. The model's own Python did not branch on it."""


class Symbols:
    """For one capture: the dimensions that are to vary, by input, and what the tracer learns of them."""

    def __init__(self, dims: Sequence[Sequence[int]]) -> None:
        self.dims = dims
        self._guards: list[_Guard] = []
        self._sizes: dict[tuple[int, int], Any] = {}
        self._symbols: dict[tuple[int, int], Any] = {}
        """By input and dimension, the symbol that the tracer began with, before it found any sizes to be equal."""
        self._updated: Callable[[Any], Any] = lambda expression: expression

    @contextmanager
    def watching(self, model: nn.Module, inputs: Sequence[Tensor], in_torch: Callable[[], bool]) -> Iterator[None]:
        """Note each guard with the line that adds it. `in_torch` says whether a function of torch's is running."""
        self._sizes = {(index, dim): inputs[index].shape[dim] for index, dims in enumerate(self.dims) for dim in dims}
        self._symbols = {place: expression_of(size, as_made=True) for place, size in self._sizes.items()}
        self._guards, running = [], True

        def note(expression: Any) -> None:
            place = source_at(inspect.currentframe()).rpartition(f"site-packages{os.sep}")[2] if running else ""
            self._guards.append(_Guard(expression, place, not running or in_torch()))

        self._updated = watch_size_guards(next(iter(self._sizes.values())), note)
        with sizes_as_numbers(model):
            yield
        running = False

    def domain(self, module: fx.GraphModule, inputs: Sequence[fx.Node]) -> tuple[Domain, set[Constraint]]:
        """The sizes that the graph takes, and the constraints among them that are incidental."""
        _tie_indexed_sizes(module.graph, inputs)
        printer = SizePrinter(module)
        constraints: dict[str, Constraint] = {}
        required: set[str] = set()
        for guard in (*self._guards, *_take_assertions(module, printer), *self._unnoted(inputs, printer)):
            text = printer.text(self._updated(guard.expression))
            if text is None:
                raise ArtifactError(f"hal cannot state a condition on the sizes: {guard.expression}")
            if text != "True" and (text not in constraints or not guard.incidental):
                constraints[text] = Constraint(text, guard.place)
            if not guard.incidental:
                required.add(text)
        # Where the tracer has replaced a symbol, by a number or by other symbols, these shapes show the replacement.
        shapes = tuple(tuple(map(printer.size, node.meta["val"].shape)) for node in inputs)
        if any(None in shape for shape in shapes):
            raise ArtifactError("hal cannot state how the inputs' sizes follow each other")
        fixed = [(i, dim, self._fixed_by(i, dim)) for i, dim in self._symbols if isinstance(shapes[i][dim], int)]
        incidental = {constraint for text, constraint in constraints.items() if text not in required}
        return Domain(shapes, tuple(constraints.values()), tuple(fixed)), incidental

    def _unnoted(self, inputs: Sequence[fx.Node], printer: SizePrinter) -> list[_Guard]:
        """The conditions in the tracer's own records that `watching` did not see being added.

        Such a guard may come from a branch of the model, so it must always hold. A bound counts as incidental, like
        the lower bound of 2: the tracer derives most bounds from guards, which may be incidental themselves.
        """
        sizes = [*self._sizes.values(), *(size for node in inputs for size in node.meta["val"].shape)]
        conditions, bounds = size_conditions(size for size in sizes if isinstance(size, torch.SymInt))
        noted = {guard.expression for guard in self._guards}
        guards = [_Guard(condition, "", False) for condition in conditions if condition not in noted]
        # A bound that cannot be printed is on a size that depends on tensors' values. The graph asserts it as it runs.
        return guards + [_Guard(bound, "", True) for bound in bounds if printer.text(self._updated(bound))]

    def _fixed_by(self, index: int, dim: int) -> str:
        """The line that fixed the size of an input's dimension, perhaps through other sizes that it must equal."""
        equalities = [(g.expression.free_symbols, g.place) for g in self._guards if g.expression.is_Equality]
        tied = {self._symbols[index, dim]}
        for symbols, _ in equalities * 2:
            tied |= symbols if tied & symbols else set()
        return next((place for symbols, place in equalities if place and len(symbols) == 1 and tied & symbols), "")


def _take_assertions(module: fx.GraphModule, printer: SizePrinter) -> list[_Guard]:
    """Remove the graph's assertions on the inputs' sizes, and return them: they can be checked before it runs."""
    taken = []
    for node in module.graph.find_nodes(op="call_function", target=scalar_assertion()):
        condition = node.args[0].meta.get("val") if isinstance(node.args[0], fx.Node) else None
        if isinstance(condition, torch.SymBool) and printer.size(condition) is not None:
            taken.append(_Guard(expression_of(condition), "", False))
            module.graph.erase_node(node)
    return taken


def _tie_indexed_sizes(graph: fx.Graph, inputs: Sequence[fx.Node]) -> None:
    """Make two inputs' sizes equal where one indexes the other.

    `mask[torch.arange(batch)]` also works for a mask with more rows, but is meant for a mask with `batch` rows.
    """
    symbols = {expression_of(size) for node in inputs for size in node.meta["val"].shape if isinstance(size, SYMBOLIC)}
    for node in graph.find_nodes(op="call_function", target=aten.index.Tensor):
        table, indices = node.args
        for size, index in zip(table.meta["val"].shape, indices):
            while index is not None and (index.target in _VIEWS or adds_zero(index)):
                index = index.args[0]
            if index is not None and index.target is aten.arange.start_step:
                pair = size, index.meta["val"].shape[0]
                are_inputs = all(isinstance(each, SYMBOLIC) and expression_of(each) in symbols for each in pair)
                if are_inputs and size_hint(pair[0]) == size_hint(pair[1]):
                    assume(pair[0] == pair[1])
