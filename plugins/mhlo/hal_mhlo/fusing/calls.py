"""Putting together one call of a kernel: its operands, and its formula."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, Sequence, TypeVar

import torch
from torch import Tensor, fx

from hal_mhlo.kernels.specs import MOST_BUFFERS, POINTWISE, Spec, Step, View
from hal_mhlo.lowering.primitives import kernel
from hal_mhlo.lowering.tracing import Tracer, Value, aten, dtype_name, operator_name
from hal_mhlo.passes.layouts import Layout, beneath
from hal_mhlo.passes.rewriting import is_pointwise, rewrite, shape_of

G = TypeVar("G")

MOST_NODES = MOST_BUFFERS // 2 - 2
"""The most nodes in one formula. Each node has at most two operands from outside."""


class KernelCall:
    """Builds one call of a kernel. Each tensor that a view is asked for becomes an operand."""

    def __init__(self, operands: Sequence[Value] = ()) -> None:
        self._tracer = Tracer.current()
        self._operands = [operand.node for operand in operands]
        self._steps: dict[Step, int] = {}

    @property
    def formula(self) -> tuple[Step, ...]:
        return tuple(self._steps)

    def view(self, x: Tensor, suits: Callable[[View], bool] = lambda view: True, reads_selection: bool = False) -> View:
        """`x` as a view of the earliest tensor that it only rearranges, among the views that `suits` accepts.

        If there is none, the view is of `x` itself, which XLA then computes. With `reads_selection`, slices that
        are selected by index are read where they lie too, provided that each matrix is within one of them.
        """
        for base, layout in beneath(self._tracer.node_of(x)):  # noqa: B007
            if suits(view := View(0, dtype_name(x.dtype), *layout)):
                break
        if reads_selection and is_selection(base):
            source, _, indices = base.args
            size = math.prod(shape_of(base)[1:])
            if all(axis.size * axis.stride <= size for axes in view.dims[1:] for axis in axes):
                return view._replace(buffer=self._buffer(source), selection=(self._buffer(indices), size))
        return view._replace(buffer=self._buffer(base))

    def result_view(self, layout: Layout) -> View:
        """A view of the result, whose buffer comes last: so ask for it after all operands."""
        return View(len(self._operands), "float32", *layout)

    def step(self, op: str, *operands: Any) -> int:
        """Add a step to the formula, unless it has the same one, and return its number."""
        return self._steps.setdefault(Step(op, operands), len(self._steps))

    def load(self, x: Tensor) -> int:
        """Add a step that reads a stack of matrices, or that is a number if all its elements are."""
        base: Any = beneath(self._tracer.node_of(x))[0][0]
        if base.target is aten.lift_fresh_copy.default and x.dtype == torch.float32:
            return self.step("number", base.args[0].item().hex())
        return self.step("load", self.view(x, has_plain_rows))

    def emit(self, spec: Spec, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Value:
        """Add the call to the graph, and return its result."""
        launch = self._tracer.launch(spec, len(self._operands))
        return self._tracer.record(kernel, (launch, *self._operands), {}, shape, dtype)

    def _buffer(self, node: Any) -> int:
        if node not in self._operands:
            self._operands.append(node)
        return self._operands.index(node)


def is_selection(node: Any) -> bool:
    """Whether the node takes slices along the first dimension, by their indices."""
    return bool(node.target is aten.index_select.default and node.args[1] == 0)


def replace_groups(
    results: Sequence[Value], groups: Mapping[fx.Node, G], fuse: Callable[[G, Any], Tensor]
) -> list[Value]:
    """Put `fuse(group, arguments)` in the place of each group's last node. `arguments` has each node's new ones."""
    arguments = {}

    def change(node: fx.Node, args: Any) -> Tensor | None:
        arguments[node] = args
        return fuse(groups[node], arguments) if node in groups else None

    return rewrite(results, change)


def has_plain_rows(view: View) -> bool:
    """Whether each row is contiguous, or all one element."""
    return view.stride(2) in (0, 1)


def formula_operator(node: Any) -> str | None:
    """The node's operator by its name in a formula; None if no formula can hold the node."""
    name = operator_name(node)
    if name not in POINTWISE or node.kwargs or not all(isinstance(each, fx.Node) for each in node.args):
        return None
    numbers = node.args[name == "where" :]
    return name if is_pointwise(node) and all(map(is_float32, numbers)) else None


def is_float32(node: Any) -> bool:
    """Whether the node's result is in the one dtype that kernels compute in."""
    return bool(node.meta["tensor_meta"].dtype == torch.float32)
