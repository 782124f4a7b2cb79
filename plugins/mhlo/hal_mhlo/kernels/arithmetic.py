"""The two ways to multiply. Both take their operands as 32-bit words: one float, or a pair of 16-bit integers."""

from __future__ import annotations

import math
from typing import Any

from hal_mhlo.kernels import functions
from hal_mhlo.kernels.language import (
    FLOAT,
    INT16,
    INT32,
    Index,
    Pointer,
    Term,
    Variable,
    chunks,
    greatest,
    intrinsic,
    least,
    loop,
    multiply_add,
    scratch,
    term,
    where,
)
from hal_mhlo.kernels.matrices import Matrix, floats, share_of
from hal_mhlo.kernels.specs import SCALED_TOGETHER, Cpu, Rounding, rounded_words

_LARGEST = 2**15 - 1
_LEAST_UNIT = 2.0**-126
"""The smallest normal float. A subnormal unit is slow on some CPUs, and its reciprocal may overflow."""


class Floats:
    """Multiplies in float32, and widens narrower operands."""

    word: Any = FLOAT
    per_word = 1

    def words(self, source: Pointer, lanes: int, count: Index | None) -> Term:
        """A vector of words, from the right operand's elements."""
        return floats(source.load(lanes, count))

    def add_product(self, sums: Term, a: Term, b: Term) -> Term:
        """`sums + a * b`, lane by lane."""
        return multiply_add(a, b, sums)

    def total(self, sums: Term, left: Matrix, row: Index, start: Index) -> Term:
        """As floats, the sums of a row over a block of the depth, which begins at the word `start`."""
        return sums


class Pairs(Floats):
    """Multiplies pairs of 16-bit integers. The left operand is from a `Rounding`, and the right one is int8."""

    word = INT32
    per_word = 2

    def __init__(self, cpu: Cpu, depth: int) -> None:
        self._scales = rounded_words(cpu, depth)[0]

    def words(self, source: Pointer, lanes: int, count: Index | None) -> Term:
        return source.load(2 * lanes, count).to(INT16).bits_as(INT32, lanes)

    def add_product(self, sums: Term, a: Term, b: Term) -> Term:
        """LLVM compiles this to one or two instructions."""
        count = 2 * (sums.lanes or 1)
        products = a.bits_as(INT16, count).to(INT32) * b.bits_as(INT16, count).to(INT32)
        return sums + (products.shuffled(range(0, count, 2)) + products.shuffled(range(1, count, 2)))

    def total(self, sums: Term, left: Matrix, row: Index, start: Index) -> Term:
        return sums.to(FLOAT) * left.at(row, self._scales + 2 * start // SCALED_TOGETHER).of(FLOAT).load()


def rounding_kernel(spec: Rounding, cpu: Cpu, buffers: list[Pointer], task: Term) -> int:
    """Write the code for one task, and return the number of tasks. NaN and infinity pass on through a scale."""
    _, rows, depth = spec.source.shape
    (pairs, scales), lanes = rounded_words(cpu, depth), 2 * cpu.lanes
    (own, tasks), source = share_of(task, rows, depth), Matrix.of(buffers, spec.source, 0)
    for row in own:
        result = buffers[-1].of(INT32) + row * (pairs + scales)
        values = _in_one_run(source, row, lanes)
        for start in loop(0, depth, SCALED_TOGETHER):
            block, count = values + start, least(depth - start, SCALED_TOGETHER)
            unit = term(1.0) if spec.source.dtype == "int8" else _peak(block, count, lanes) / float(_LARGEST)
            unit = greatest(_LEAST_UNIT, unit)
            factor = 1.0 / unit
            result.of(FLOAT)[pairs + start // SCALED_TOGETHER] = unit
            for column, rest in chunks(count, lanes):
                numbers = floats((block + column).load(lanes, rest))
                # An infinity makes the unit infinite, and is then 1 unit with its own sign.
                signs = intrinsic("copysign", 1.0, numbers)
                whole = functions.rounded(where(intrinsic("fabs", numbers).equals(math.inf), signs, numbers * factor))
                (result.of(INT16) + start + column).store(least(greatest(whole, -_LARGEST - 1), _LARGEST).to(INT16))
    return tasks


def _in_one_run(source: Matrix, row: Index, lanes: int) -> Pointer:
    """The address of a row that is contiguous: its own, or a copy's if it is a convolution's window."""
    if len(source.columns) == 1:
        return source.at(row)
    depth, run = math.prod(axis.size for axis in source.columns), source.columns[-1].size
    copy = scratch(source.first.element, depth + lanes)
    for start in loop(0, depth, run):
        for column, rest in chunks(run, lanes):
            (copy + start + column).store((source.at(row, start) + column).load(lanes, rest))
    return copy


def _peak(block: Pointer, count: Index, lanes: int) -> Term:
    """The largest absolute value. Values are compared as integers, among which NaN is the greatest."""
    peak = Variable(term(0, INT32).spread(lanes))
    for column, rest in chunks(count, lanes):
        peak.set(greatest(peak.get(), intrinsic("fabs", floats((block + column).load(lanes, rest))).bits_as(INT32)))
    return peak.get().folded(greatest).bits_as(FLOAT)
