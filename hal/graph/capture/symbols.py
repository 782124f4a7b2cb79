"""A capture with symbolic sizes: the conditions on them that the tracer relies on, which make up the domain."""

from __future__ import annotations

import inspect
import os
from contextlib import contextmanager
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, fx, nn

from hal._torch.eager import scalar_assertion
from hal._torch.tracing import assume, expression_of, size_hint, watch_size_guards
from hal.errors import ArtifactError
from hal.frontend.frames import source_at
from hal.graph.capture.python_on_sizes import sizes_as_numbers
from hal.graph.domain import Constraint, Domain
from hal.graph.nodes import (
    SYMBOLIC,
    adds_zero,
)
from hal.graph.stored.examples import SizePrinter

aten = torch.ops.aten
_VIEWS = (aten.unsqueeze.default, aten.view.default, aten.slice.Tensor, aten.expand.default, aten.alias.default)


class _Guard(NamedTuple):
    expression: Any
    place: str
    in_torch: bool


class Symbols:
    """For one capture: the dimensions that are to vary, by input, and what the tracer learns of them."""

    def __init__(self, dims: Sequence[Sequence[int]]) -> None:
        self.dims = dims
        self._guards: list[_Guard] = []
        self._made: dict[tuple[int, int], Any] = {}
        self._updated: Callable[[Any], Any] = lambda expression: expression

    @contextmanager
    def watching(self, model: nn.Module, inputs: Sequence[Tensor], in_torch: Callable[[], bool]) -> Iterator[None]:
        """Note the tracer's conditions during a forward. `in_torch` says whether a function of torch's is running."""
        sizes = {(index, dim): inputs[index].shape[dim] for index, dims in enumerate(self.dims) for dim in dims}
        self._guards, running = [], True
        self._made = {place: expression_of(size, as_made=True) for place, size in sizes.items()}

        def note(expression: Any) -> None:
            place = source_at(inspect.currentframe()).rpartition(f"site-packages{os.sep}")[2] if running else ""
            self._guards.append(_Guard(expression, place, not running or in_torch()))

        self._updated = watch_size_guards(next(iter(sizes.values())), note)
        with sizes_as_numbers(model):
            yield
        running = False

    def domain(self, module: fx.GraphModule, inputs: Sequence[fx.Node]) -> tuple[Domain, set[Constraint]]:
        """The sizes that the graph takes; and those of the constraints that come from torch, not from the model."""
        _tie_indexed_sizes(module.graph, inputs)
        printer, assertions = SizePrinter(module), _take_assertions(module)
        found: dict[str, tuple[Constraint, bool]] = {}
        for expression, place, in_torch in (*self._guards, *assertions):
            text = printer.text(self._updated(expression))
            if text is None:
                raise ArtifactError(f"hal cannot state a condition on the sizes: {expression}")
            if text != "True" and (text not in found or not in_torch):
                found[text] = Constraint(text, place), in_torch
        shapes = tuple(tuple(map(printer.size, node.meta["val"].shape)) for node in inputs)
        if any(None in shape for shape in shapes):
            raise ArtifactError("hal cannot state how the inputs' sizes follow each other")
        fixed = [(*place, self._cause(place)) for place in self._made if isinstance(shapes[place[0]][place[1]], int)]
        constraints = tuple(constraint for constraint, _ in found.values())
        return Domain(shapes, constraints, tuple(fixed)), {each for each, in_torch in found.values() if in_torch}

    def _cause(self, place: tuple[int, int]) -> str:
        """The line that fixed a dimension's size, perhaps through other dimensions that it must equal."""
        equalities = [guard for guard in self._guards if guard.expression.is_Equality]
        tied = {self._made[place]}
        for guard in equalities * 2:
            tied |= guard.expression.free_symbols if tied & guard.expression.free_symbols else set()
        causes = [g for g in equalities if tied & g.expression.free_symbols and len(g.expression.free_symbols) == 1]
        return next((guard.place for guard in causes if guard.place), "")


def _take_assertions(module: fx.GraphModule) -> list[_Guard]:
    """Remove the graph's assertions on the inputs' sizes, and return them: they can be checked before it runs."""
    printer, taken = SizePrinter(module), []
    for node in module.graph.find_nodes(op="call_function", target=scalar_assertion()):
        condition = node.args[0].meta.get("val") if isinstance(node.args[0], fx.Node) else None
        if isinstance(condition, torch.SymBool) and printer.size(condition) is not None:
            taken.append(_Guard(expression_of(condition), "", False))
            module.graph.erase_node(node)
    return taken


def _tie_indexed_sizes(graph: fx.Graph, inputs: Sequence[fx.Node]) -> None:
    """Make two inputs' sizes equal where one indexes the other.

    `mask[torch.arange(batch)]` also works for a mask with more rows, but is meant for one with exactly as many.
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
