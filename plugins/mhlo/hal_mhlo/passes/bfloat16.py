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
from hal_mhlo.passes.rewriting import is_widened, reapply, rewrite, shape_of


def multiply_in_bfloat16(results: Sequence[Value], asked: bool) -> list[Value]:
    """Every float32 product if that is `asked`; or else those whose operands were bfloat16, where nothing is lost.

    Stacks of products, as in attention and Winograd's algorithm, stay float32: they need the accuracy.
    """

    def change(node: fx.Node, args: Any) -> Tensor | None:
        if node.target is not aten.mm.default or args[0].dtype != torch.float32:
            return None
        if not asked and not all(is_widened(_rearrangements(x)[-1]) for x in args):
            return None
        return reapply(node, [convert(_narrowed(operand), torch.float32) for operand in args], shape_of(node))

    return rewrite(results, change)


def _rearrangements(x: Value) -> list[Value]:
    """`x`, what it is a permute or a reshape of, and so on."""
    chain = [x]
    while chain[-1].node.target in (aten.permute.default, aten.reshape.default):
        chain.append(source_of(chain[-1]))
    return chain


def _narrowed(x: Value) -> Tensor:
    """`x` in bfloat16. It is converted before any rearranging, which then moves half the bytes, or folds away."""
    *later, first = _rearrangements(x)
    result = source_of(first) if is_widened(first) else prepared(convert(first, torch.bfloat16))
    for step in reversed(later):
        order: Any = step.node.args[1]
        is_permute = step.node.target is aten.permute.default
        result = permute(result, order) if is_permute else prepared(reshape(result, step.shape))
    return result
