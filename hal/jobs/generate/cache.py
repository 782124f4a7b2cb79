"""One generation's keys and values, which stay with the program that ran last."""

from __future__ import annotations

import functools
from typing import Any, Callable, Protocol, Sequence

import torch
from torch import Tensor

from hal.frontend.calls import Call
from hal.frontend.entries import DECODE, ENTRY
from hal.frontend.results import ResultSpec
from hal.frontend.tensors import blank, padded, plain, resized
from hal.integrations.transformers.caches import Layers, tensors_of
from hal.integrations.transformers.steps import Memory, Tokens, memory_tensors
from hal.jobs.generate.sizes import Sizes

Lengthen = Callable[[Any, Any, Tensor, Tensor], Any]
"""From a step, a handle, its outline and zeros of a greater capacity: a handle of that capacity, or None."""


class Step(Protocol):
    """A program of the entry `decode`, as a `Variant` has it."""

    call: Call
    results: ResultSpec

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...

    def put(self, tensor: Tensor) -> Any: ...

    def get(self, handle: Any) -> Tensor: ...

    def takes_handles_of(self, other: Any) -> bool: ...

    def hold(self) -> object: ...


class KeyValueCache:
    """It holds the first `length` tokens of `rows` rows. Past those lie padding's keys, which the mask hides."""

    def __init__(self, layers: Layers, rows: int, length: int, memory: Memory) -> None:
        """A layer with fewer than `length` tokens has the last ones."""
        self.rows, self.length = rows, length
        self.step: Step | None = None
        self.sizes = Sizes(rows, 1, length)
        self._likes = {n: (_like(keys), _like(values)) for n, (keys, values) in layers.items()}
        self._memory = _mapped(memory, _like)
        self._count = 2 * len(layers)
        tensors = tensors_of(layers)
        lengthened = [torch.nn.functional.pad(tensor, (0, 0, length - tensor.shape[2], 0)) for tensor in tensors]
        self._held: list[Any] = [*lengthened, *memory_tensors(memory)]
        self._hold: object = None
        self.token_bytes = sum(t.shape[1] * t.shape[3] * t.element_size() for t in tensors)
        """What one token of one row takes."""

    def arguments(self, sizes: Sizes, tokens: Tokens, outputs: Sequence[str] = ()) -> dict[str, Any]:
        """Example arguments for a step of these sizes: zeros that take no memory."""

        def like(tensor: Tensor, *lengths: int, dim: int = 1) -> Tensor:
            shape = [sizes.rows, *tensor.shape[1:dim], *lengths, *tensor.shape[dim + len(lengths) :]]
            return blank(shape, tensor.dtype, device)

        device = next(iter(tokens.values())).device
        return {
            ENTRY: DECODE,
            "tokens": {name: like(tensor, sizes.tokens) for name, tensor in tokens.items()},
            "mask": blank((sizes.rows, sizes.capacity), torch.int64, device),
            "start": blank((), torch.int64, device),
            "last": blank((1,), torch.int64, device),
            "cache": {n: tuple(like(t, sizes.capacity, dim=2) for t in pair) for n, pair in self._likes.items()},
            "memory": _mapped(self._memory, like),
            "outputs": tuple(outputs),
        }

    def describe(self, tokens: Tokens) -> tuple[Any, ...]:
        """All that `arguments` depends on, beside the model and the sizes."""
        given = {**tokens, **{name: value for name, value in self._memory.items() if name != "cache"}}
        return tuple((name, t.dtype, t.device, t.shape[1 + (name in tokens) :]) for name, t in given.items())

    def advance(
        self, step: Step, sizes: Sizes, tokens: Tokens, mask: Tensor, lengthen: Lengthen | None = None
    ) -> dict[str, Any]:
        """Add tokens, and give the step's outputs with their padding. The mask begins at the cache's first token."""
        self._move(step, sizes, lengthen)
        count = next(iter(tokens.values())).shape[1]
        inputs = [
            *(plain(resized(tensor, (sizes.rows, sizes.tokens))) for tensor in tokens.values()),
            padded(resized(mask[:, : self.length + count], (sizes.rows,)), (sizes.rows, sizes.capacity)),
            torch.tensor(self.length, device=mask.device),
            torch.tensor([count - 1], device=mask.device),
            *self._held,
        ]
        results = step.run(inputs)
        self._held, self.length = results[-len(self._held) :], self.length + count
        own = len(results) - len(self._held)
        results[:own] = [result.to(device) for result, device in zip(results[:own], step.results.devices)]
        if own == 1:
            return {"logits": results[0]}
        outputs: dict[str, Any] = step.results.unflatten(step.call._replace(tensors=inputs), results, {})[0]
        return outputs

    def change(self, change: Callable[[Any, Tensor], Any]) -> None:
        """Replace each handle to keys or values. `change` also gets a meta tensor of its shape and dtype."""
        for index in range(self._count):
            self._held[index] = change(self._held[index], self._outline(index, self.sizes))

    def layers(self) -> tuple[Layers, Layers]:
        """Copies of self-attention's and of cross-attention's, the latter with any padding of the memory."""
        device = tensors_of(self._likes)[0].device
        tensors = (self._tensor(index)[: self.rows].to(device) for index in range(len(self._held)))
        own = {n: (self._cut(next(tensors)), self._cut(next(tensors))) for n in self._likes}
        return own, _mapped(self._memory, lambda _: next(tensors).clone()).get("cache", {})

    def _cut(self, tensor: Tensor) -> Tensor:
        return tensor[:, :, : self.length].clone(memory_format=torch.contiguous_format)

    def _tensor(self, index: int) -> Tensor:
        tensor: Tensor = self._held[index] if self.step is None else self.step.get(self._held[index])
        return tensor

    def _outline(self, index: int, sizes: Sizes) -> Tensor:
        like = tensors_of(self._likes)[index]
        return torch.empty(sizes.rows, like.shape[1], sizes.capacity, like.shape[3], dtype=like.dtype, device="meta")

    def _move(self, step: Step, sizes: Sizes, lengthen: Lengthen | None) -> None:
        """Hand the cache to another step or size, one tensor at a time, so that it is never in memory twice."""
        same_shapes = (sizes.rows, sizes.capacity) == (self.sizes.rows, self.sizes.capacity)
        if step is self.step and same_shapes:
            return
        hold, zeros = step.hold(), functools.lru_cache(maxsize=None)(torch.zeros)  # Programs write to no input.
        stays, device = self.step is not None and step.takes_handles_of(self.step), tensors_of(self._likes)[0].device
        for index in range(len(self._held)):
            if stays and (same_shapes or (index >= self._count and sizes.rows == self.sizes.rows)):
                continue
            if stays and lengthen and sizes.rows == self.sizes.rows and sizes.capacity > self.sizes.capacity:
                short, long = self._outline(index, self.sizes), self._outline(index, sizes)
                longer = lengthen(step, self._held[index], short, zeros(long.shape, dtype=long.dtype, device=device))
                if longer is not None:
                    self._held[index] = longer
                    continue
            tensor = self._tensor(index)
            if index < self._count:
                shape = sizes.rows, tensor.shape[1], sizes.capacity, tensor.shape[3]
                real = tensor[: self.rows, :, : self.length]
                tensor = padded(real, shape) if self.length else zeros(shape, dtype=real.dtype, device=real.device)
            self._held[index] = step.put(plain(resized(tensor, (sizes.rows,))))
        self.step, self.sizes, self._hold = step, sizes, hold


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty((0, *tensor.shape[1:]))


def _mapped(memory: Memory, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    return {
        name: {n: tuple(map(change, pair)) for n, pair in value.items()} if name == "cache" else change(value)
        for name, value in memory.items()
    }
