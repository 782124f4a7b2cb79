"""A case's inputs, as functions, so that each call gets new ones."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

Maker = Callable[[], Tensor]


def floats(*shape: int, dtype: torch.dtype = torch.float32) -> Maker:
    """Normal random numbers."""
    return lambda: torch.randn(shape).to(dtype)


def integers(*shape: int, low: int = -9, high: int = 10, dtype: torch.dtype = torch.int64) -> Maker:
    """Random, from `low` to below `high`."""
    return lambda: torch.randint(low, high, shape).to(dtype)


def exactly(values: Any, dtype: torch.dtype | None = None) -> Maker:
    """A tensor of these values."""
    return lambda: torch.tensor(values, dtype=dtype)
