"""Tensors large enough for the paths that a backend selects by size: libraries, kernels, Winograd, blocked attention.

Each case compiles once, and has a few special values among ordinary ones.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hal.conformance.case import Case, Subject

CASES: list[Case] = []

_NOT_FINITE = (math.nan, math.inf, -math.inf)
_SUBNORMAL = 2.0**-128


def case(name: str, subnormal: bool = False) -> Callable[[Callable[[Subject], None]], None]:
    """Add the decorated function as a case."""
    return lambda run: CASES.append(Case(f"large/{name}", run, subnormal=subnormal))


def _with(x: Tensor, place: Sequence[int], value: float) -> Tensor:
    changed = x.clone()
    changed[tuple(place)] = value
    return changed


@case("reductions")
def _reductions(subject: Subject) -> None:
    def reduce(x: Tensor) -> Any:
        extremes = x.max(), x.amin(0), x.amax(1), x.argmax(1), x.flatten().argmin()
        return extremes, x.relu().mean(), x.clamp(-1, 1).sum(1), torch.minimum(x, x.flip(0)).sum(0)

    x = torch.randn(24, 512)
    subject.agrees(reduce, (x,), *((_with(x, (13, 100), value),) for value in _NOT_FINITE))


class _Products(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(128, 256), nn.LayerNorm(128)

    def forward(self, x: Tensor) -> Any:
        return self.linear(x).relu(), x[:64] @ x[64:128].t(), self.norm(x), x.softmax(-1)


@case("products")
def _products(subject: Subject) -> None:
    x = torch.randn(256, 128)
    subject.agrees(_Products().eval(), (x,), *((_with(x, (9, 100), value),) for value in _NOT_FINITE))


class _Windows(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wide, self.depthwise = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1, groups=32)

    def forward(self, x: Tensor) -> Any:
        pools = F.max_pool2d(x, 3, 1, 1), F.max_pool2d(x[:, :4], 9, 1, 4), F.avg_pool2d(x, 3, 1, 1)
        return self.wide(x).relu(), self.depthwise(x), pools


@case("windows")
def _windows(subject: Subject) -> None:
    """A missing pixel is often marked by NaN, or by a huge number. It must reach only its neighbours."""
    x = torch.randn(1, 32, 22, 22)
    subject.agrees(_Windows().eval(), (x,), *((_with(x, (0, 1, 9, 9), value),) for value in (*_NOT_FINITE, -3e38, 1e7)))


@case("attention")
def _attention(subject: Subject) -> None:
    """Each head has its own NaN or infinity, at a position that is not masked."""
    query, key, value = torch.randn(3, 1, 4, 1040, 4)
    query[0, 0, 5, 1] = key[0, 1, 600, 1] = value[0, 2, 600, 1] = math.nan
    value[0, 3, 10, 0], value[0, 3, 600, 1] = math.inf, -math.inf
    mask = (torch.arange(1040) < 700).view(1, 1, 1, -1)
    subject.agrees(lambda *operands: F.scaled_dot_product_attention(*operands), (query, key, value, mask))


class _Subnormals(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.convolution = nn.Linear(512, 32, bias=False), nn.Conv2d(32, 32, 3, padding=1, bias=False)

    def forward(self, x: Tensor, image: Tensor, logits: Tensor) -> Any:
        size, probabilities = x.abs() + _SUBNORMAL / 4, logits.softmax(-1)
        pointwise = size.log(), size.rsqrt(), x > 0, x / _SUBNORMAL, logits.exp().log()
        sums = size.sum(1), x.amax(0), x[:64] @ logits.view(512, 64), self.linear(x), self.convolution(image)
        return pointwise, sums, probabilities.log()


@case("subnormals", subnormal=True)
def _subnormals(subject: Subject) -> None:
    x, image, logits = torch.randn(128, 512), torch.randn(1, 32, 22, 22), torch.rand(128, 256)
    tiny = x * _SUBNORMAL, image * _SUBNORMAL * 4, (-88 - 4 * logits).index_fill(1, torch.tensor([7]), 0)
    subject.agrees(_Subnormals().eval(), (x, image, logits), tiny)
