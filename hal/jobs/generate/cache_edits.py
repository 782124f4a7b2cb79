"""Small programs of hal's own that edit a cache on the device: they reorder its rows, or give it more room."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hal.dispatch.dispatcher import Dispatcher
from hal.errors import HalError
from hal.frontend.source import Source
from hal.jobs.generate.cache import KeyValueCache
from hal.runtime.variant import Variant

log = logging.getLogger("hal")

_BLOCK = 64


class _Edit(nn.Module):
    """Its buffers stand for handles."""

    def __init__(self, **likes: Tensor) -> None:
        super().__init__()
        self.training, generator = False, torch.Generator().manual_seed(0)
        for name, like in likes.items():
            self.register_buffer(name, torch.randn(like.shape, generator=generator).to(like.dtype))


class _Lengthen(_Edit):
    short: Tensor
    long: Tensor

    def forward(self) -> None:
        self.long[:, :, : self.short.shape[2]] = self.short
        self.short.neg_()  # Only what a model writes to is carried.


class _Reorder(_Edit):
    """A block at a time, so that the cost follows the tokens so far."""

    cache: Tensor

    def forward(self, rows: Tensor, positions: Tensor) -> None:
        self.cache[:, :, positions] = self.cache[:, :, positions][rows]


def reorder(program: Dispatcher, cache: KeyValueCache, rows: Tensor) -> None:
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
        helper = _helper(program, step, _Reorder, {"cache": like}, rows, blocks[0])
        if helper is None:
            tensor = step.get(handle)
            return step.put(tensor[rows.to(tensor.device)])
        for positions in blocks:
            (handle,) = helper.run([rows, positions, handle])
        return handle

    cache.change(reordered)


def lengthened(program: Dispatcher, step: Variant, handle: Any, like: Tensor, zeros: Tensor) -> Any | None:
    """A handle to `zeros` that begin with the handle's tokens. None where a copy through the host is as good."""
    if program.selection.device is None or program.selection.device.name == "cpu":
        return None
    helper = _helper(program, step, _Lengthen, {"short": like, "long": zeros})
    return helper and helper.run([handle, helper.put(zeros)])[1]


def _helper(
    program: Dispatcher, step: Variant, edit: type[_Edit], likes: dict[str, Tensor], *arguments: Tensor
) -> Variant | None:
    key: Any = edit, *((like.shape, like.dtype) for like in likes.values()), step.report.route
    if key not in program.helpers and step.takes_handles_of(step):
        plain: dict[str, Any] = {
            "route": step.report.route,
            "precision": None,
            "quantize": None,
            "inputs": None,
            "dynamic": False,
            "buckets": [],
        }
        selection = replace(program.selection, config=program.selection.config.model_copy(update=plain))
        helper = Dispatcher(selection, Source(edit(**likes)))
        try:
            program.helpers[key] = next(iter(helper.prepare(arguments, {}).variants.values()))
        except HalError as error:  # An artifact may run where nothing can be compiled.
            log.info("the cache is edited on the host: %s", error.message)
            program.helpers[key] = None
    found = program.helpers.get(key)
    return found if found and found.takes_handles_of(step) and step.takes_handles_of(found) else None
