"""Solving, inverting and factoring matrices, in loops that eliminate one column at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering.control import State, repeat
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import guard
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.linalg.matrices import batched, column, columns, row, rows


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

    def step(index: Tensor, state: State) -> State:
        (x,), k = state, a.shape[-1] - 1 - index if upper else index
        solved = row(x, k) if unitriangular else row(x, k) / row(column(a, k), k)
        pending = rows(a) < k if upper else rows(a) > k
        return [torch.where(rows(a) == k, solved, torch.where(pending, x - column(a, k) * solved, x))]

    return repeat(a.shape[-1], step, [batched(b, a.shape[:-2])])[0] if b.numel() else b


@rule(aten.triangular_solve.default)
def solve_triangular_and_copy(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@rule(aten.linalg_cholesky_ex.default)
def cholesky(a: Tensor, *, upper: bool, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    def step(k: Tensor, state: State) -> State:
        (a,) = state
        factors = column(a, k) * row(column(a, k), k).rsqrt()
        return [torch.where(columns(a) > k, a - factors * factors.mT, torch.where(columns(a) == k, factors, a))]

    lower = repeat(a.shape[-1], step, [a.mT if upper else a])[0].tril()
    info = _first_failure(~(lower.diagonal(0, -2, -1) > 0))
    return lower.mT if upper else lower, _checked(info, check_errors)


@rule(aten.cholesky.default)
def cholesky_or_raise(a: Tensor, upper: bool) -> Tensor:
    return cholesky(a, upper=upper, check_errors=True)[0]


def _checked(info: Tensor, check: bool) -> Tensor:
    if check:
        check_errors(info, "a factorization")
    return info


def _swap(matrix: Tensor, k: Tensor, other: Tensor) -> Tensor:
    """Exchange row `k` with the row that `other` names, for each matrix of a batch."""
    chosen = rows(matrix) == other.unsqueeze(-1)
    incoming = torch.where(chosen, matrix, 0).sum(-2, keepdim=True)
    return torch.where(rows(matrix) == k, incoming, torch.where(chosen, row(matrix, k), matrix))


@rule(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    def step(k: Tensor, state: State) -> State:
        a, pivots = state
        best = torch.where(rows(a) >= k, column(a, k).abs(), -1).argmax(-2)
        a = _swap(a, k, best)
        head = row(column(a, k), k)
        factors = column(a, k) / torch.where(head == 0, 1, head)
        eliminated = torch.where(columns(a) == k, factors, a - factors * row(a, k))
        a = torch.where((rows(a) > k) & (columns(a) >= k), eliminated, a)
        return [a, torch.where(columns(pivots) == k, best.int() + 1, pivots)]

    count = min(a.shape[-2:])
    a, pivots = repeat(count, step, [a, torch.zeros(*a.shape[:-2], count, dtype=torch.int32)])
    return a, pivots, _checked(_first_failure(a.diagonal(0, -2, -1) == 0), check_errors)


def _permuted(b: Tensor, pivots: Tensor, backwards: bool = False) -> Tensor:
    def step(index: Tensor, state: State) -> State:
        k = pivots.shape[-1] - 1 - index if backwards else index
        return [_swap(state[0], k, column(pivots, k) - 1)]

    return repeat(pivots.shape[-1], step, [batched(b, pivots.shape[:-1])])[0] if b.numel() else b


@rule(aten.lu_unpack.default)
def lu_unpack(lu: Tensor, pivots: Tensor, data: bool = True, permutation: bool = True) -> tuple[Tensor, ...]:
    size, nothing = min(lu.shape[-2:]), torch.empty(0, dtype=lu.dtype)
    identity = torch.eye(lu.shape[-2], dtype=lu.dtype)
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
