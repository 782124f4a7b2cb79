"""Elementwise operators, and operators that create tensors."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from hal.graph.nodes import adds_zero, is_number
from hal.sizes.padder import Padder, aten, rule, shape_of, size_of

_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_WITH_TENSOR_OVERLOAD = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "div", "fmod", "remainder")


@rule(
    "_assert_tensor_metadata _prelu_kernel _to_copy copy detach elu empty_like fill floor_divide full_like gelu",
    "hardswish hardtanh leaky_relu lift_fresh_copy masked_fill ones_like where zero zeros_like",
    sized=True,
)
def elementwise(p: Padder, *args: Any, **kwargs: Any) -> fx.Node | None:
    """Padding stays in the padding. A padded size among the operands is replaced by the real size, as a tensor."""
    op: Any = p.node.target
    name, like = op.overloadpacket.__name__, p.node.meta["val"]
    sizes = [each for each in p.node.all_input_nodes if is_number(each) and p.is_padded(each)]
    if adds_zero(p.node) and args[0] in p.aranges:
        p.aranges[p.node] = p.aranges[args[0]]
    if name in _DIVISIONS and isinstance(args[1], fx.Node) and not (like.is_floating_point() or like.is_complex()):
        p.swap(args[1], p.masked(args[1], p.real_mask(args[1]), 1))  # Integers raise at a division by zero.
    if not sizes:
        return None
    dtypes = [each.meta["val"].dtype for each in p.node.all_input_nodes if not is_number(each)]
    narrow = any(dtype.itemsize < 4 for dtype in dtypes)  # Such a dtype would round the size.
    if name not in _WITH_TENSOR_OVERLOAD or narrow or any(type(each.meta["val"]) is not int for each in sizes):
        p.refuse(*sizes)
    p.refuse(*args[2:], *kwargs.values())
    overload = getattr(op.overloadpacket, "Tensor_mode" if "rounding_mode" in kwargs else "Tensor")
    return p.emit(overload, *(p.number(size_of(a)) if a in sizes else a for a in p.node.args), **kwargs)


@rule(operator.getitem)
@rule(aten.empty.memory_format, sized=True)
def unaffected(p: Padder, *args: Any, **kwargs: Any) -> None:
    """These operators read no element."""


@rule("full", sized=True)
def full(p: Padder, size: Any, value: Any, **kwargs: Any) -> fx.Node | None:
    if not p.is_padded(value):
        return None
    if type(value.meta["val"]) is not int:
        p.refuse(value)
    number = p.emit(aten._to_copy.default, p.number(size_of(value)), device=p.node.meta["val"].device)
    return p.emit(aten.expand.default, number, size)


@rule("scalar_tensor", sized=True)
def scalar_tensor(p: Padder, value: Any, **kwargs: Any) -> fx.Node | None:
    return full(p, [], value)


@rule(aten.arange.start_step, sized=True)
def arange(p: Padder, start: Any, end: Any, step: Any = 1, **kwargs: Any) -> None:
    p.refuse(start, step)
    if (start, step) == (0, 1) and p.node.meta["val"].dtype in (torch.int32, torch.int64):
        p.aranges[p.node] = shape_of(p.node)[0]
    else:
        p.reads_positions(p.node, [0])
