"""Rewriting a graph so that padding cannot show in its results.

Each tensor has its real elements first along every padded dimension, and after them anything at all, even NaN. The
real lengths become further inputs. An operator that reads along a padded dimension first has the padding replaced by
a value that it ignores. An operator with no rule in `hal.sizes.rules` cannot take padding.
"""

from __future__ import annotations

import functools
import logging
from typing import Any, Callable, Collection, Iterable, NamedTuple, Sequence, TypeVar

import torch
from torch import fx

from hal._torch.eager import named_arguments, tree_flatten
from hal.errors import CompileError
from hal.frontend.domain import Size, Values, evaluate, substituted, symbols_in
from hal.graph.editing import add_argument, add_call
from hal.graph.nodes import is_number
from hal.sizes.layouts import Layout

log = logging.getLogger("hal")

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])

_PRODUCTS = {aten.linear.default: 1, aten.mm.default: 1, aten.addmm.default: 2}
"""The matrix products, each with the index of the argument that is its weights."""
_LARGE_WEIGHTS = 2**16


class PaddingShows(CompileError):
    """The padding of these symbols would show, at this node."""

    def __init__(self, symbols: set[str], node: fx.Node) -> None:
        super().__init__(f"padding would show at {node.target}")
        self.symbols, self.node = symbols, node


class Rule(NamedTuple):
    """How one operator takes padding. `apply(padder, *arguments)` may return nodes that replace its results."""

    apply: Callable[..., Any]
    sized: bool = False
    """Whether the rule handles arguments that are padded sizes. If not, such an argument is refused."""


RULES: dict[Any, Rule] = {}


def rule(*operators: Any, sized: bool = False) -> Callable[[F], F]:
    """Register a rule. Give an overload; or a string of operators' names, each of which stands for all overloads."""

    def register(function: F) -> F:
        for op in operators:
            RULES.update(dict.fromkeys(op.split() if isinstance(op, str) else [op], Rule(function, sized)))
        return function

    return register


