"""A product's right operand, a panel at a time: as wide as a tile, and laid out [depth, width] in words."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from hal_mhlo.kernels.arithmetic import Floats
from hal_mhlo.kernels.language import CACHE_LINE, FLOAT, Index, Pointer, Term, chunks, least, loop, scratch
from hal_mhlo.kernels.matrices import Block, Matrix, offset
from hal_mhlo.kernels.specs import Axis, Cpu


class Fetch(NamedTuple):
    """Prefetches a panel, `pace` elements with each step of a tile. Fetching it all at once would stall the core."""

    corner: Pointer
    axes: Sequence[Axis]
    first: Index
    pace: int

    def advance(self, step: Index, count: int) -> None:
        """For `count` steps, from this one."""
        for element in range(0, count * self.pace, CACHE_LINE // self.corner.size):
            (self.corner + offset(self.axes, self.first + step * self.pace + element)).prefetch()


class Panels(NamedTuple):
    """The operand's panels. Weights may be `packed` as such already; of any other, each is copied when it is needed."""

    cpu: Cpu
    arithmetic: Floats
    matrix: Matrix
    step: int
    """The depth of a panel, in words."""
    packed: bool = False

    @property
    def width(self) -> int:
        return self.cpu.panel_width(self.matrix.columns[0].size)

    @property
    def is_transposed(self) -> bool:
        """Whether each column is contiguous."""
        return not self.packed and self.matrix.rows[0].stride == 1

    def panel(self, block: Block, start: Index, count: Index, first: Index) -> Matrix:
        """`count` words from `start`, of the columns from `first`."""
        lanes, width, matrix = self.cpu.lanes, self.width, self.matrix
        if self.packed:
            return Matrix.dense(self._packed_at(start, first), self.step, width)
        is_whole = isinstance(block.width, int) and block.width % width == 0
        is_read_once = block.height <= self.cpu.height
        if is_whole and is_read_once and matrix.columns[0].stride == 1 and matrix.first.element == FLOAT:
            return matrix._replace(first=matrix.at(start, first))
        panel = Matrix.dense(scratch(self.arithmetic.word, (self.step + lanes) * width), self.step, width)
        left = None if is_whole else block.first + block.width - first
        if self.is_transposed:
            self._transpose(panel, block.depth, start, count, first, left)
            return panel
        for k in loop(0, count):
            for column in range(0, width, lanes):
                rest = None if left is None else left - column
                panel.at(k, column).store(self.arithmetic.words(matrix.at(start + k, first + column), lanes, rest))
        return panel

    def fetch(self, start: Index, first: Index, tile: Index, tiles: int) -> Fetch:
        """What one of `tiles` tiles prefetches of a panel: nothing if it is alone, with no work to hide the wait."""
        matrix, per_word = self.matrix, self.arithmetic.per_word
        depth = self.step * per_word
        if self.packed:
            corner, axes = self._packed_at(start, first), [Axis(depth * self.width, 1)]
        elif self.is_transposed:
            corner = matrix.at(start * per_word, first)
            axes = [Axis(self.width, matrix.columns[0].stride), Axis(depth, 1)]
        else:
            corner, axes = matrix.at(start, first), [Axis(depth, matrix.rows[0].stride), Axis(self.width, 1)]
        pace = -(-self.width * per_word // tiles) if tiles > 1 else 0
        return Fetch(corner, axes, tile * self.step * pace, pace)

    def _packed_at(self, start: Index, first: Index) -> Pointer:
        return self.matrix.first + first * self.matrix.rows[0].size + start * self.width

    def _transpose(
        self, panel: Matrix, depth: Index, start: Index, count: Index, first: Index, left: Index | None
    ) -> None:
        """Past the columns that are `left`, the last is repeated."""
        lanes, per_word = self.cpu.lanes, self.arithmetic.per_word
        top, span = start * per_word, lanes * per_word
        size = count if per_word == 1 else least(count * per_word, depth - top)
        is_even = isinstance(depth, int) and depth % span == 0
        for column in loop(0, self.width, lanes):
            places = [column + lane if left is None else least(column + lane, left - 1) for lane in range(lanes)]
            sources = [self.matrix.at(top, first + place) for place in places]
            for k, rest in chunks(size, span, is_even):
                square = _transposed([self.arithmetic.words(source + k, lanes, rest) for source in sources])
                for lane, words in enumerate(square):
                    panel.at(k // per_word + lane, column).store(words)


def _transposed(square: list[Term]) -> list[Term]:
    """Each round exchanges one bit of the vector's number with one of the lane's."""
    lanes = len(square)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lane if not lane & bit else lanes + lane - bit for lane in range(lanes)]
        square = [
            square[number & ~bit].shuffled([pick + (number & bit) for pick in low], square[number | bit])
            for number in range(lanes)
        ]
    return square
