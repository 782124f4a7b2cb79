"""Singular values, symmetric eigenvalues and functions of matrices, in float64.

The signs of eager's singular vectors and eigenvectors are accidents of its algorithm, so those are refused.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from hal_mhlo.lowering.control import State, loop, repeat
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import guard, pad, take
from hal_mhlo.lowering.tracing import Unsupported, aten
from hal_mhlo.rules.captured import may_use

_MOST_SWEEPS = 60

Blocks = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
"""From a matrix's two halves of rows: each pair's symmetric 2 x 2 block, as its diagonal and the rest."""


def _jacobi(matrix: Tensor, blocks: Blocks, both_sides: bool) -> Tensor:
    """Rotate pairs of rows until their blocks are diagonal. Pairs meet as in a round-robin, many at a time."""
    half, dim = matrix.shape[-2] // 2, matrix.dim() - 2
    ring = torch.cat([torch.arange(1, half), torch.arange(half, 2 * half).flip(0)])
    next_round = torch.arange(2 * half).index_copy(0, ring, ring.roll(1))

    def play(index: Tensor, state: State) -> State:
        matrix, unsettled = state
        first, second, cross = (part.unsqueeze(-1) for part in blocks(*matrix.split(half, -2)))
        gap = (second - first) / 2
        tangent = torch.where(cross == 0, 0, cross / (gap + torch.where(gap < 0, -1, 1) * gap.hypot(cross)))
        cosine = (1 + tangent * tangent).rsqrt()

        def rotated(matrix: Tensor) -> Tensor:
            top, bottom = matrix.split(half, -2)
            return take(
                torch.cat([cosine * (top - tangent * bottom), cosine * (bottom + tangent * top)], -2), dim, next_round
            )

        unsettled = unsettled | (cross.abs() > 1e-12 * (first * second).abs().sqrt() + 1e-40).any()
        return [rotated(rotated(matrix).mT) if both_sides else rotated(matrix), unsettled]

    def sweep(state: State) -> State:
        return [state[0] + 1, *repeat(2 * half - 1, play, [state[1], torch.tensor(False)])]

    return loop(
        lambda state: state[2] & (state[0] < _MOST_SWEEPS), sweep, [torch.tensor(0), matrix, torch.tensor(True)]
    )[1]


def _normalized(a: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices whose squares stay in range, with an even number of rows; and their scales."""
    guard(~a.isnan(), "a matrix that is being decomposed holds a NaN")
    scale = a.double().abs().amax((-2, -1)).unsqueeze(-1).clamp(min=torch.finfo(torch.float64).tiny)
    return pad(a.double() / scale.unsqueeze(-1), a.dim() - 2, 0, a.shape[-2] % 2, 0), scale


def _orthogonalized(matrix: Tensor, width: int) -> Tensor:
    """Rows that are orthogonal in their first `width` columns, where their lengths are then the singular values."""

    def gram(top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        top, bottom = top[..., :width], bottom[..., :width]
        return (top * top).sum(-1), (bottom * bottom).sum(-1), (top * bottom).sum(-1)

    return _jacobi(matrix, gram, both_sides=False)


def _symmetric(a: Tensor, lower: bool) -> Tensor:
    return torch.where(torch.ones(a.shape[-2:], dtype=torch.bool).tril() == lower, a, a.mT)


@rule(aten._linalg_svd.default)
def singular_values(a: Tensor, full: bool, vectors: bool, *, driver: str | None) -> tuple[Tensor | None, ...]:
    if vectors and may_use(aten._linalg_svd.default, 0, 2):
        raise Unsupported("the signs of its vectors would differ from eager's")
    matrix, scale = _normalized(a.mT if a.shape[-2] > a.shape[-1] else a)
    squares = _orthogonalized(matrix, matrix.shape[-1])[..., : min(a.shape[-2:]), :].square().sum(-1)
    return None, (squares.sqrt() * scale).to(a.dtype).sort(descending=True, stable=True).values, None


@rule(aten._linalg_eigh.default)
def eigenvalues(a: Tensor, triangle: str, vectors: bool) -> tuple[Tensor, None]:
    if vectors and may_use(aten._linalg_eigh.default, 1):
        raise Unsupported("the signs of its vectors would differ from eager's")

    def blocks(top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return top.diagonal(0, -2, -1), bottom.diagonal(top.shape[-2], -2, -1), bottom.diagonal(0, -2, -1)

    size = a.shape[-1]
    matrix, scale = _normalized(_symmetric(a, triangle.upper() == "L"))
    diagonal = _jacobi(pad(matrix, a.dim() - 1, 0, size % 2, 0), blocks, both_sides=True).diagonal(0, -2, -1)
    return (diagonal[..., :size] * scale).to(a.dtype).sort(stable=True).values, None


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pseudo_inverse(a: Tensor, *, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    height, width = a.shape[-2:]
    if height > width:
        return pseudo_inverse(a.mT, atol=atol, rtol=rtol, hermitian=False).mT
    matrix, scale = _normalized(_symmetric(a, lower=True) if hermitian else a)
    # An identity beside the matrix collects the rotations.
    identity = torch.eye(matrix.shape[-2], height, dtype=torch.float64).expand(*matrix.shape[:-1], height)
    rotated, rotation = _orthogonalized(torch.cat([matrix, identity], -1), width).split([width, height], -1)
    squares = rotated.square().sum(-1)
    atol = torch.zeros(()) if atol is None else atol
    rtol = (atol <= 0).double() * torch.finfo(a.dtype).eps * width if rtol is None else rtol
    cutoff = torch.maximum(atol.unsqueeze(-1) / scale, rtol.unsqueeze(-1) * squares.amax(-1, keepdim=True).sqrt())
    factors = torch.where(squares.sqrt() <= cutoff, 0, 1 / squares / scale)
    return torch.matmul(rotated.mT * factors.unsqueeze(-2), rotation).to(a.dtype)


@rule(aten.linalg_matrix_exp.default)
def exponential(a: Tensor) -> Tensor:
    """By scaling and squaring."""
    if a.shape[-1] == 1:
        return a.exp()
    norm = a.double().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    squarings = torch.where(norm.isfinite(), norm.log2().ceil().clamp(min=0), 0)
    small, identity, terms = a.double() * 0.5**squarings, torch.eye(a.shape[-1], dtype=torch.float64), 18
    (result,) = repeat(terms, lambda k, s: [identity + small @ s[0] / (terms - k)], [identity.expand(a.shape)])
    (result,) = repeat(squarings.max().long(), lambda k, s: [torch.where(k < squarings, s[0] @ s[0], s[0])], [result])
    return torch.where(norm.isfinite(), result, math.nan).to(a.dtype)
