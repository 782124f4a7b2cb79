"""The two ways to keep the slots' caches, so that a step costs only what its own slots hold."""

from __future__ import annotations

from typing import Protocol, Sequence

import torch
from torch import Tensor

from hal.frontend.tensors import padded
from hal.jobs.generate.layout import Layout
from hal.jobs.generate.sizes import Sizes
from hal.runtime.buffer import Buffer

_FIRST_CAPACITY, _CAPACITY_FACTOR = 256, 4


class SlotCache(Protocol):
    """The cache of all slots."""

    capacities: list[int]
    """Those that steps of fixed sizes are compiled for, in ascending order."""
    rows: int
    """See `Sizes.slots`."""

    def buffers(self, slots: Sequence[int], sizes: Sizes) -> list[Buffer]:
        """The buffers for a step on these slots. Unless it has `rows`, they hold just those slots, in order."""

    def wipe(self, slot: int) -> None:
        """Fill a slot with zeros. A mask does not hide a NaN from the slot's next request."""

    def clear(self) -> None:
        """Free all slots' memory."""


class OneCache:
    """For a backend with `in_place_cache`: a row for each slot, and a last one that a batch's padding writes to."""

    def __init__(self, layout: Layout, slots: int, max_length: int) -> None:
        self._layout = layout
        self._buffers: list[Buffer] = []
        self.capacities, self.rows = [max_length], slots + (slots > 1)

    def buffers(self, slots: Sequence[int], sizes: Sizes) -> list[Buffer]:
        self._buffers = self._buffers or [*map(Buffer, self._layout.zeros(self.rows, sizes.capacity))]
        return self._buffers

    def wipe(self, slot: int) -> None:
        for index, buffer in enumerate(self._buffers):
            tensor = buffer.read()
            self._buffers[index] = Buffer(tensor.index_fill(0, torch.tensor([slot], device=tensor.device), 0))

    def clear(self) -> None:
        self._buffers = []


class CacheForEachBatch:
    """For any other backend, which copies or reads all of the cache that it is given.

    A batch gets a cache of its own rows, as long as its longest. That stays on the device until the batch changes.
    """

    rows = 0

    def __init__(self, layout: Layout, max_length: int) -> None:
        self._layout = layout
        self.capacities = [min(_FIRST_CAPACITY, max_length) if layout.likes.layers else max_length]
        while self.capacities[-1] < max_length:
            self.capacities.append(min(self.capacities[-1] * _CAPACITY_FACTOR, max_length))
        self._batches: dict[tuple[int, ...], tuple[Sizes, list[Buffer]]] = {}
        self._parked: dict[int, list[Tensor]] = {}
        """The tensors of the slots that are in no batch."""

    def buffers(self, slots: Sequence[int], sizes: Sizes) -> list[Buffer]:
        key, sizes = tuple(slots), sizes._replace(tokens=0)
        if key not in self._batches or self._batches[key][0] != sizes:
            self._park(slots)
            rows, buffers = [self._parked.pop(slot, None) for slot in slots], []
            for index, (like, shape) in enumerate(self._layout.outlines(sizes.batch, sizes.capacity)):
                own = [like.new_zeros(1, *shape[1:]) if row is None else _fitted(row[index], shape) for row in rows]
                buffers.append(Buffer(padded(torch.cat([each.to(like.device) for each in own]), shape)))
            self._batches[key] = sizes, buffers
        return self._batches[key][1]

    def wipe(self, slot: int) -> None:
        self._park([slot])
        self._parked.pop(slot, None)

    def clear(self) -> None:
        self._batches, self._parked = {}, {}

    def _park(self, slots: Sequence[int]) -> None:
        """Break up each batch that has any of these slots."""
        for key in [key for key in self._batches if not set(key).isdisjoint(slots)]:
            self._parked.update({slot: [] for slot in key})
            for buffer in self._batches.pop(key)[1]:
                for slot, row in zip(key, buffer.read().split(1)):
                    self._parked[slot].append(row.clone())


def _fitted(row: Tensor, shape: Sequence[int]) -> Tensor:
    """One row, cut or padded to the other sizes of this shape."""
    return padded(row[tuple(map(slice, shape))], (1, *shape[1:]))
