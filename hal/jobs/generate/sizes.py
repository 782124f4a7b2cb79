"""The few sizes that a decoder's step is compiled for, and how tokens are cut into runs of those."""

from __future__ import annotations

from typing import Iterator, NamedTuple

_CHUNK, _SYMBOLIC_CHUNK = 64, 256
_FEW_TOKENS = 4
"""Up to this many single steps take less time than one chunk."""
_LEAST_CAPACITY, _SYMBOLIC_STRIDE = 1024, 32
_ROOMY_BYTES = 2**28
"""The cache of a batch starts smaller, if it would take more."""
_LEAST_MEMORY = 512


class Sizes(NamedTuple):
    """Those of one program: its rows, the tokens that it takes at once, and the tokens that its cache has room for."""

    rows: int
    tokens: int
    capacity: int


class Planner(NamedTuple):
    """For one generation. A `symbolic` program takes any sizes, and so is given hardly any padding."""

    real_rows: int
    symbolic: bool
    token_bytes: int
    """What one token of one row takes in the cache."""
    max_positions: int | None
    least_capacity: int | None = None
    has_chunks: bool = True
    """Whether a prompt has a program of its own."""

    @property
    def rows(self) -> int:
        """The number of rows, padding included."""
        return rows_for(self.real_rows, self.symbolic)

    def step(self, length: int) -> Sizes:
        """The sizes for one token at a time, in a cache with room for `length`."""
        return Sizes(self.rows, 1, self._capacity(length))

    def chunk(self, length: int) -> Sizes:
        """The sizes for many tokens at a time, as in a prompt."""
        capacity = self._capacity(length)
        tokens = (_SYMBOLIC_CHUNK if self.symbolic else _CHUNK) if self.has_chunks else 1
        return Sizes(self.rows, min(tokens, capacity), capacity)

    def runs(self, length: int, count: int, kept: int) -> Iterator[tuple[Sizes, int]]:
        """To add `count` tokens to `length`: each run's sizes and real tokens. The last `kept` each end a run."""
        end, step, chunk = length + count, self.step(length + count), self.chunk(length + count)
        while length < end:
            real = min(end - kept + 1 - length, chunk.tokens)
            if self.symbolic and real > 1:
                yield chunk._replace(tokens=real), real
            elif real > _FEW_TOKENS and length + chunk.tokens <= chunk.capacity:
                yield chunk, real
            else:
                yield step, (real := 1)
            length += real

    def _capacity(self, length: int) -> int:
        if self.symbolic:
            capacity = -(-length // _SYMBOLIC_STRIDE) * _SYMBOLIC_STRIDE
        elif self.least_capacity:
            capacity = self.least_capacity * _doubled(1, -(-length // self.least_capacity))
        else:
            least = _LEAST_CAPACITY
            while self.rows > 1 and least > _CHUNK and self.rows * least * self.token_bytes > _ROOMY_BYTES:
                least //= 2
            capacity = _doubled(least, length)
        # Padding must not reach past a table of positions.
        limit = self.max_positions
        return limit if limit is not None and length <= limit < capacity else capacity


def rows_for(rows: int, symbolic: bool) -> int:
    """The padded number of rows: 1, 2, 4, 6, 8, 12, 16, 24 and so on."""
    power = _doubled(1, rows)
    return rows if symbolic else power * 3 // 4 if 4 < rows <= power * 3 // 4 else power


def memory_length(length: int, symbolic: bool) -> int:
    """What an encoder's states are padded to, if they have a mask."""
    return length if symbolic else _doubled(_LEAST_MEMORY, length)


def _doubled(least: int, length: int) -> int:
    return max(least, 1 << (length - 1).bit_length())
