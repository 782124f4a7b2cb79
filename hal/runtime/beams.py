"""Reordering a cache's rows between two steps of beam search, on the device."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hal.compiler.variant import Variant
from hal.decoding.cache import KeyValueCache
from hal.errors import UnavailableError
from hal.model.source import Source
from hal.runtime.program import Program

_BLOCK = 64


class _Reorder(nn.Module):
    """A block at a time, so that the cost follows the tokens so far."""

    cache: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.training = False
        self.register_buffer(
            "cache", torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)
        )

    def forward(self, rows: Tensor, positions: Tensor) -> None:
        self.cache[:, :, positions] = self.cache[:, :, positions][rows]


def reorder(program: Program, cache: KeyValueCache, rows: Tensor) -> None:
    """Row `i` takes what row `rows[i]` held. Where programs cannot share handles, it goes through the host."""
    step: Any = cache.step
    rows, identity = rows.cpu().long(), torch.arange(cache.sizes.rows)
    rows = torch.cat([rows, identity[len(rows) :]])
    if step is None or torch.equal(rows, identity):
        return
    capacity = cache.sizes.capacity
    block = min(_BLOCK, capacity)
    # Past the capacity, the last place is written again with the same values.
    blocks = [torch.arange(start, start + block).clamp(max=capacity - 1) for start in range(0, cache.length, block)]

    def reordered(handle: Any, like: Tensor) -> Any:
        helper = _helper(program, step, like, rows, blocks[0])
        if helper is None:
            tensor = step.get(handle)
            return step.put(tensor[rows.to(tensor.device)])
        for positions in blocks:
            (handle,) = helper.run([rows, positions, handle])
        return handle

    cache.change(reordered)


def _helper(program: Program, step: Variant, like: Tensor, rows: Tensor, positions: Tensor) -> Variant | None:
    key = like.shape, like.dtype, step.report.route
    if key not in program.helpers and step.takes_handles_of(step):
        plain: dict[str, Any] = {
            "route": step.report.route,
            "precision": None,
            "inputs": None,
            "dynamic": False,
            "buckets": [],
        }
        selection = replace(program.selection, config=program.selection.config.model_copy(update=plain))
        helper = Program(selection, Source(_Reorder(like)))
        with suppress(UnavailableError):  # An artifact may run where nothing can be compiled.
            program.helpers[key] = next(iter(helper.prepare((rows, positions), {}).variants.values()))
    found = program.helpers.get(key)
    return found if found and found.takes_handles_of(step) and step.takes_handles_of(found) else None
