"""One generation's cache, as buffers on the device."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from hal.frontend.tensors import padded, plain, resized
from hal.jobs.generate.layout import Layout, into_ring, out_of_ring, without_rows
from hal.jobs.generate.library import Layers, Memory, Past, map_layers, map_memory, tensors_of
from hal.jobs.generate.sizes import Sizes
from hal.jobs.generate.step import Program, StepInputs
from hal.runtime.buffer import Buffer

Grow = Callable[[Buffer, Tensor, Tensor], "Buffer | None"]
"""From a buffer, a meta tensor like it and zeros of a greater capacity: a buffer of that capacity, or None."""


class KeyValueCache:
    """Holds the first `length` tokens of `batch` rows. Past those lie the keys of padding, which the mask hides."""

    def __init__(self, layout: Layout, past: Past, batch: int, length: int, memory: Memory) -> None:
        """A layer of `past` with fewer than `length` tokens, as in a sliding window, has the last ones."""
        self.layout, self.batch, self.length = layout, batch, length
        self.written = length
        """One more than the latest position that a token, or padding, was written to."""
        self.sizes: Sizes | None = None
        """The sizes that the buffers are padded to, once a program has run."""
        self._layer_buffers = len(tensors_of(layout.likes.layers))
        self.buffers: list[Buffer] = []
        """What each step updates."""
        tensors = [*tensors_of(past.layers), *past.states.values()] if length else layout.zeros(0, 0)
        for tensor, (like, shape) in zip(tensors, layout.outlines(batch, length)):
            has_tokens = length and len(self.buffers) < self._layer_buffers
            self.buffers.append(Buffer((into_ring(tensor, length, shape[2]) if has_tokens else tensor).to(like)))
        self.memory_likes = map_memory(memory, without_rows)
        self.memory: list[Buffer] = []
        """The tensors of the encoder's memory, which steps only read."""
        map_memory(memory, lambda tensor: self.memory.append(Buffer(tensor)))

    def advance(self, program: Program, inputs: StepInputs, count: int) -> dict[str, Any]:
        """Add `count` tokens, and give the step's further outputs with their padding."""
        assert self.sizes is not None
        outputs = inputs.run(program, [*self.buffers, *self.memory])
        self.length, self.written = self.length + count, max(self.written, self.length + self.sizes.tokens)
        return outputs

    def resize(self, sizes: Sizes, grow: Grow | None = None) -> None:
        """Pad the buffers to a program's sizes, one at a time, so that the cache is never in memory twice."""
        old = self.sizes
        if old is None or (old.batch, old.capacity) != (sizes.batch, sizes.capacity):
            zeros = functools.lru_cache(maxsize=None)(torch.zeros)  # No program writes to the host's tensors.
            same_batch, before = old is not None and old.batch == sizes.batch, self.outlines()
            for index, (like, shape) in enumerate(self.layout.outlines(sizes.batch, sizes.capacity)):
                if before and before[index].shape == shape:
                    continue
                empty, grown = functools.partial(zeros, shape, dtype=like.dtype, device=like.device), None
                if grow and same_batch and shape[2] > before[index].shape[2]:
                    grown = grow(self.buffers[index], before[index], empty())
                if grown is None and self.length:
                    tensor = self.buffers[index].read()[: self.batch]
                    grown = Buffer(plain(padded(tensor[tuple(map(slice, shape))], shape)))
                self.buffers[index] = grown or Buffer(empty())
            if not same_batch:
                self.memory = [Buffer(plain(resized(buffer.read(), (sizes.batch,)))) for buffer in self.memory]
        self.sizes = sizes

    def outlines(self) -> list[Tensor]:
        """A meta tensor like each of the `buffers`, once a program has run."""
        outlines = self.layout.outlines(self.sizes.batch, self.sizes.capacity) if self.sizes else []
        return [torch.empty(shape, dtype=like.dtype, device="meta") for like, shape in outlines]

    def extent(self, index: int, outline: Tensor) -> int:
        """How much of a buffer's third dimension is in use."""
        return min(self.length, outline.shape[2]) if index < self._layer_buffers else outline.shape[2]

    def read(self) -> tuple[Past, Layers]:
        """Copies of the cache, and of cross-attention's keys and values with any padding of the memory."""
        device = self.layout.outlines(0, 0)[0][0].device
        tensors = (buffer.read()[: self.batch].to(device) for buffer in (*self.buffers, *self.memory))
        layers = map_layers(self.layout.likes.layers, lambda _: out_of_ring(next(tensors), self.length))
        states = {name: next(tensors).clone() for name in self.layout.likes.states}
        return Past(layers, states), map_memory(self.memory_likes, lambda _: next(tensors).clone()).get("cache", {})
