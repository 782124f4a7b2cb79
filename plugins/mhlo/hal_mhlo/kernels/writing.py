"""Writing rows in place. XLA would widen a whole matrix of 16-bit floats to do that, and then narrow it again."""

from __future__ import annotations

from typing import Sequence

from hal_mhlo.kernels.language import INDEX, INT16, Pointer, Term, chunks, loop
from hal_mhlo.kernels.specs import Cpu, Writing


def writing_kernel(spec: Writing, cpu: Cpu, buffers: Sequence[Pointer], task: Term) -> int:
    """Write the code for the only task. The result has the memory of the matrix."""
    indices, rows, matrix = buffers[1].of(INDEX), buffers[2].of(INT16), buffers[3].of(INT16)
    for row in loop(0, spec.rows):
        source, destination = rows + row * spec.columns, matrix + indices[row] * spec.columns
        for column, rest in chunks(spec.columns, cpu.lanes):
            (destination + column).store((source + column).load(cpu.lanes, rest), rest)
    return 1
