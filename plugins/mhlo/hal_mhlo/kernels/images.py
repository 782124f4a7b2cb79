"""Kernels that slide a window over an image: pooling, depthwise convolutions, and Winograd's transforms.

Images are [batch, height, width, channels], and vectors run along the channels. Padding is never written out.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable, Iterator, Sequence

from hal_mhlo.kernels.formulas import REDUCTIONS, Row, read
from hal_mhlo.kernels.language import (
    FLOAT,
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
    when,
    where,
)
from hal_mhlo.kernels.matrices import Matrix, offset, share_of
from hal_mhlo.kernels.specs import SPAN, TILE, Cpu, FromTiles, Stencil, ToTiles, View

_CHANNELS = 256
"""The number of channels that are summed before the formula is applied."""
_LINE = 16
"""Tiles are read and written in many streams, so each step takes a whole line of the cache."""
_OUTLIER = 256.0
"""A pixel this many times larger than its neighbours is an outlier: its rounding error would spoil its tile."""


def stencil_kernel(spec: Stencil, cpu: Cpu, buffers: Sequence[Pointer], task: Term) -> int:
    """Write the code for one task, and return the number of tasks."""
    (batch, height, width, channels), (down, across), lanes = spec.image.shape, spec.windows, 4 * cpu.lanes
    (combine, neutral), sums = REDUCTIONS[spec.reduction], scratch(FLOAT, _CHANNELS)
    pixels, tasks = share_of(task, batch * down.count * across.count, channels * down.taps)
    for pixel in pixels:
        picture, top, left = _split(pixel, down.count, across.count)
        for first, count in _channel_blocks(channels):
            for channel, rest in chunks(count, lanes, is_even=channels % lanes == 0):
                total = Variable(term(neutral).spread(lanes))
                for row in loop(0, down.taps):
                    for column in loop(0, across.taps):
                        y, x = term(down.place(top, row)), term(across.place(left, column))
                        is_inside = _within(y, height) & _within(x, width)
                        place = _at(buffers, spec.image, picture, _clamped(y, height), _clamped(x, width))
                        value = where(is_inside, (place + first + channel).load(lanes, rest), neutral)
                        if spec.weights is None:
                            total.set(combine(total.get(), value))
                        else:
                            weight = read(buffers, spec.weights, row, column, first + channel, lanes, rest)
                            total.set(multiply_add(value, weight, total.get()))
                (sums + channel).store(total.get())
            result = buffers[-1].of(FLOAT) + pixel * channels
            Row(spec.formula, buffers, 0, pixel, sums).write(result, first, count, cpu.lanes)
    return tasks


def to_tiles_kernel(spec: ToTiles, cpu: Cpu, buffers: Sequence[Pointer], task: Term) -> int:
    """Write the code for one task, and return the number of tasks."""
    (batch, height, width, channels), (down, across) = spec.image.shape, spec.windows
    tiles, tasks = share_of(task, batch * down.count * across.count, channels * SPAN**2)
    halfway = Matrix.dense(scratch(FLOAT, SPAN**2 * _LINE), SPAN, SPAN * _LINE)
    for tile in tiles:
        picture, top, left = _split(tile, down.count, across.count)
        result = Matrix.dense(buffers[-1].of(FLOAT) + tile * SPAN**2 * channels, SPAN, SPAN * channels)
        peak = Variable(term(0.0).spread(_LINE))
        for channel, rest in chunks(channels, _LINE):
            for column in loop(0, SPAN):
                x, values = term(across.place(left, column)), []
                for y in (term(down.place(top, row)) for row in range(SPAN)):
                    place = _at(buffers, spec.image, picture, _clamped(y, height), _clamped(x, width)) + channel
                    values.append(where(_within(y, height) & _within(x, width), place.load(_LINE, rest), 0.0))
                peak.set(greatest(functools.reduce(greatest, (intrinsic("fabs", each) for each in values)), peak.get()))
                for row, value in enumerate(_forward(*values)):
                    halfway.at(row, column * _LINE).store(value)
            for row in loop(0, SPAN):
                for column, value in enumerate(_along(halfway, row, _forward)):
                    result.at(row, column * channels + channel).store(value, rest)
        with when(peak.get().folded(greatest) > _ordinary_size(spec, buffers, picture, top, left) * _OUTLIER):
            result.at(0, 0).store(term(math.nan))
    return tasks


def _ordinary_size(spec: ToTiles, buffers: Sequence[Pointer], picture: Term, top: Term, left: Term) -> Any:
    """The least magnitude of a tile's four middle pixels, one of which is in each 3x3 window.

    A pixel's magnitude is that of its largest channel. A pixel of zeros shows no scale, and counts as 1.
    """
    (_, height, width, channels), (down, across), size = spec.image.shape, spec.windows, Variable(math.inf)
    for number in loop(0, 4):
        y, x = term(down.place(top, 2 + number // 2)), term(across.place(left, 2 + number % 2))
        pixel = _at(buffers, spec.image, picture, _clamped(y, height), _clamped(x, width))
        peaks = Variable(term(0.0).spread(_LINE))
        for channel, rest in chunks(channels, _LINE):
            peaks.set(greatest(intrinsic("fabs", (pixel + channel).load(_LINE, rest)), peaks.get()))
        peak = peaks.get().folded(greatest)
        size.set(least(where(peak.equals(0.0), 1.0, peak), size.get()))
    return size.get()


def from_tiles_kernel(spec: FromTiles, cpu: Cpu, buffers: Sequence[Pointer], task: Term) -> int:
    """Write the code for one task, and return the number of tasks."""
    (_, count, channels), height, width = spec.products.shape, spec.height, spec.width
    tiles, tasks = share_of(task, count, channels * SPAN**2)
    halfway = Matrix.dense(scratch(FLOAT, TILE * SPAN * _LINE), TILE, SPAN * _LINE)
    sums = Matrix.dense(scratch(FLOAT, TILE**2 * _CHANNELS), TILE**2, _CHANNELS)
    for tile in tiles:
        picture, top, left = _split(tile, -(-height // TILE), -(-width // TILE))
        for first, size in _channel_blocks(channels):
            total = Variable(term(0.0).spread(_LINE))
            for channel, rest in chunks(size, _LINE, is_even=channels % _LINE == 0):
                for column in loop(0, SPAN):
                    layers = (row * SPAN + column for row in range(SPAN))
                    values = [read(buffers, spec.products, n, tile, first + channel, _LINE, rest) for n in layers]
                    for row, value in enumerate(_backward(*values)):
                        halfway.at(row, column * _LINE).store(value)
                for row in loop(0, TILE):
                    values = _along(halfway, row, _backward)
                    total.set(total.get() + functools.reduce(operator.add, values))
                    for column, value in enumerate(values):
                        sums.at(row * TILE + column, channel).store(value)
            with when((total.get() * 0.0).differs(0.0).any()):  # Some sum is NaN or infinite.
                _convolve_tile(spec, buffers, sums, (picture, top, left), first, size)
            for number in loop(0, TILE**2):
                y, x = top * TILE + number // TILE, left * TILE + number % TILE
                pixel = (picture * height + y) * width + x
                with when((y < height) & (x < width)):
                    result = buffers[-1].of(FLOAT) + pixel * channels
                    Row(spec.formula, buffers, 0, pixel, sums.at(number)).write(result, first, size, cpu.lanes)
    return tasks


def _convolve_tile(
    spec: FromTiles, buffers: Sequence[Pointer], sums: Matrix, tile: Sequence[Term], first: Index, count: Index
) -> None:
    """Sum `count` output channels of one tile tap by tap, so that each pixel reaches only its neighbours."""
    (image, (down, across)), (picture, top, left) = spec.source, tile
    _, height, width, inputs = image.shape
    for number in loop(0, TILE**2):
        for channel in loop(0, count, _LINE):
            total, rest = Variable(term(0.0).spread(_LINE)), count - channel
            for tap in loop(0, 9):
                y, x = down.place(top, number // TILE + tap // 3), across.place(left, number % TILE + tap % 3)
                with when(_within(y, height) & _within(x, width)):
                    pixel = _at(buffers, image, picture, y, x)
                    for index in loop(0, inputs):
                        weights = read(buffers, spec.weights, tap, index, first + channel, _LINE, rest)
                        total.set(multiply_add(pixel[index], weights, total.get()))
            sums.at(number, channel).store(total.get())


def _forward(a: Term, b: Term, c: Term, d: Term, e: Term, f: Term) -> list[Term]:
    """Lavin and Gray's transform of the input, for F(4, 3)."""
    even, odd, near, far = multiply_add(c, -4.0, e), multiply_add(b, -4.0, d), e - c, (d - b) * 2.0
    first, last = multiply_add(a, 4.0, multiply_add(c, -5.0, e)), multiply_add(b, 4.0, multiply_add(d, -5.0, f))
    return [first, even + odd, even - odd, near + far, near - far, last]


