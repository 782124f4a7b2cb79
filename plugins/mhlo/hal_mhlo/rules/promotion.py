"""Eager PyTorch's type promotion, made explicit."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from hal_mhlo.lowering.primitives import convert, elementwise, scalar, working_dtype


def common_dtype(*operands: Any, floating: bool = False) -> torch.dtype:
    """The dtype of an elementwise result. With `floating`, integers give the default float."""
    first = operands[0]
    if isinstance(first, Tensor) and all(isinstance(o, Tensor) and o.dtype == first.dtype for o in operands):
        dtype = first.dtype
    else:
        dtype = elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]
    return torch.get_default_dtype() if floating and not (dtype.is_floating_point or dtype.is_complex) else dtype


def widen(x: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor or a number, rounded to `dtype`, in the type that arithmetic on that dtype is done in."""
    dtype = dtype or x.dtype
    return convert(scalar(x, dtype), working_dtype(dtype))


def promoted(*operands: Any, floating: bool = False) -> tuple[list[Tensor], torch.dtype]:
    """The operands in one working dtype, and the dtype of their result."""
    dtype = common_dtype(*operands, floating=floating)
    return [widen(operand, dtype) for operand in operands], dtype


def pointwise(op: Any, *operands: Any, floating: bool = False) -> Tensor:
    """A primitive, with promotion before it and rounding after it."""
    wide, dtype = promoted(*operands, floating=floating)
    return convert(elementwise(op, *wide), dtype)


def axis(x: Tensor, dim: int) -> int:
    """A dimension counted from the front."""
    return dim % max(x.dim(), 1)


def axes(x: Tensor, dims: Sequence[int] | int | None) -> list[int]:
    """The dimensions that a reduction covers: all of them, if none is named."""
    named = [dims] if isinstance(dims, int) else dims
    return sorted({axis(x, dim) for dim in named}) if named and x.dim() else list(range(x.dim()))


def positions(x: Tensor, dim: int) -> Tensor:
    """The indices along `dim`, as a constant that broadcasts against `x`."""
    return torch.arange(x.shape[dim]).view([-1] + [1] * (x.dim() - dim - 1))
