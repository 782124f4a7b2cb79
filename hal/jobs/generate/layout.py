"""The shapes of a model's cache, and what its steps can do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal.frontend.entries import ENTRY
from hal.frontend.tensors import blank, padded
from hal.jobs.generate.library import DECODE, STEP, Memory, Past, Tokens, map_memory, map_past, tensors_of
from hal.jobs.generate.sizes import CHUNK, Sizes

_TRAITS = {"windows": {}, "takes_chunks": True, "own_positions": False, "right_aligned": False}
"""The fields that a step's call carries, so that artifacts keep them, if they differ from these values."""


@dataclass(frozen=True, eq=False)
class Layout:
    """A cache's *buffers* are each layer's keys and values, and then the states."""

    likes: Past
    """Tensors with no rows, which have the other sizes, the dtypes and the device."""
    vocabulary: int = 0
    """The width of the logits, if steps have the entry `STEP`; or 0 for `DECODE`."""
    windows: Mapping[int, int] = field(default_factory=dict)
    """By layer, its sliding window. Such a layer is a ring buffer, of that window and one chunk."""
    takes_chunks: bool = True
    """False for a recurrent model that goes on from its state only if it is given a single token."""
    own_positions: bool = False
    """Whether the rows of a step may be at different positions."""
    has_slots: bool = False
    """Whether a step names its rows of the cache, and leaves the other rows alone."""
    right_aligned: bool = False
    """See `StepCache`."""

    @classmethod
    def of_call(cls, arguments: Mapping[str, Any]) -> Layout:
        """The inverse of `example`."""
        likes = map_past(Past(arguments["cache"], arguments.get("states", {})), without_rows)
        vocabulary = arguments["logits"].shape[2] if "logits" in arguments else 0
        return cls(likes, vocabulary, has_slots="slots" in arguments, **arguments.get("traits", {}))

    @property
    def is_recurrent(self) -> bool:
        """Whether the cache has states, which cannot go back to an earlier token."""
        return bool(self.likes.states)

    @property
    def token_bytes(self) -> int:
        """What one token of one row takes."""
        return sum(t.shape[1] * t.shape[3] * t.element_size() for t in tensors_of(self.likes.layers))

    def outlines(self, rows: int, capacity: int) -> list[tuple[Tensor, tuple[int, ...]]]:
        """For each buffer: its tensor in `likes`, and its shape."""
        found: list[tuple[Tensor, tuple[int, ...]]] = []
        for number, pair in self.likes.layers.items():
            size = min(capacity, self.windows[number] + CHUNK) if number in self.windows else capacity
            found += [(like, (rows, like.shape[1], size, like.shape[3])) for like in pair]
        return found + [(like, (rows, *like.shape[1:])) for like in self.likes.states.values()]

    def zeros(self, rows: int, capacity: int) -> list[Tensor]:
        """An empty cache's buffers. On the host they take no memory until they are written."""
        return [blank(shape, like.dtype, like.device) for like, shape in self.outlines(rows, capacity)]

    def as_past(self, tensors: Sequence[Tensor]) -> Past:
        """The buffers' tensors, by layer and by name."""
        remaining = iter(tensors)
        return map_past(self.likes, lambda _: next(remaining))

    def can_rewind(self, written: int, length: int) -> bool:
        """Whether a cache can go back to `length` tokens, once the positions up to `written` have been written."""
        if not length or length == written:
            return True
        is_intact = written - length <= CHUNK or all(written <= size + CHUNK for size in self.windows.values())
        return is_intact and not self.is_recurrent

    def example(self, sizes: Sizes, tokens: Tokens, memory: Memory, outputs: Sequence[str] = ()) -> dict[str, Any]:
        """The call of a step at these sizes, for tokens and memory like these. It holds zeros that take no memory."""
        device, past = next(iter(tokens.values())).device, self.as_past(self.zeros(sizes.rows, sizes.capacity))

        def zeros(like: Tensor, *lengths: int) -> Tensor:
            return blank([sizes.batch, *lengths, *like.shape[1 + len(lengths) :]], like.dtype, device)

        def integers(*shape: int) -> Tensor:
            return blank(shape, torch.int64, device)

        traits = {name: getattr(self, name) for name, usual in _TRAITS.items() if getattr(self, name) != usual}
        return {
            ENTRY: STEP if self.vocabulary else DECODE,
            "tokens": {name: zeros(tensor, sizes.tokens) for name, tensor in tokens.items()},
            "mask": integers(sizes.batch, sizes.capacity),
            "start": integers(sizes.batch) if self.vocabulary else integers(),
            "last": integers(1),
            "cache": past.layers,
            **({"states": past.states} if past.states else {}),
            "memory": map_memory(memory, zeros),
            "outputs": tuple(outputs),
            **({"traits": traits} if traits else {}),
            **({"slots": integers(sizes.batch)} if self.has_slots else {}),
            **({"logits": blank((sizes.batch, 1, self.vocabulary), torch.float32, device)} if self.vocabulary else {}),
        }


def without_rows(tensor: Tensor) -> Tensor:
    """A tensor of no rows, which keeps the other sizes, the dtype and the device."""
    return tensor.new_empty((0, *tensor.shape[1:]))


def into_ring(tensor: Tensor, length: int, size: int) -> Tensor:
    """A layer of `size` positions, from the keys or values of the last of `length` tokens."""
    held = min(tensor.shape[2], size)
    ring = padded(tensor[:, :, tensor.shape[2] - held :], (*tensor.shape[:2], size, tensor.shape[3]))
    return ring.roll(length - held, 2) if length > held else ring


def out_of_ring(ring: Tensor, length: int) -> Tensor:
    """A copy of the keys or values of `length` tokens. Those that the ring no longer holds are zeros."""
    if length <= ring.shape[2]:
        return ring[:, :, :length].clone(memory_format=torch.contiguous_format)
    return torch.nn.functional.pad(ring.roll(-length, 2), (0, 0, length - ring.shape[2], 0))
