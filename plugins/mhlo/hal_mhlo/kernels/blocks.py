"""Summing one block of a product, which is small enough to stay in a core's cache.

Each panel of the right operand meets every row of the block. So it is read from memory once, while the next is on its
way.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Iterator, NamedTuple, Sequence

from hal_mhlo.kernels.language import (
    CACHE_LINE,
    Index,
    Term,
    Variable,
    chunks,
    least,
    loop,
    sums_of_lanes,
    term,
    when,
    where,
)
from hal_mhlo.kernels.matrices import Block, Matrix, evenly
from hal_mhlo.kernels.panels import Fetch, Panels
from hal_mhlo.kernels.specs import FEW_ROWS

_AHEAD = 4096
"""The prefetch distance of a single stream, in bytes. The CPU's own prefetcher stops at the end of a page."""
_UNROLLED = 48
"""The number of vector multiplications in one iteration of a tile's loop."""
_TILE_COLUMNS = 3
"""The fewest columns in a tile that reads them as they lie."""


class Multiplier(NamedTuple):
    """Multiplies `left` by `right` into `sums`, which has room for whole panels."""

    left: Matrix
    right: Panels
    sums: Matrix
    needed_later: Sequence[Matrix] = ()
    """Matrices of the product's shape, whose part of the block is fetched while it is summed."""
    row_mask: Matrix | None = None
    """Rows in which this mask is false may be left unsummed."""

    def multiply(self, block: Block, adds: bool = False, streams: bool = False) -> None:
        """Sum one block. With `adds`, accumulate onto the existing sums. See also `Product.streams`."""
        right, step, per_word = self.right, self.right.step, self.right.arithmetic.per_word
        streams = (streams or block.height <= FEW_ROWS) and right.is_transposed and len(self.left.columns) == 1
        if streams and isinstance(block.depth, int):
            self._by_columns(block, block.depth, adds)
            return
        words = (block.depth + per_word - 1) // per_word
        for start, count in _parts(words, step):
            for column in loop(0, block.width, right.width):
                panel = right.panel(block, start, count, block.first + column)
                # After the block's last panel comes its first one again, further down; and then the next block.
                ends, is_deep = term(column) + right.width >= block.width, term(start) + step < words
                below = where(ends, where(is_deep, start + step, 0), start)
                beside = block.first + where(ends & is_deep, 0, column + right.width)
                for tile, tiles, row, height in _tiles(block.height, right.cpu.height):
                    fetch = right.fetch(below, beside, tile, tiles)
                    with when(~is_deep):
                        for matrix in self.needed_later:
                            _prefetch(matrix, block.top + row, height, block.first + column, right.width)
                    with when(self._is_wanted(block.top + row, height)):
                        totals = self._tile(block.top + row, height, panel, start, count, fetch)
                        self._keep(totals, row, column, (term(start) > 0) | adds)

    def _is_wanted(self, top: Index, height: int) -> Term | bool:
        mask = self.row_mask
        return mask is None or functools.reduce(
            operator.or_, (mask.at(top + row).load() for row in range(height))
        ).differs(0)

    def _tile(
        self, top: Index, height: int, panel: Matrix, start: Index, count: Index, fetch: Fetch
    ) -> list[list[Term]]:
        cpu, arithmetic, *_ = self.right
        lanes, run = cpu.lanes, self.left.columns[-1]
        zeros, columns = term(0, arithmetic.word).spread(lanes), range(0, self.right.width, lanes)
        sums = [[Variable(zeros) for _ in columns] for _ in range(height)]
        # A convolution's depth is several runs, one for each row of its taps.
        runs, length = (loop(0, count, run.size), run.size) if len(self.left.columns) > 1 else ([0], count)
        for done in runs:
            rows = [self.left.at(top + row, start + done) for row in range(height)]
            for first, steps in _turns(length, _UNROLLED // (cpu.height * cpu.vectors)):
                fetch.advance(done + first, steps)
                for k in (first + step for step in range(steps)):
                    weights = [panel.at(done + k, column).load(lanes) for column in columns]
                    for row, own in zip(rows, sums):
                        value = row[k * run.stride].spread(lanes)
                        for total, weight in zip(own, weights):
                            total.set(arithmetic.add_product(total.get(), value, weight))
        return [[arithmetic.total(v.get(), self.left, top + row, start) for v in own] for row, own in enumerate(sums)]

    def _keep(self, totals: list[list[Term]], top: Index, first: Index, adds: Term) -> None:
        lanes = self.right.cpu.lanes
        places = [
            (self.sums.at(top + row, first + number * lanes), total)
            for row, own in enumerate(totals)
            for number, total in enumerate(own)
        ]
        with when(adds):
            for place, total in places:
                place.store(total + place.load(lanes))
        with when(~adds):
            for place, total in places:
                place.store(total)

    def _by_columns(self, block: Block, depth: int, adds: bool) -> None:
        """Each column is contiguous, so it is multiplied by each row as it streams past.

        A few rows wait for memory, and read columns that are far apart. More rows need a tile of sums to keep busy.
        """
        cpu = self.right.cpu
        registers = cpu.height * cpu.vectors
        height = evenly(block.height, max(registers // _TILE_COLUMNS, 1)) if block.height > FEW_ROWS else block.height
        count = min(cpu.streams, 4 if height < 3 else 2) if block.height <= FEW_ROWS else min(registers // height, 4)
        turns = (block.width + count - 1) // count
        for turn in loop(0, turns):
            first, apart = (turn, turns) if block.height <= FEW_ROWS else (turn * count, 1)
            columns = [first + stream * apart for stream in range(count)]
            for top in loop(0, block.height, height):  # The last rows overlap those before, so that all are alike.
                self._sum_columns(block, depth, adds, least(top, block.height - height), height, columns)

    def _sum_columns(self, block: Block, depth: int, adds: bool, top: Index, height: int, columns: list[Term]) -> None:
        cpu, arithmetic, right, *_ = self.right
        per_word, rows = arithmetic.per_word, [block.top + top + row for row in range(height)]
        span, is_tile = cpu.lanes * per_word, block.height > FEW_ROWS
        ahead = max(_AHEAD // right.first.size, len(columns) * right.columns[0].stride * is_tile)
        sources = [right.at(0, block.first + least(column, block.width - 1)) for column in columns]
        totals = [[Variable(term(0.0).spread(cpu.lanes)) for _ in rows] for _ in columns]
        for start, length in _parts(depth, self.right.step * per_word if per_word > 1 else depth):
            sums = [[Variable(term(0, arithmetic.word).spread(cpu.lanes)) for _ in rows] for _ in columns]
            for k, rest in chunks(length, span, is_even=depth % span == 0):
                for line in range(len(sources)) if is_tile or cpu.streams == 1 else ():  # In the order of memory.
                    (sources[0] + (start + k) * len(sources) + line * span + ahead).prefetch()
                weights = [arithmetic.words(source + start + k, cpu.lanes, rest) for source in sources]
                for number, row in enumerate(rows):
                    value = self.left.at(row, (start + k) // per_word).load(cpu.lanes, rest if per_word == 1 else None)
                    for own, weight in zip(sums, weights):
                        own[number].set(arithmetic.add_product(own[number].get(), value, weight))
            for whole, own in zip(totals, sums):
                for row, total, part in zip(rows, whole, own):
                    total.set(total.get() + arithmetic.total(part.get(), self.left, row, start // per_word))
        folded = iter(sums_of_lanes([total.get() for whole in totals for total in whole]))
        for column in columns:
            found = [next(folded) for _ in rows]
            with when(column < block.width):
                for number, value in enumerate(found):
                    place = self.sums.at(top + number, column)
                    place.store(value + place.load() if adds else value)


def _prefetch(matrix: Matrix, top: Index, height: int, first: Index, width: int) -> None:
    for row in range(height):
        for column in range(0, width, CACHE_LINE // matrix.first.size):
            matrix.at(top + row, first + column).prefetch()


def _tiles(rows: int, most: int) -> Iterator[tuple[Index, int, Index, int]]:
    """For each tile: its number, the count of tiles, its first row and its height. Heights differ by one at most."""
    tiles = -(-rows // most)
    height, tall = divmod(rows, tiles)
    for tile in loop(0, tall):
        yield tile, tiles, tile * (height + 1), height + 1
    for tile in loop(tall, tiles):
        yield tile, tiles, tile * height + tall, height


def _turns(size: Index, steps: int) -> Iterator[tuple[Index, int]]:
    """An unrolled loop: the start of each iteration, and how many steps the iteration takes."""
    whole = size // steps * steps
    for start in loop(0, whole, steps):
        yield start, steps
    for start in loop(whole, size):
        yield start, 1


def _parts(size: Index, step: int) -> Iterator[tuple[Any, Any]]:
    """A loop over `size` in parts of at most `step`: the start and the length of each."""
    for start in loop(0, size, step):
        yield start, step if isinstance(size, int) and size % step == 0 else least(size - start, step)
