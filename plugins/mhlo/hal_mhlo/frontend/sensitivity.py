"""Finding the results in which even the smallest error can make a large one."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx

from hal_mhlo.lowering.tracing import operator_name

_JUMPS = {"floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "fmod", "remainder", "floor_divide"}
_JUMPS |= {"histc", "histogram"}
_POLES = frozenset({"reciprocal", "rsqrt", "sqrt", "log", "log2", "log10"})
_ACTIVATIONS = "elu celu mish softplus _prelu_kernel hardswish hardsigmoid leaky_relu"
SMOOTH = [getattr(torch.ops.aten, name).default for name in _ACTIVATIONS.split()]
"""Export must not decompose these operators, or the comparisons inside them would look like discontinuities."""


def sensitive_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose results are later compared, rounded, ranked or divided by."""
    exact: set[fx.Node] = set()
    divisors: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        name = operator_name(node)
        if node in exact or _jumps(node, name):
            exact.update([node, *node.all_input_nodes])
        elif name in _POLES or (node in divisors and _keeps_elements(node)):
            divisors.update(node.all_input_nodes)
        elif name == "div" and isinstance(node.args[1], fx.Node):
            divisors.add(node.args[1])
    return exact | divisors


def _jumps(node: fx.Node, name: str) -> bool:
    """Whether the node is discontinuous, as all are that make integers or booleans. A loop or a branch may be."""
    value = node.meta.get("val")
    if node.target is operator.getitem and not node.users:
        return False
    discrete = isinstance(value, torch.SymFloat) or (
        isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
    )
    opaque = isinstance(node.target, torch._ops.HigherOrderOperator)
    return discrete or opaque or name in _JUMPS or "quantize" in name or bool(node.kwargs.get("rounding_mode"))


def _keeps_elements(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or torch.Tag.pointwise in getattr(node.target, "tags", ())
