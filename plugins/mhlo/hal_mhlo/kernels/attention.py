"""Attention, a block of queries by a block of keys at a time, with the online softmax of FlashAttention."""

from __future__ import annotations

import math
import operator
from typing import Sequence

from hal_mhlo.kernels.arithmetic import Floats
from hal_mhlo.kernels.blocks import Multiplier
from hal_mhlo.kernels.formulas import read
from hal_mhlo.kernels.functions import exp_of_negative
from hal_mhlo.kernels.language import (
    BOOL,
    FLOAT,
    Index,
    Pointer,
    Term,
    Variable,
    chunks,
    greatest,
    lanes_below,
    least,
    loop,
    multiply_add,
    repeating,
    scratch,
    term,
    when,
    where,
)
from hal_mhlo.kernels.matrices import Block, Matrix, evenly
from hal_mhlo.kernels.panels import Panels
from hal_mhlo.kernels.specs import Attention, Cpu, View

_QUERIES, _KEYS = 128, 256
_HIDDEN = -(2.0**126)
_EAGER_KEYS = 512
"""Eager's causal attention on the CPU reads whole blocks of this many keys."""


def attention_kernel(spec: Attention, cpu: Cpu, buffers: Sequence[Pointer], task: Term) -> int:
    """Write the code for one task, and return the number of tasks."""
    (layers, rows, depth), (_, keys, columns), lanes = spec.query.shape, spec.value.shape, cpu.lanes
    height, width = evenly(rows, _QUERIES), evenly(keys, _KEYS, cpu.panel_width(keys))
    down, room = -(-rows // height), evenly(columns, columns, cpu.panel_width(columns))
    layer, own = task // down, task % down * height
    top = least(own, rows - height)  # The last block overlaps the one before, so that all are alike.
    query, key, value, result = (Matrix.of(buffers, view, layer) for view in spec[:4])
    scores = Matrix.dense(scratch(FLOAT, height * width), height, width)
    sums = Matrix.dense(scratch(FLOAT, height * room), height, room)
    peaks, totals = scratch(FLOAT, height), scratch(FLOAT, height)
    for row in loop(0, height):
        peaks[row], totals[row] = -math.inf, 0.0
        for column in loop(0, room, lanes):
            sums.at(row, column).store(term(0.0).spread(lanes))

    start, end = _span_shown(spec.mask, buffers, layer, top, height, lanes) if spec.mask else (0, keys)
    if spec.is_causal:  # A row may then see only keys that hold the lowest float.
        start, end = 0, least(end, top + height)
    if (spec.mask or spec.is_causal) and not spec.is_cached:
        # Eager multiplies hidden values by 0, and adds a mask to the scores, so a NaN or an infinity there spreads.
        reach = least((top + height + _EAGER_KEYS - 1) // _EAGER_KEYS * _EAGER_KEYS, keys) if spec.is_causal else keys
        spans = [(value, 0, start), (value, end, reach)]
        spans += [(key, 0, start), (key, end, reach), (query, top, top + height)] if spec.mask else []
        must_read_all = Variable(term(False, BOOL))
        with when(end - start < reach):
            must_read_all.set(~_are_ordinary(spans, lanes))
        start, end = where(must_read_all.get(), 0, start), where(must_read_all.get(), reach, end)
    for first in loop(start, end, width):
        count = least(end - first, width)
        by_keys = Multiplier(query, Panels(cpu, Floats(), key.transposed(), depth), scores)
        by_keys.multiply(Block(top, height, first, count, depth))
        for row in loop(0, height):
            peak = greatest(
                _scale_and_mask(spec, buffers, scores.at(row), layer, top + row, first, count, lanes), peaks[row]
            )
            shift = where(peak.equals(-math.inf), 0.0, peak)
            decay = exp_of_negative(peaks[row] - shift)
            peaks[row], totals[row] = peak, totals[row] * decay + _exponentiate(scores.at(row), count, shift, lanes)
            with when(term(first) > start):
                _multiply(sums.at(row), sums.at(row), decay, room, lanes)
        by_values = Multiplier(scores, Panels(cpu, Floats(), value._replace(first=value.at(first)), width), sums)
        by_values.multiply(Block(0, height, 0, columns, count), adds=True)
    for row in loop(own - top, height):  # One that is wholly masked gives zeros, as in eager.
        factor = where(totals[row].equals(0.0), 0.0, 1.0 / totals[row])
        _multiply(result.at(top + row), sums.at(row), factor, columns, lanes)
    return layers * down


def _span_shown(
    mask: View, buffers: Sequence[Pointer], layer: Index, top: Index, height: int, lanes: int
) -> tuple[Term, Term]:
    """The range of keys that the mask leaves visible to any of these rows, rounded out to whole vectors.

    The lowest float hides a key too; but a row that has nothing else is an average of all, and so needs all.
    """
    keys = mask.shape[2]
    start, end = Variable(keys), Variable(0)

    def shows(row: Index, column: Index) -> Term:
        count = least(keys - column, lanes)
        found = read(buffers, mask, layer, row, column, lanes, None if keys % lanes == 0 else count)
        shown = (found if mask.dtype == "bool" else ~(found <= _HIDDEN)) & lanes_below(count, lanes)
        return shown.any()

    for row in loop(top, top + (1 if mask.stride(1) == 0 else height)):
        first, last = Variable(0), Variable((keys - 1) // lanes * lanes)
        with repeating(lambda: (first.get() < last.get()) & ~shows(row, first.get())):  # noqa: B023
            first.set(first.get() + lanes)
        with repeating(lambda: (last.get() > greatest(first.get(), end.get() - lanes)) & ~shows(row, last.get())):  # noqa: B023
            last.set(last.get() - lanes)
        is_shown, is_additive = shows(row, first.get()), mask.dtype != "bool"
        with when(is_shown | is_additive):
            start.set(least(start.get(), where(is_shown, first.get(), 0)))
            end.set(greatest(end.get(), last.get() + lanes))
    return start.get(), least(end.get(), keys)


def _are_ordinary(spans: Sequence[tuple[Matrix, Index, Index]], lanes: int) -> Term:
    """Whether these ranges of rows are finite, and small enough that no product of two of them overflows."""
    squares = Variable(term(0.0).spread(lanes))
    for matrix, first, end in spans:
        for row in loop(first, end):
            own = Variable(term(0.0).spread(lanes))
            for column, rest in chunks(matrix.columns[0].size, lanes):
                numbers = matrix.at(row, column).load(lanes, rest)
                own.set(multiply_add(numbers, numbers, own.get()))
            squares.set(squares.get() + own.get())
    return squares.get().folded(operator.add) < math.inf


def _scale_and_mask(
    spec: Attention,
    buffers: Sequence[Pointer],
    scores: Pointer,
    layer: Index,
    row: Index,
    first: Index,
    count: Index,
    lanes: int,
) -> Term:
    """Scale and mask a row of scores in place, fill up its last vector with -inf, and return its highest."""
    peak = Variable(term(-math.inf).spread(lanes))
    for column, rest in chunks(count, lanes):
        score = (scores + column).load(lanes) * spec.scale
        if spec.mask:
            mask = read(buffers, spec.mask, layer, row, first + column, lanes, rest)
            score = score + (where(mask, 0.0, -math.inf) if spec.mask.dtype == "bool" else mask)
        if spec.is_causal:
            score = where(lanes_below(row + 1 - first - column, lanes), score, -math.inf)
        if rest is not None:
            score = where(lanes_below(rest, lanes), score, -math.inf)
        (scores + column).store(score)
        peak.set(greatest(score, peak.get()))
    return peak.get().folded(greatest)


def _exponentiate(scores: Pointer, count: Index, shift: Term, lanes: int) -> Term:
    """Replace each score by exp(score - shift), and return their sum."""
    total = Variable(term(0.0).spread(lanes))
    for column in loop(0, count, lanes):
        power = exp_of_negative((scores + column).load(lanes) - shift)
        (scores + column).store(power)
        total.set(total.get() + power)
    return total.get().folded(operator.add)


def _multiply(result: Pointer, source: Pointer, factor: Term, count: int, lanes: int) -> None:
    for column, rest in chunks(count, lanes):
        (result + column).store((source + column).load(lanes) * factor, rest)
