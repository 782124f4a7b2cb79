"""An estimate of the work in a graph's nodes, for saying how much of it was compiled."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from hal.torch_internals import OperatorMode, OpOverload, run_kernel, tree_flatten

_PRODUCTS = r"linear|attention|conv|matmul|einsum|mm\b"


def arithmetic(node: fx.Node, values: Mapping[fx.Node, Any]) -> int:
    """Its products' operations, also inside a custom operator; and at least one for each element that it makes."""
    op: Any = node.target
    if getattr(op, "is_view", False):
        return 0
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    operands, results = ([t for t in tree_flatten(v)[0] if isinstance(t, Tensor)] for v in (args, values[node]))
    least = sum(tensor.numel() for tensor in results)
    if "linalg" in str(op):  # Factorising an n x n matrix takes about n ** 3 steps.
        return max([least, *(2 * t.numel() * min(t.shape[-2:], default=1) for t in operands)])
    counter = _Products()
    if isinstance(op, OpOverload) and op.namespace != "aten":
        run_kernel(op, args, kwargs, counter)
    elif re.search(_PRODUCTS, str(op)):
        with counter:
            op(*args, **kwargs)
    return max(least, counter.operations)


class _Products(OperatorMode):
    """torch's own counter would add hooks to every module in the process."""

    operations = 0

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if getattr(op, "overloadpacket", None) in flop_registry:
            self.operations += flop_registry[op.overloadpacket](*args, **kwargs, out_val=result)
        elif "attention" in str(op):
            self.operations += 4 * args[0].numel() * args[1].shape[-2]
        return result
