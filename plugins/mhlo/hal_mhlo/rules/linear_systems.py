"""Solving, inverting and factoring small matrices, with the elimination unrolled."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import guard
from hal_mhlo.lowering.tracing import Unsupported, aten

_LARGEST = 64


def _steps(matrix: Tensor) -> range:
    if min(matrix.shape[-2:]) > _LARGEST:
        raise Unsupported(f"its matrix is larger than the limit of {_LARGEST}")
    return range(min(matrix.shape[-2:]))


def _rows(matrix: Tensor) -> Tensor:
    return torch.arange(matrix.shape[-2]).unsqueeze(1)


def _first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: 0, or the number of the first step that failed, from 1."""
    return torch.where(failed.any(-1), failed.int().argmax(-1) + 1, 0).int()


@rule(aten._linalg_check_errors.default)
def check_errors(info: Tensor, name: str, **options: Any) -> None:
    guard(info == 0, f"{name} met a matrix that is singular, or not positive-definite")


@rule(aten.linalg_solve_triangular.default)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    x = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    for k in reversed(_steps(a)) if upper else _steps(a):
        solved = x[..., k : k + 1, :] if unitriangular else x[..., k : k + 1, :] / a[..., k : k + 1, k : k + 1]
        pending = _rows(a) < k if upper else _rows(a) > k
        x = torch.where(_rows(a) == k, solved, torch.where(pending, x - a[..., k : k + 1] * solved, x))
    return x


@rule(aten.triangular_solve.default)
def solve_triangular_and_copy(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@rule(aten.linalg_cholesky_ex.default)
def cholesky(a: Tensor, *, upper: bool, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    rest, columns, pivots = a.mT if upper else a, [], []
    for k in _steps(a):
        pivots.append(rest[..., k, k])
        columns.append(torch.where(_rows(a) >= k, rest[..., k : k + 1] * pivots[-1].rsqrt()[..., None, None], 0))
        rest = rest - columns[-1] * columns[-1].mT
    lower, info = torch.cat(columns, -1), _first_failure(~(torch.stack(pivots, -1) > 0))
    return lower.mT if upper else lower, _checked(info, check_errors)


@rule(aten.cholesky.default)
def cholesky_or_raise(a: Tensor, upper: bool) -> Tensor:
    return cholesky(a, upper=upper, check_errors=True)[0]


def _checked(info: Tensor, check: bool) -> Tensor:
    if check:
        check_errors(info, "a factorization")
    return info


def _swap(matrix: Tensor, k: int, other: Tensor) -> Tensor:
    """Exchange row `k` with the row that `other` names, for each matrix of a batch."""
    chosen = _rows(matrix) == other[..., None, None]
    incoming = torch.where(chosen, matrix, 0).sum(-2, keepdim=True)
    return torch.where(_rows(matrix) == k, incoming, torch.where(chosen, matrix[..., k : k + 1, :], matrix))


@rule(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    pivots, columns = [], torch.arange(a.shape[-1])
    for k in _steps(a):
        pivots.append(a[..., k:, k].abs().argmax(-1) + k)
        a = _swap(a, k, pivots[-1])
        head = a[..., k : k + 1, k : k + 1]
        factors = a[..., k : k + 1] / torch.where(head == 0, 1, head)
        eliminated = torch.where(columns == k, factors, a - factors * a[..., k : k + 1, :])
        a = torch.where((_rows(a) > k) & (columns >= k), eliminated, a)
    return a, torch.stack(pivots, -1).int() + 1, _checked(_first_failure(a.diagonal(0, -2, -1) == 0), check_errors)


def _permuted(b: Tensor, pivots: Tensor, backwards: bool = False) -> Tensor:
    order = range(pivots.shape[-1])
    for k in reversed(order) if backwards else order:
        b = _swap(b, k, pivots[..., k] - 1)
    return b


@rule(aten.lu_unpack.default)
def lu_unpack(lu: Tensor, pivots: Tensor, data: bool = True, permutation: bool = True) -> tuple[Tensor, ...]:
    rows, size, nothing = lu.shape[-2], len(_steps(lu)), torch.empty(0, dtype=lu.dtype)
    identity = torch.eye(rows, dtype=lu.dtype)
    triangles = (lu[..., :size].tril(-1) + identity[:, :size], lu[..., :size, :].triu()) if data else (nothing, nothing)
    return _permuted(identity, pivots).mT if permutation else nothing, *triangles


@rule(aten.linalg_lu.default)
def lu(a: Tensor, *, pivot: bool) -> tuple[Tensor, ...]:
    return lu_unpack(*lu_factor(a)[:2])


@rule(aten.linalg_lu_solve.default)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    if adjoint:
        x = solve_triangular(lu.mT, solve_triangular(lu.mT, b, upper=False), upper=True, unitriangular=True)
        return _permuted(x, pivots, backwards=True)
    return solve_triangular(lu, solve_triangular(lu, _permuted(b, pivots), upper=False, unitriangular=True), upper=True)


@rule(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, info = lu_factor(a, check_errors=check_errors)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    x = lu_solve(factors, pivots, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, factors, pivots, info


@rule(aten.linalg_inv_ex.default)
def invert(a: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    factors, pivots, info = lu_factor(a, check_errors=check_errors)
    return lu_solve(factors, pivots, torch.eye(a.shape[-1], dtype=a.dtype)), info


def _determinant_parts(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    factors, pivots, _ = lu_factor(a)
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1)).sum(-1)
    return 1 - 2 * (swaps & 1), factors.diagonal(0, -2, -1), factors, pivots


@rule(aten._linalg_det.default)
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, *factorization = _determinant_parts(a)
    return sign * diagonal.prod(-1), *factorization


@rule(aten._linalg_slogdet.default)
def log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, *factorization = _determinant_parts(a)
    return sign * diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *factorization
