"""What SPIR-V, through which Vulkan and Metal run, lacks or leaves inexact."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.expansions.table import expands
from hal_mhlo.lowering import primitives
from hal_mhlo.lowering.primitives import bitcast, concatenate, elementwise, narrow, pad
from hal_mhlo.lowering.tracing import Target, Unsupported, Value, aten
from hal_mhlo.rules.functions.transcendentals import polynomial

# Two parts of log(2), the first short enough that its product with an exponent is exact.
_LOG_2 = (0.6931471803691238, 1.9082149292705877e-10)
_LONGEST_LOOP, _BLOCK = 16384, 4096
"""One thread's work is cut into blocks: that keeps a GPU busy, and Mesa's llvmpipe ends any loop after 65,535 turns."""


def runs_shaders(target: Target) -> bool:
    return target.shaders


@expands(aten.convolution.default, runs_shaders)
def convolve_as_product(x: Tensor, kernel: Tensor, *settings: Any) -> Tensor:
    """In IREE's own convolution, one thread may zero a result that another has begun to sum."""
    _, stride, padding, dilation, _, _, groups = settings
    sizes, taps = primitives.convolved_sizes(x, kernel, stride, padding, dilation), kernel.shape[2:]
    patches = pad(pad(x, 2, padding[0], padding[0], 0), 3, padding[1], padding[1], 0).unsqueeze(2)
    for axis in (1, 0):
        starts = range(0, taps[axis] * dilation[axis], dilation[axis])
        patches = concatenate([narrow(patches, axis + 3, start, sizes[axis], stride[axis]) for start in starts], 2)
    columns = patches.reshape(len(x), groups, -1, math.prod(sizes))
    return (kernel.reshape(groups, len(kernel) // groups, -1) @ columns).view(len(x), len(kernel), *sizes)


def _in_blocks(op: Any) -> None:
    @expands(op, runs_shaders)
    def reduce(x: Tensor, dims: Sequence[int], keep: bool) -> Tensor:
        if op is aten.sum.dim_IntList or not x.is_floating_point():
            return by_blocks(x, dims)
        # SPIR-V's maximum and minimum may pass over NaN, so the same reduction also looks for a mark in its place.
        marks = x.isnan().int() * (1 if op is aten.amax.default else -1)
        return torch.where(by_blocks(marks, dims) != 0, math.nan, by_blocks(x, dims))

    def by_blocks(x: Tensor, dims: Sequence[int]) -> Tensor:
        count = math.prod(x.shape[dim] for dim in dims)
        if count <= _LONGEST_LOOP:
            return primitives.reduce(op, x, dims)
        rows = x.movedim([*dims], list(range(-len(dims), 0))).flatten(-len(dims))
        whole, rest = rows.split([count - count % _BLOCK, count % _BLOCK], -1)
        parts = [whole.unflatten(-1, (-1, _BLOCK)), *[rest.unsqueeze(-2)] * bool(count % _BLOCK)]
        blocks = concatenate([primitives.reduce(op, part, [rows.dim()]) for part in parts], rows.dim() - 1)
        return primitives.reduce(op, blocks, [rows.dim() - 1])


def _multiply_in_blocks(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] <= _LONGEST_LOOP:
        return primitives.matmul(a, b)
    first, *others = map(primitives.matmul, a.split(_LONGEST_LOOP, -1), b.split(_LONGEST_LOOP, -2))
    return sum(others, first)


for _op in (aten.sum.dim_IntList, aten.amax.default, aten.amin.default):
    _in_blocks(_op)
for _op in (aten.mm.default, aten.bmm.default):
    expands(_op, runs_shaders)(_multiply_in_blocks)


@expands(aten.index_put.default, runs_shaders)
def put_in_blocks(x: Tensor, indices: Sequence[Tensor], rows: Tensor, accumulate: bool) -> Tensor:
    for index, part in zip(indices[0].split(_BLOCK), rows.split(_BLOCK)):
        x = primitives.put_rows(x, index, part, accumulate)
    return x


def _hiding_zeros(op: Any) -> None:
    """Mesa takes any product or quotient with a literal zero to be zero."""

    @expands(op, runs_shaders)
    def apply(a: Tensor, b: Tensor) -> Tensor:
        def hidden(x: Tensor, other: Tensor) -> Tensor:
            is_zero = not isinstance(x, Value) and x.is_floating_point() and not x.any()
            return primitives.where(other.isnan(), other, x) if is_zero else x

        return elementwise(op, hidden(a, b), hidden(b, a))


_hiding_zeros(aten.mul.Tensor)
_hiding_zeros(aten.div.Tensor)


@expands(aten.exp.default, runs_shaders)
def exponential(x: Tensor) -> Tensor:
    if x.dtype != torch.float64:
        return elementwise(aten.exp.default, x)
    bounded = torch.where(x.isnan(), 0, x.clamp(-750, 750))
    twos = (bounded / math.log(2)).round()
    series = polynomial(
        bounded - twos * _LOG_2[0] - twos * _LOG_2[1], [1 / math.factorial(k) for k in range(13, -1, -1)]
    )
    half = twos.long() >> 1  # In two factors, as 2**twos itself may be out of range.
    return torch.where(x.isnan(), x, series * _two_to(half) * _two_to(twos.long() - half))


@expands(aten.log.default, runs_shaders)
def logarithm(x: Tensor) -> Tensor:
    if x.dtype != torch.float64:
        return elementwise(aten.log.default, x)
    mantissa, twos = torch.frexp(x)
    is_low = mantissa < math.sqrt(0.5)
    mantissa, twos = torch.where(is_low, 2 * mantissa, mantissa), (twos - is_low.int()).double()
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 2 * ratio * polynomial(ratio * ratio, [1 / k for k in range(21, 0, -2)])
    result = torch.where(x == 0, -math.inf, twos * _LOG_2[0] + (series + twos * _LOG_2[1]))
    return torch.where(x < 0, math.nan, torch.where(x.isfinite(), result, x))


@expands(aten.remainder.Tensor, runs_shaders)
def exact_remainder(a: Tensor, b: Tensor) -> Tensor:
    """The remainder of magnitudes, by long division of their mantissas. SPIR-V's subtracts a rounded product."""
    if not a.is_floating_point():
        return elementwise(aten.remainder.Tensor, a, b)
    if a.dtype == torch.float64:
        raise Unsupported("shaders have no exact remainder in float64")
    (top, high), (bottom, low) = torch.frexp(a), torch.frexp(b)
    is_ordinary = a.isfinite() & b.isfinite() & (b != 0)
    rest, divisor = (torch.where(is_ordinary, part * 2**24, 1).int().long() for part in (top, bottom))
    places = (high - low).long()
    for _ in range(8):  # Exponents differ by at most 277.
        step = places.clamp(0, 38)
        rest, places = (rest << step).fmod(divisor), places - step
    half = low >> 1
    scales = [bitcast((part + 127) << 23, torch.float32) for part in (half - 24, low - half)]
    result = torch.where(a < b, a, rest.int().float() * scales[0] * scales[1])
    return torch.where(is_ordinary | (a < b), result, math.nan)


def _two_to(exponent: Tensor) -> Tensor:
    return bitcast((exponent + 1023) << 52, torch.float64)
