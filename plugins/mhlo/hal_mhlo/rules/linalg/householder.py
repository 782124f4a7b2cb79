"""The QR factorization, by Householder reflections with LAPACK's signs."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_mhlo.lowering.control import State, repeat
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.linalg.matrices import batched, column, columns, row, rows


def _reflect(x: Tensor, k: Tensor, below: Tensor, tau: Tensor) -> Tensor:
    """Apply I - tau v v', where v is 1 in row `k`, and the column `below` under it."""
    vector = torch.where(rows(x) > k, below, 1)
    overlap = torch.where(rows(x) >= k, vector * x, 0).sum(-2, keepdim=True)
    return torch.where((rows(x) >= k) & (tau != 0), x - vector * (tau * overlap), x)


@rule(aten.geqrf.default)
def reflectors(a: Tensor) -> tuple[Tensor, Tensor]:
    def step(k: Tensor, state: State) -> State:
        a, taus = state
        head, tail = row(column(a, k), k), torch.where(rows(a) > k, column(a, k), 0)
        largest = tail.abs().amax(-2, keepdim=True)
        scale = torch.maximum(largest, head.abs())  # So that squares neither overflow nor vanish.
        norm = ((tail / scale).square().sum(-2, keepdim=True) + (head / scale).square()).sqrt() * scale
        diagonal = torch.where(largest == 0, head, torch.where(head.signbit(), norm, -norm))
        tau, below = (torch.where(largest == 0, 0, x) for x in ((diagonal - head) / diagonal, tail / (head - diagonal)))
        stored = torch.where(rows(a) > k, below, torch.where(rows(a) == k, diagonal, a))
        a = torch.where(columns(a) > k, _reflect(a, k, below, tau), torch.where(columns(a) == k, stored, a))
        return [a, torch.where(columns(taus) == k, tau[..., 0], taus)]

    count = min(a.shape[-2:])
    packed, taus = repeat(count, step, [a, torch.zeros(*a.shape[:-2], count, dtype=a.dtype)])
    return packed, taus


@rule(aten.ormqr.default)
def times_q(packed: Tensor, taus: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if not left:
        return times_q(packed, taus, x.mT, True, not transpose).mT

    def step(index: Tensor, state: State) -> State:
        k = index if transpose else taus.shape[-1] - 1 - index
        return [_reflect(state[0], k, column(packed, k), column(taus, k).unsqueeze(-1))]

    return repeat(taus.shape[-1], step, [batched(x, packed.shape[:-2])])[0]


@rule(aten.linalg_householder_product.default)
def product(packed: Tensor, taus: Tensor) -> Tensor:
    return times_q(packed, taus, torch.eye(*packed.shape[-2:], dtype=packed.dtype))


@rule(aten.linalg_qr.default)
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, taus = reflectors(a)
    size = a.shape[-2] if mode == "complete" else taus.shape[-1]
    identity = torch.eye(a.shape[-2], size, dtype=a.dtype)
    q = torch.empty(0, dtype=a.dtype) if mode == "r" else times_q(packed, taus, identity)
    return q, packed[..., :size, :].triu()