class Padder:
    """Edits a graph that is specialised at the padded sizes. `node` is the node whose rule is running."""

    node: fx.Node

    def __init__(self, graph: fx.Graph, values: Values, padded: Collection[str], related: Sequence[set[str]]) -> None:
        """`values` are the padded sizes. `related` has a set of symbols for each constraint that ties several."""
        self.graph, self._values, self._padded, self._related = graph, values, set(padded), related
        self.mixed: set[str] = set()
        """The symbols along which one element's result depends on others, or on its position."""
        self.layouts: dict[fx.Node, dict[Size, Layout]] = {}
        """For each node, the layouts of its dimensions that have several factors, by their sizes."""
        self.aranges: dict[fx.Node, Size] = {}
        """The tensors that hold 0, 1, 2, ... up to a padded size."""
        self._lengths: dict[str, fx.Node] = {}
        self._emitted: dict[Any, fx.Node] = {}
        self._done: set[fx.Node] = set()
        self._swapped: dict[fx.Node, fx.Node] = {}
        self._arguments = graph.find_nodes(op="placeholder")

    def run(self, rule_for: Callable[[fx.Node], Rule | None]) -> list[str]:
        """Rewrite the graph, and return the expression for each length that it now takes; or raise `PaddingShows`."""
        for node in list(self.graph.nodes) if self._padded else ():
            self.node, operands = node, node.all_input_nodes
            sizes = [size for each in (node, *operands) for size in _flat(each.meta.get("sizes"))]
            if node.op == "output":
                for result in operands:
                    self._refuse_interleaved(result, range(len(shape_of(result))))
                    self.mixed |= symbols_in(self.aranges.get(result))
            elif self.is_padded(*sizes) and node not in self._done and not is_number(node):
                dims = [symbols_in(size) for size in shape_of(node)]
                self.mixed |= {symbol for symbol in self._padded if sum(symbol in dim for dim in dims) > 1}
                if node.op == "call_function":
                    self._rewrite(rule_for(node), operands, sizes)
        return list(self._lengths)

    def argument(self, name: str) -> Any:
        """The operator's argument of this name in its schema, or else that argument's default."""
        return named_arguments(self.node.target, self.node.args, dict(self.node.kwargs))[name]

    def is_padded(self, *sizes: Any) -> bool:
        """Whether any of these sizes depends on a padded symbol. A size may also be a node that computes one."""
        return not self._padded.isdisjoint(symbols_in(*map(size_of, sizes)))

    def padded_dims(self, x: fx.Node, dims: Iterable[int] | None = None) -> list[int]:
        """The dimensions in which `x` is padded: among `dims`, or else among all."""
        shape = shape_of(x)
        every = range(len(shape)) if dims is None or not shape else sorted({dim % len(shape) for dim in dims})
        return [dim for dim in every if self.is_padded(shape[dim])]

    def refuse(self, *sizes: Any) -> None:
        """Raise `PaddingShows` if any of these sizes is padded."""
        if self.is_padded(*sizes):
            raise PaddingShows(symbols_in(*map(size_of, sizes)) & self._padded, self.node)

    def refuse_dims(self, x: fx.Node, dims: Iterable[int] | None = None) -> None:
        """Raise `PaddingShows` if `x` is padded in any of these dimensions, or else in any at all."""
        self.refuse(*(shape_of(x)[dim] for dim in self.padded_dims(x, dims)))

    def reads_positions(self, x: fx.Node, dims: Iterable[int]) -> None:
        """Note that the operator depends on positions in these dimensions, so their real elements must come first."""
        dims = self.padded_dims(x, dims)
        self._refuse_interleaved(x, dims)
        self.mixed |= symbols_in(*(shape_of(x)[dim] for dim in dims))

    def fill(self, x: fx.Node, dims: Iterable[int], value: Any) -> None:
        """Give the operator `value` in the padding of these dimensions, which it reads across."""
        dims = self.padded_dims(x, dims)
        self.mixed |= symbols_in(*(shape_of(x)[dim] for dim in dims))
        self.swap(x, self.masked(self._swapped.get(x, x), self.real_mask(x, dims), value))

    def swap(self, x: fx.Node, new: fx.Node) -> None:
        """Replace the operator's operand `x` by `new`, which has the same real elements."""
        self.node.replace_input_with(self._swapped.get(x, x), new)
        self._swapped[x] = new

    def masked(self, x: fx.Node, real: fx.Node | None, value: Any) -> fx.Node:
        """`x`, with `value` wherever `real` is false."""
        if real is None:
            return x
        if x.meta["val"].dtype == torch.bool and not value:  # Not every backend can select among booleans.
            return self.emit(aten.logical_and.default, real, x)
        return self.emit(aten.where.self, real, x, self.scalar(value, x.meta["val"]))

    def real_mask(self, x: fx.Node, dims: Iterable[int] | None = None) -> fx.Node | None:
        """True at the real elements of these dimensions. It broadcasts to `x`; None if there is no padding."""
        masks = []
        for dim in self.padded_dims(x, dims):
            layout, mask = self.layout(x, dim), None
            for depth, factor in enumerate(layout):
                below = self.emit(aten.lt.Tensor, self.arange(self.extent(factor), x), self._length(factor))
                below = self.emit(aten.view.default, below, [-1] + [1] * (len(layout) - depth - 1))
                mask = below if mask is None else self.emit(aten.logical_and.default, mask, below)
            masks.append(self.emit(aten.view.default, mask, [-1] + [1] * (len(shape_of(x)) - dim - 1)))
        return functools.reduce(functools.partial(self.emit, aten.logical_and.default), masks) if masks else None

    def layout(self, x: fx.Node, dim: int) -> Layout:
        """The factors of one dimension, with a number for each symbol that is not padded."""
        size = shape_of(x)[dim]
        return self._layouts(x).get(size) or (self.in_padded_symbols(size),)

    def in_padded_symbols(self, size: Size) -> Size:
        """The size, with a number for each symbol that is not padded."""
        if not self.is_padded(size):
            return self.extent(size)
        return substituted(str(size), {s: s if s in self._padded else value for s, value in self._values.items()})

    def extent(self, size: Any) -> int:
        """A size with its padding."""
        return int(evaluate(size_of(size), self._values))

    def number(self, size: Size) -> fx.Node:
        """A size without its padding, as a tensor."""
        self.mixed |= symbols_in(size)
        return self._length(size)

    def arange(self, count: int, like: fx.Node) -> fx.Node:
        """The integers from 0 up to `count`, on the device of `like`."""
        return self.emit(aten.arange.start_step, 0, count, dtype=torch.int64, device=like.meta["val"].device)

    def scalar(self, value: Any, like: Any) -> fx.Node:
        """A scalar tensor with the dtype and device of the example `like`."""
        return self.emit(aten.scalar_tensor.default, value, dtype=like.dtype, device=like.device)

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a node before the operator's node, or reuse an equal node that was added earlier."""
        key = repr((op, args, kwargs))
        if key not in self._emitted:
            with self.graph.inserting_before(self.node), self._arguments[-1].meta["val"].fake_mode:
                self._emitted[key] = add_call(self.graph, op, *args, **kwargs)
            self._emitted[key].meta["place"] = self.node.meta["place"]
        return self._emitted[key]

    def _length(self, size: Size) -> fx.Node:
        if not self.is_padded(size):
            return self.emit(aten.scalar_tensor.default, self.extent(size), dtype=torch.int64)
        if str(size) not in self._lengths:
            with self.graph.inserting_after(self._arguments[-1]), self._arguments[-1].meta["val"].fake_mode:
                node = add_argument(self.graph, "length", torch.empty((), dtype=torch.int64))
            self._arguments.append(self._lengths.setdefault(str(size), node))
        return self._lengths[str(size)]

    def _rewrite(self, rule: Rule | None, operands: Sequence[fx.Node], sizes: Sequence[Any]) -> None:
        node, self._swapped = self.node, {}
        if rule is None or any(None in shape_of(each) for each in (node, *operands)):
            return self.refuse(*sizes)
        if not rule.sized:
            self.refuse(*filter(is_number, operands))
        try:
            new = rule.apply(self, *node.args, **node.kwargs)
        except (TypeError, IndexError, RuntimeError):  # A form of the operator that the rule does not know.
            log.debug("the rule for padding %s failed", node.target, exc_info=True)
            return self.refuse(*sizes)
        if node not in self.aranges and node.target is not aten.index.Tensor:  # Those rules handle aranges.
            self.mixed |= symbols_in(*map(self.aranges.get, operands))
        if node not in self.layouts:
            self._inherit_layouts(operands)
        if new is None and node.target in _PRODUCTS:
            new = self._without_padded_rows()
        if isinstance(new, fx.Node):
            self._replace(node, new)
        elif new is not None:
            self._replace_results(new)
        return None

    def _without_padded_rows(self) -> fx.Node | None:
        """A large product, with zeros in the rows that are padding. That tells a backend not to compute them."""
        node: Any = self.node
        weights = node.args[_PRODUCTS[node.target]].meta["val"]
        is_large = weights.dim() == 2 and weights.numel() >= _LARGE_WEIGHTS
        real = self.real_mask(node, range(len(shape_of(node)) - 1)) if is_large else None
        return real and self.masked(self.emit(node.target, *node.args, **node.kwargs), real, 0)

    def _inherit_layouts(self, operands: Sequence[fx.Node]) -> None:
        """Give the result its operands' layouts. Dimensions of equal size may meet, so their layouts must agree."""
        merged = {size: layout for x in operands for size, layout in self._layouts(x).items()}
        self.layouts[self.node] = {size: merged[size] for size in _flat(self.node.meta["sizes"]) if size in merged}
        for size, layout in merged.items():
            for x in (self.node, *operands):
                others = [] if is_number(x) else filter(self.is_padded, _flat(x.meta.get("sizes")))
                if any(self._may_be_equal(o, size) and self._layouts(x).get(o) != layout for o in others):
                    self.refuse(*layout[1:])

    def _may_be_equal(self, first: Size, second: Size) -> bool:
        """Whether two sizes may be equal in every call, and not only at these sizes."""
        if self.extent(first) != self.extent(second):
            return False
        elsewhere = {symbol: 1009 * index + 997 for index, symbol in enumerate(self._values)}
        tied = any(symbols & symbols_in(first) and symbols & symbols_in(second) for symbols in self._related)
        return tied or bool(evaluate(first, elsewhere) == evaluate(second, elsewhere))

    def _layouts(self, x: fx.Node) -> dict[Size, Layout]:
        return self.layouts.get(x, {})

    def _refuse_interleaved(self, x: fx.Node, dims: Iterable[int]) -> None:
        """Raise `PaddingShows` if padding lies between the real elements of any of these dimensions."""
        for dim in dims:
            self.refuse(*self._layouts(x).get(shape_of(x)[dim], ())[1:])

    def _replace_results(self, results: Any) -> None:
        for user in list(self.node.users):
            self._done.add(user)
            if user.users:
                self.layouts[user] = self.layouts[self.node]
                self._replace(user, results[user.args[1]])
            else:
                self.graph.erase_node(user)
        self.graph.erase_node(self.node)

    def _replace(self, old: fx.Node, new: fx.Node) -> None:
        """Make `old` an alias of `new`. The old node stays, since the tensor's sizes and layouts are kept under it."""
        like, made = old.meta["val"], new.meta["val"]
        if made.dtype != like.dtype:
            new = self.emit(aten._to_copy.default, new, dtype=like.dtype)
        if made.stride() != like.stride():  # Later views may count on the strides.
            order = sorted(range(like.dim()), key=lambda dim: -like.stride(dim))
            new = self.emit(aten.permute.default, new, order)
            new = self.emit(aten.clone.default, new, memory_format=torch.contiguous_format)
            new = self.emit(aten.permute.default, new, [order.index(dim) for dim in range(like.dim())])
        old.target, old.args, old.kwargs = aten.alias.default, (new,), {}


def shape_of(x: fx.Node) -> tuple[Any, ...]:
    """A tensor's symbolic shape."""
    sizes = x.meta.get("sizes")
    return sizes if isinstance(sizes, tuple) else ()


def size_of(argument: Any) -> Any:
    """An argument's symbolic size: its expression if it is a node, and otherwise the number itself."""
    return argument.meta.get("sizes") if isinstance(argument, fx.Node) else argument


def _flat(sizes: Any) -> list[Any]:
    return list(tree_flatten(sizes)[0])
