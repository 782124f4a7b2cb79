"""Addresses in a kernel's buffers, and dividing those into parts."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from hal_mhlo.kernels.language import FLOAT, INDEX, INT8, INT16, INT32, Index, Pointer, Term, least, loop
from hal_mhlo.kernels.specs import Axis, View

_ELEMENTS = {"float32": FLOAT, "bfloat16": INT16, "int8": INT8, "bool": INT8, "int32": INT32, "int64": INDEX}
_ELEMENTS_PER_TASK = 2**13


class Matrix(NamedTuple):
    """The addresses of one matrix's elements."""

    first: Pointer
    rows: Sequence[Axis]
    columns: Sequence[Axis]

    @classmethod
    def of(cls, buffers: Sequence[Pointer], view: View, layer: Index) -> Matrix:
        """One layer of a view that is a stack of matrices."""
        stack, rows, columns = view.dims
        distance = offset(stack, layer) + view.start
        if view.selection is not None:
            indices, size = buffers[view.selection[0]].of(INDEX), view.selection[1]
            distance = indices[distance // size] * size + distance % size
        first = buffers[view.buffer].of(_ELEMENTS[view.dtype]) + distance
        return cls(first, rows or [Axis(1, 1)], columns or [Axis(1, 1)])

    @classmethod
    def dense(cls, first: Pointer, rows: int, columns: int) -> Matrix:
        """A row-major matrix."""
        return cls(first, [Axis(rows, columns)], [Axis(columns, 1)])

    def at(self, row: Index, column: Index = 0) -> Pointer:
        """An element's address."""
        return self.first + offset(self.rows, row) + offset(self.columns, column)

    def transposed(self) -> Matrix:
        """The transposed matrix, over the same memory."""
        return Matrix(self.first, self.columns, self.rows)


class Block(NamedTuple):
    """`height` rows from `top` by `width` columns from `first`, over `depth` elements of the right operand's rows."""

    top: Index
    height: int
    first: Index
    width: Index
    depth: Index


def offset(axes: Sequence[Axis], index: Index) -> Index:
    """The distance, in elements, to an index in a dimension of these axes."""
    if len(axes) < 2:
        return index * axes[0].stride if axes else 0
    return offset(axes[:-1], index // axes[-1].size) + index % axes[-1].size * axes[-1].stride


def floats(stored: Term) -> Term:
    """Loaded elements as float32. Those of 16 bits are bfloat16, which is its upper half."""
    return (stored.to(INT32) << 16).bits_as(FLOAT) if stored.element == INT16 else stored.to(FLOAT)


def evenly(size: int, most: int, multiple: int = 1) -> int:
    """The size of a part, when dividing into the fewest equal parts of at most about `most`."""
    parts = -(-size // most)
    return -(-size // (parts * multiple)) * multiple


def share_of(task: Term, rows: int, elements: int) -> tuple[Iterator[Term], int]:
    """A loop over a task's rows, each of so many elements; and how many tasks there are."""
    share = evenly(rows, -(-_ELEMENTS_PER_TASK // elements))
    return loop(task * share, least(task * share + share, rows)), -(-rows // share)
