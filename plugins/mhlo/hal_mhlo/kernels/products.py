"""A product, in blocks that are each one task, with its formula applied while the sums are in the cache."""

from __future__ import annotations

from typing import Sequence

from hal_mhlo.kernels.arithmetic import Floats, Pairs
from hal_mhlo.kernels.blocks import Multiplier
from hal_mhlo.kernels.formulas import Row, row_mask
from hal_mhlo.kernels.language import FLOAT, Pointer, Term, least, loop, scratch
from hal_mhlo.kernels.matrices import Block, Matrix, evenly
from hal_mhlo.kernels.panels import Panels
from hal_mhlo.kernels.specs import SCALED_TOGETHER, Cpu, Product

_ROWS, _DEPTH, _COLUMNS = 200, 384, 64
"""About the most in a block."""
_STREAMED_COLUMNS = 512
_TASKS = 8
_LEAST_WORK = 2**18


def product_kernel(spec: Product, cpu: Cpu, buffers: Sequence[Pointer], task: Term) -> int:
    """Write the code for one task, and return the number of tasks."""
    (layers, rows, _), (_, depth, columns) = spec.left.shape, spec.right.shape
    panel = cpu.panel_width(columns)
    height = evenly(rows, _ROWS)
    down = -(-rows // height)
    most = max(
        min(_STREAMED_COLUMNS if spec.streams else _COLUMNS, layers * down * columns // _TASKS),
        -(-_LEAST_WORK // (max(height, 8) * depth)),
    )
    width = evenly(columns, min(most, max(2**15 // height, panel)), panel)
    across = -(-columns // width)
    layer, top, first = task // (down * across), task // across % down * height, task % across * width
    arithmetic = Pairs(cpu, depth) if spec.left.dtype == "int32" else Floats()
    left, right = Matrix.of(buffers, spec.left, layer), Matrix.of(buffers, spec.right, layer)
    run = left.columns[-1].size
    if isinstance(arithmetic, Pairs):
        step = min(SCALED_TOGETHER, depth + 1) // 2
    elif len(left.columns) > 1:
        step = run * evenly(depth // run, max(_DEPTH // run, 1))
    else:
        step = min(evenly(depth, _DEPTH, cpu.lanes), depth)
    sums = Matrix.dense(scratch(FLOAT, height * width), height, width)
    # The last block overlaps the one before, so that all are alike.
    block = Block(
        least(top, rows - height), height, first, least(columns - first, width) if columns % width else width, depth
    )
    result = Matrix.dense(buffers[-1].of(FLOAT) + layer * rows * columns, rows, columns)
    loaded = [step.operands[0] for step in spec.formula if step.op == "load"]
    later = [result, *(Matrix.of(buffers, view, layer) for view in loaded if view.stride(1) != 0 != view.stride(2))]
    mask = row_mask(spec.formula)
    Multiplier(
        left, Panels(cpu, arithmetic, right, step, spec.packed), sums, later, mask and Matrix.of(buffers, mask, layer)
    ).multiply(block, streams=spec.streams)
    for row in loop(top, block.top + height):
        Row(spec.formula, buffers, layer, row, sums.at(row - block.top)).write(
            result.at(row), first, block.width, cpu.lanes
        )
    return layers * down * across
