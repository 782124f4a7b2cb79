"""Products of bfloat16 operands, summed in float32.

torch-mlir has no such product. So each operand is widened just before it, and the XLA runtime removes that step.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, fx

from hal_mhlo.lowering.preparing import prepared
from hal_mhlo.lowering.primitives import convert, permute, reshape, source_of
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import CONVERT, again, rewrite, shape_of


def multiply_in_bfloat16(results: Sequence[Value], asked: bool) -> list[Value]:
    """Every float32 product if that is `asked`; or else those whose operands were bfloat16, where nothing is lost.

    Stacks of products, as in attention and Winograd's algorithm, stay float32: they need the accuracy.
    """

    def change(node: fx.Node, args: Any) -> Tensor | None:
        if node.target is not aten.mm.default or args[0].dtype != torch.float32:
            return None
        if not asked and not all(map(_was_bfloat16, args)):
            return None
        return again(node, [convert(_narrowed(operand), torch.float32) for operand in args], shape_of(node))

    return rewrite(results, change)


def _was_bfloat16(x: Value) -> bool:
    while x.node.target in (aten.permute.default, aten.reshape.default):
        x = source_of(x)
    return x.node.target is CONVERT and source_of(x).dtype == torch.bfloat16


def _narrowed(x: Value) -> Tensor:
    """Converted before any rearranging, which then moves half the bytes, or folds into the product."""
    if x.node.target is aten.permute.default:
        order: Any = x.node.args[1]
        return permute(_narrowed(source_of(x)), order)
    if x.node.target is aten.reshape.default:
        return prepared(reshape(_narrowed(source_of(x)), x.shape))
    return source_of(x) if _was_bfloat16(x) else prepared(convert(x, torch.bfloat16))
