"""A mixture of experts' product, in which each run of rows has a matrix of its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering.control import loop
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.preparing import prepared
from hal_mhlo.lowering.primitives import dynamic_slice, guard, update_slice
from hal_mhlo.lowering.tracing import Unsupported, aten

_TALLEST_TILE = 128


@rule(aten._grouped_mm.default)
def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor | None, *extras: Any) -> Tensor:
    """The rows are taken in tiles, so the work is proportional to the rows, and an idle expert's matrix is not read."""
    if (x.dim(), matrices.dim()) != (2, 3) or ends is None or any(extra is not None for extra in extras):
        raise Unsupported("other than on rows and a stack of matrices")
    rows, ends, stored = len(x), ends.long(), prepared(matrices.mT)
    guard(ends <= rows, "a group ends past the last row", is_index=True)
    tile = min(-(-rows // len(matrices)), _TALLEST_TILE)

    def step(state: list[Tensor]) -> list[Tensor]:
        done, result = state
        group = (ends > done).int().argmax()
        top, end = done.clamp(max=rows - tile), torch.minimum(dynamic_slice(ends, 0, group, 1)[0], done + tile)
        product = dynamic_slice(x, 0, top, tile) @ dynamic_slice(stored, 0, group, 1)[0].t()
        row = top + torch.arange(tile)[:, None]
        merged = torch.where((row >= done) & (row < end), product, dynamic_slice(result, 0, top, tile))
        return [end, update_slice(result, 0, top, merged)]

    zeros, last = torch.zeros((), dtype=x.dtype).expand(rows, matrices.shape[2]), ends.max().clamp(max=rows)
    return loop(lambda state: state[0] < last, step, [torch.tensor(0), zeros])[1]
