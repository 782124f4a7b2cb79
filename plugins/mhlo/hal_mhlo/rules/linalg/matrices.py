"""Rows and columns of a batch of matrices, at an index that is known at run time."""

from __future__ import annotations

import torch
from torch import Tensor

from hal_mhlo.lowering.primitives import dynamic_slice


def row(matrix: Tensor, index: Tensor) -> Tensor:
    """As a matrix of one row."""
    return dynamic_slice(matrix, matrix.dim() - 2, index, 1)


def column(matrix: Tensor, index: Tensor) -> Tensor:
    """As a matrix of one column; or, of a batch of vectors, one element each."""
    return dynamic_slice(matrix, matrix.dim() - 1, index, 1)


def rows(matrix: Tensor) -> Tensor:
    """The row numbers, to broadcast against it."""
    return torch.arange(matrix.shape[-2]).unsqueeze(1)


def columns(matrix: Tensor) -> Tensor:
    """The column numbers, to broadcast against it."""
    return torch.arange(matrix.shape[-1])


def batched(matrix: Tensor, batch: torch.Size) -> Tensor:
    """Broadcast to a batch, as a loop's state must be from the start."""
    return matrix.expand(*torch.broadcast_shapes(batch, matrix.shape[:-2]), *matrix.shape[-2:])
