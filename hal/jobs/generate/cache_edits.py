"""Small jobs that edit a KV cache on the device: they reorder its rows, or give it more capacity."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from hal.compiler.example_trials import example_trials
from hal.compiler.job import Job, Role, define_job
from hal.dispatch.dispatcher import Dispatcher
from hal.frontend.calls import Call
from hal.frontend.entries import ENTRY, Entry
from hal.jobs.generate.cache import KeyValueCache
from hal.jobs.generate.helpers import helper_for
from hal.runtime.buffer import Buffer
from hal.runtime.variant import Variant

_REORDER, _GROW = "reorder cache", "grow cache"
_BLOCK = 64


def reorder_job(call: Call) -> Job:
    """Gives each row another row's keys, at one block of positions, so that the cost follows the tokens so far."""
    return Job(example_trials, roles=[Role.DATA, Role.DATA, Role.DONATED])


def _reordered(model: nn.Module, rows: Tensor, positions: Tensor, cache: Tensor) -> Any:
    return torch.ops.aten.index_put(cache, [None, None, positions], cache[:, :, positions][rows])


def grow_job(call: Call) -> Job:
    """Copies a buffer into the start of one with more capacity."""
    return Job(example_trials, roles=[Role.RESIDENT, Role.DONATED])


def _grown(model: nn.Module, short: Tensor, long: Tensor) -> Tensor:
    return long.slice_scatter(short, dim=2, end=short.shape[2])


define_job(_REORDER, reorder_job, Entry(_reordered))
define_job(_GROW, grow_job, Entry(_grown))


def reorder(dispatcher: Dispatcher, step: Variant, cache: KeyValueCache, rows: Tensor) -> None:
    """Row `i` takes what row `rows[i]` held. Where programs cannot share buffers, the cache goes through the host."""
    assert cache.sizes is not None
    identity = torch.arange(cache.sizes.batch)
    rows = torch.cat([rows.cpu().long(), identity[len(rows) :]])
    if torch.equal(rows, identity):
        return
    for index, (buffer, outline) in enumerate(zip(cache.buffers, cache.outlines())):
        edit, blocks = None, []
        if outline.dim() > 2:
            size = min(_BLOCK, outline.shape[2])
            # Past the end, the last position is written again with the same values.
            starts = range(0, cache.extent(index, outline), size)
            blocks = [torch.arange(start, start + size).clamp(max=outline.shape[2] - 1) for start in starts]
            edit = _edit(dispatcher, step, _REORDER, rows=rows, positions=blocks[0], cache=outline)
        if edit is None:
            tensor = buffer.read()
            cache.buffers[index] = Buffer(tensor[rows.to(tensor.device)])
        else:
            for positions in blocks:
                edit.run([rows, positions, buffer])


def grow(dispatcher: Dispatcher, step: Variant, buffer: Buffer, like: Tensor, zeros: Tensor) -> Buffer | None:
    """A buffer of `zeros` that begin with this buffer's tokens. None where a copy through the host is as good."""
    if dispatcher.selection.device_name == "cpu":
        return None
    edit = _edit(dispatcher, step, _GROW, short=like, long=zeros.to("meta"))
    return edit.run([buffer, Buffer(zeros)])[0] if edit else None


def _edit(dispatcher: Dispatcher, step: Variant, entry: str, **examples: Tensor) -> Variant | None:
    """The edit's program, if it can work on the step's buffers. A meta tensor among the examples stands for noise."""

    def example() -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)
        noise = {
            name: torch.randn(t.shape, generator=generator).to(t.dtype) for name, t in examples.items() if t.is_meta
        }
        return {ENTRY: entry, **examples, **noise}

    return helper_for(dispatcher, step, (entry, *((t.shape, t.dtype) for t in examples.values())), example)
