"""One generation's KV cache, as buffers on the device."""

from __future__ import annotations

import functools
from typing import Any, Callable, Protocol, Sequence

import torch
from torch import Tensor

from hal.frontend.calls import Call
from hal.frontend.results import ResultSpec
from hal.frontend.tensors import blank, padded, plain, resized
from hal.jobs.generate.library import Layers, Memory, Tokens, map_layers, shape_of, tensors_of
from hal.jobs.generate.sizes import Sizes
from hal.runtime.buffer import Buffer

Grow = Callable[[Buffer, Tensor, Tensor], "Buffer | None"]
"""From a buffer, a meta tensor like it and zeros of a greater capacity: a buffer of that capacity, or None."""


class Step(Protocol):
    """A prefill or decode program, as a `Variant` has it."""

    call: Call
    results: ResultSpec

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...


class KeyValueCache:
    """Holds the first `length` tokens of `batch` rows. Past those lie the keys of padding, which the mask hides."""

    def __init__(self, layers: Layers, batch: int, length: int, memory: Memory) -> None:
        """A layer with fewer than `length` tokens, as in a sliding window, has the last ones."""
        self.batch, self.length = batch, length
        self.sizes: Sizes | None = None
        """The sizes that the buffers are padded to, once a program has run."""
        self._likes = map_layers(layers, _empty)
        self._memory_likes = _mapped(memory, _empty)
        tensors = tensors_of(layers)
        self.buffers = [Buffer(torch.nn.functional.pad(t, (0, 0, length - t.shape[2], 0))) for t in tensors]
        """Self-attention's keys and values, which each step updates."""
        self.memory: list[Buffer] = []
        """The tensors of the encoder's memory, which steps only read."""
        _mapped(memory, lambda tensor: self.memory.append(Buffer(tensor)))
        self.token_bytes = sum(t.shape[1] * t.shape[3] * t.element_size() for t in tensors)
        """What one token of one row takes."""

    def example(self, sizes: Sizes, tokens: Tokens, outputs: Sequence[str] = ()) -> dict[str, Any]:
        """Arguments for `Library.decode` at these sizes: zeros that take no memory."""
        device = next(iter(tokens.values())).device

        def zeros(like: Tensor, *lengths: int, dim: int = 1) -> Tensor:
            shape = [sizes.batch, *like.shape[1:dim], *lengths, *like.shape[dim + len(lengths) :]]
            return blank(shape, like.dtype, device)

        return {
            "tokens": {name: zeros(tensor, sizes.tokens) for name, tensor in tokens.items()},
            "mask": blank((sizes.batch, sizes.capacity), torch.int64, device),
            "start": blank((), torch.int64, device),
            "last": blank((1,), torch.int64, device),
            "cache": map_layers(self._likes, lambda like: zeros(like, sizes.capacity, dim=2)),
            "memory": _mapped(self._memory_likes, zeros),
            "outputs": tuple(outputs),
        }

    def example_key(self, tokens: Tokens) -> tuple[Any, ...]:
        """All that `example` depends on, beside the model and the sizes."""
        given = {**tokens, **{name: like for name, like in self._memory_likes.items() if name != "cache"}}
        return tuple((name, t.dtype, t.device, t.shape[1 + (name in tokens) :]) for name, t in given.items())

    def data_for(self, sizes: Sizes, tokens: Tokens, mask: Tensor) -> list[Tensor]:
        """The padded tokens, mask, start and last index for the next step. The mask begins at the first token."""
        count = shape_of(tokens)[1]
        return [
            *(plain(resized(tensor, (sizes.batch, sizes.tokens))) for tensor in tokens.values()),
            padded(resized(mask[:, : self.length + count], (sizes.batch,)), (sizes.batch, sizes.capacity)),
            torch.tensor(self.length, device=mask.device),
            torch.tensor([count - 1], device=mask.device),
        ]

    def advance(self, step: Step, sizes: Sizes, tokens: Tokens, mask: Tensor) -> dict[str, Any]:
        """Add tokens, and give the step's outputs with their padding."""
        self.resize(sizes)
        inputs: list[Any] = [*self.data_for(sizes, tokens, mask), *self.buffers, *self.memory]
        results = step.run(inputs)
        self.length += shape_of(tokens)[1]
        count = len(results) - len(step.results.carried)
        results[:count] = [result.to(device) for result, device in zip(results[:count], step.results.devices)]
        if count == 1:
            return {"logits": results[0]}
        outputs: dict[str, Any] = step.results.unflatten(step.call._replace(tensors=inputs), results, {})[0]
        return outputs

    def resize(self, sizes: Sizes, grow: Grow | None = None) -> None:
        """Pad the buffers to a program's sizes, one at a time, so that the cache is never in memory twice."""
        old = self.sizes
        if old is not None and (old.batch, old.capacity) == (sizes.batch, sizes.capacity):
            return
        zeros = functools.lru_cache(maxsize=None)(torch.zeros)  # Layers can share them, as no program writes to data.
        same_batch = old is not None and old.batch == sizes.batch
        for index, like in enumerate(tensors_of(self._likes)):
            shape, resized_buffer = self.outline(index, sizes).shape, None
            if old and grow and same_batch and sizes.capacity > old.capacity:
                empty = zeros(shape, dtype=like.dtype, device=like.device)
                resized_buffer = grow(self.buffers[index], self.outline(index, old), empty)
            if resized_buffer is None:
                real = self.buffers[index].read()[: self.batch, :, : self.length]
                tensor = padded(real, shape) if self.length else zeros(shape, dtype=real.dtype, device=real.device)
                resized_buffer = Buffer(plain(tensor))
            self.buffers[index] = resized_buffer
        if not same_batch:
            self.memory = [Buffer(plain(resized(buffer.read(), (sizes.batch,)))) for buffer in self.memory]
        self.sizes = sizes

    def outline(self, index: int, sizes: Sizes) -> Tensor:
        """A meta tensor like one of the `buffers` at these sizes."""
        like = tensors_of(self._likes)[index]
        return torch.empty(sizes.batch, like.shape[1], sizes.capacity, like.shape[3], dtype=like.dtype, device="meta")

    def read(self) -> tuple[Layers, Layers]:
        """Copies of the keys and values of self-attention, and of cross-attention with any padding of the memory."""
        device = tensors_of(self._likes)[0].device
        tensors = (buffer.read()[: self.batch].to(device) for buffer in (*self.buffers, *self.memory))

        def next_tokens() -> Tensor:
            return next(tensors)[:, :, : self.length].clone(memory_format=torch.contiguous_format)

        own = {number: (next_tokens(), next_tokens()) for number in self._likes}
        return own, _mapped(self._memory_likes, lambda _: next(tensors).clone()).get("cache", {})


def _empty(tensor: Tensor) -> Tensor:
    """A tensor of no rows, which keeps the other sizes, the dtype and the device."""
    return tensor.new_empty((0, *tensor.shape[1:]))


def _mapped(memory: Memory, change: Callable[[Tensor], Any]) -> dict[str, Any]:
    """It visits the memory's tensors in the order of a flat call."""
    return {name: map_layers(value, change) if name == "cache" else change(value) for name, value in memory.items()}