def _backward(a: Term, b: Term, c: Term, d: Term, e: Term, f: Term) -> list[Term]:
    """Lavin and Gray's transform of the output."""
    near, far = b + c, d + e
    return [
        a + near + far,
        multiply_add(d - e, 2.0, b - c),
        multiply_add(far, 4.0, near),
        multiply_add(d - e, 8.0, b - c) + f,
    ]


def _along(halfway: Matrix, row: Index, transform: Callable[..., list[Term]]) -> list[Term]:
    return transform(*(halfway.at(row, column * _LINE).load(_LINE) for column in range(SPAN)))


def _channel_blocks(channels: int) -> Iterator[tuple[Index, Any]]:
    for first in loop(0, channels, _CHANNELS):
        yield first, least(channels - first, _CHANNELS) if channels % _CHANNELS else _CHANNELS


def _split(number: Term, down: int, across: int) -> tuple[Term, Term, Term]:
    """The index of the image in the batch, and the position in that image."""
    return number // (down * across), number // across % down, number % across


def _at(buffers: Sequence[Pointer], image: View, *place: Index) -> Pointer:
    return buffers[image.buffer].of(FLOAT) + image.start + sum(map(offset, image.dims, place))


def _within(place: Term, size: int) -> Term:
    return (place >= 0) & (place < size)


def _clamped(place: Term, size: int) -> Any:
    return least(greatest(place, 0), size - 1)
