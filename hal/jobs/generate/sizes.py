"""The few sizes that prefill and decode are compiled for, and how a prompt is cut into chunks of those sizes."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from hal.sizes.plan import Steps

BATCH_SIZES = Steps(per_doubling=2, least_stride=2)
"""1, 2, 4, 6, 8, 12, 16, 24 and so on."""
ENCODER_LENGTHS = Steps(64)
"""An encoder runs once for many steps, so its padding costs less than more programs would."""
MEMORY_LENGTHS = Steps(512)
"""What the decoder's steps see of the encoder's states, if a mask can hide the padding."""
CHUNK, LARGE_CHUNK = 64, 256
"""The tokens in one run of prefill."""

_FEW_TOKENS = 4
"""Up to this many decode steps take less time than one prefill chunk."""
_FIRST_CAPACITY, _SYMBOLIC_STRIDE = 1024, 32
_FIRST_CACHE_BYTES = 2**28
"""A batch's KV cache starts with less capacity, if it would take more memory than this."""


class Sizes(NamedTuple):
    """One program's batch size, the tokens that it takes at once, and the capacity of its KV cache."""

    batch: int
    tokens: int
    capacity: int
    slots: int = 0
    """The rows of the cache, if it has more than the batch."""

    @property
    def rows(self) -> int:
        """The rows of the cache."""
        return self.slots or self.batch


class Planner(NamedTuple):
    """Chooses the sizes for one generation. A `symbolic` program takes any sizes, and so gets hardly any padding."""

    real_batch: int
    symbolic: bool
    token_bytes: int
    """What one token of one row takes in the KV cache."""
    max_positions: int | None
    first_capacity: int | None = None
    chunk: int = CHUNK
    """The most tokens in a run of prefill. With 1, prompts have no program of their own."""
    takes_short_chunks: bool = True
    """False for a recurrent model, whose state would take in a chunk's padding."""
    slots: int = 0
    """See `Sizes.slots`."""

    @property
    def batch(self) -> int:
        """The batch size, padding included."""
        return self.real_batch if self.symbolic else BATCH_SIZES.round_up(self.real_batch)

    def decode(self, length: int) -> Sizes:
        """The sizes for one token at a time, in a cache that holds `length` tokens."""
        return Sizes(self.batch, 1, self.capacity(length), self.slots)

    def prefill(self, length: int) -> Sizes:
        """The sizes for a chunk of a prompt, in a cache that holds `length` tokens."""
        capacity = self.capacity(length if self.takes_short_chunks or not self.symbolic else max(length, self.chunk))
        return Sizes(self.batch, min(self.chunk, capacity), capacity, self.slots)

    def runs(self, length: int, count: int, kept: int, few: int = _FEW_TOKENS) -> Iterator[tuple[Sizes, int]]:
        """To add `count` tokens to a cache of `length`: the sizes of each run, and how many of its tokens are real.

        A run gives only its last token's logits, so each of the last `kept` tokens ends a run. Up to `few` tokens
        are decoded one by one, and not padded to a chunk.
        """
        end, decode, prefill = length + count, self.decode(length + count), self.prefill(length + count)
        least = few + 1 if self.takes_short_chunks else prefill.tokens
        while length < end:
            real = min(end - kept + 1 - length, prefill.tokens)
            if self.symbolic and self.takes_short_chunks and real > 1:
                yield prefill._replace(tokens=real), real
            elif real >= least and length + prefill.tokens <= prefill.capacity:
                yield prefill, real
            else:
                yield decode, (real := 1)
            length += real

    def capacity(self, length: int) -> int:
        """The capacity of a cache that holds `length` tokens."""
        first = self.first_capacity or _FIRST_CAPACITY
        may_shrink = self.batch > 1 and not self.first_capacity
        while may_shrink and first > CHUNK and self.batch * first * self.token_bytes > _FIRST_CACHE_BYTES:
            first //= 2
        capacity = length + -length % _SYMBOLIC_STRIDE if self.symbolic else Steps(first).round_up(length)
        limit = self.max_positions  # Padding must not reach past the model's table of positions.
        return limit if limit is not None and length <= limit < capacity else capacity
