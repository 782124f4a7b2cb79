"""Applying a formula along rows: to a kernel's sums, or by itself as a norm or a softmax."""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, Sequence

from hal_mhlo.kernels import functions
from hal_mhlo.kernels.language import (
    FLOAT,
    Index,
    Pointer,
    Term,
    Variable,
    chunks,
    greatest,
    intrinsic,
    lanes_below,
    least,
    term,
    where,
)
from hal_mhlo.kernels.matrices import Matrix, floats, share_of
from hal_mhlo.kernels.specs import Cpu, Formula, Rows, View


def _maximum(a: Term, b: Term) -> Any:
    return where(a.differs(a), a, greatest(a, b))


def _minimum(a: Term, b: Term) -> Any:
    return where(a.differs(a), a, least(a, b))


OPERATORS: dict[str, Callable[..., Term]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    **{name: getattr(functions, name) for name in ("exp", "sigmoid", "tanh", "erf")},
    "div": operator.truediv,
    "eq": Term.equals,
    "ne": Term.differs,
    "maximum": _maximum,
    "minimum": _minimum,
    "where": where,
    "abs": lambda x: intrinsic("fabs", x),
    "sqrt": lambda x: intrinsic("sqrt", x),
    "rsqrt": lambda x: 1.0 / intrinsic("sqrt", x),
}
REDUCTIONS: dict[str, tuple[Callable[[Term, Term], Term], float]] = {
    "sum": (operator.add, 0.0),
    "amax": (_maximum, -math.inf),
}


def rows_kernel(spec: Rows, cpu: Cpu, buffers: Sequence[Pointer], task: Term) -> int:
    """Write the code for one task, and return the number of tasks."""
    layers, rows, columns = spec.shape
    own, tasks = share_of(task, layers * rows, columns)
    for row in own:
        place = Row(spec.formula, buffers, row // rows, row % rows)
        place.write(buffers[-1].of(FLOAT) + row * columns, 0, columns, 2 * cpu.lanes)
    return tasks


class Row:
    """A formula in one row of a stack of matrices. `sums` are the kernel's own, from the first column to write."""

    def __init__(
        self, formula: Formula, buffers: Sequence[Pointer], layer: Index, row: Index, sums: Pointer | None = None
    ) -> None:
        self._formula, self._buffers, self._layer, self._row, self._sums = formula, buffers, layer, row, sums
        self._reduced: dict[int, Term] = {}

    def write(self, result: Pointer, first: Index, count: Index, lanes: int) -> None:
        """Write `count` columns from `first`: all of them, if the formula reduces. Each reduction is one more pass."""
        for number, (op, operands) in enumerate(self._formula):
            if op in REDUCTIONS:
                combine, neutral = REDUCTIONS[op]
                total = Variable(term(neutral).spread(lanes))
                for column, rest in chunks(count, lanes):
                    value = self._value(operands[0], first, column, lanes, rest)
                    value = value if rest is None else where(lanes_below(rest, lanes), value, neutral)
                    total.set(combine(total.get(), value))
                self._reduced[number] = total.get().folded(combine).spread(lanes)
        for column, rest in chunks(count, lanes):
            (result + first + column).store(self._value(len(self._formula) - 1, first, column, lanes, rest), rest)

    def _value(self, last: int, first: Index, column: Index, lanes: int, rest: Index | None) -> Term:
        """LLVM drops the steps that it does not need, and moves those that are the same in each column out of loops."""
        values: list[Term] = []
        for number, (op, operands) in enumerate(self._formula[: last + 1]):
            if op in REDUCTIONS:
                values.append(self._reduced[number])
            elif op == "own":
                assert self._sums
                values.append((self._sums + column).load(lanes))
            elif op == "number":
                values.append(term(float.fromhex(operands[0])).spread(lanes))
            elif op == "load":
                values.append(read(self._buffers, operands[0], self._layer, self._row, first + column, lanes, rest))
            else:
                values.append(OPERATORS[op](*(values[each] for each in operands)))
        return values[last]


def row_mask(formula: Formula) -> View | None:
    """A view with a boolean for each row, such that the formula ignores the kernel's sums where it is false."""
    from_own: set[int] = set()
    for number, (op, operands) in enumerate(formula):
        if op == "where" and operands[2] not in from_own and formula[operands[0]].op == "load":
            later = (step.operands for step in formula[number + 1 :] if step.op in OPERATORS)
            mask: View = formula[operands[0]].operands[0]
            if mask.stride(2) == 0 and all(map(from_own.isdisjoint, later)):
                return mask
        if op == "own" or (op in OPERATORS and from_own.intersection(operands)):
            from_own.add(number)
    return None


def read(
    buffers: Sequence[Pointer], view: View, layer: Index, row: Index, column: Index, lanes: int, rest: Index | None
) -> Term:
    """Floats or booleans, from a view whose columns are contiguous or all one."""
    place = Matrix.of(buffers, view, layer).at(row, column)
    stored = place.load(lanes, rest) if view.stride(2) else place.load().spread(lanes)
    return stored.differs(0) if view.dtype == "bool" else floats(stored)
