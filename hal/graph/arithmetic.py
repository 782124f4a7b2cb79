"""An estimate of the work that operators do, for saying how much of it was compiled."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy
import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from hal._torch.eager import OperatorMode, OpOverload, run_kernel, tree_flatten, tree_map
from hal._torch.patches import patch

_PRODUCTS = r"linear|attention|conv|matmul|einsum|rnn|lstm|gru|(mm|mv|dot)\b"
_BUILT_IN = ("aten", "prim", "profiler", "quantized", "_quantized")
_NUMPY_PRODUCTS = ("matmul", "dot", "inner", "tensordot", "einsum")


def arithmetic(node: fx.Node, values: Mapping[fx.Node, Any]) -> int:
    """The number of operations of one node, given every node's value. Call it inside `isolated`."""
    op: Any = node.target
    if getattr(op, "is_view", False):
        return 0
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if not (_is_custom(op) or re.search(_PRODUCTS, str(op))):
        return _operations(op, args, kwargs, values[node])
    with counting() as work:  # It may be made of other operators.
        op(*args, **kwargs)
    return sum(work.operations.values())


class Work(OperatorMode):
    """Counts calls and operations by operator: a product's multiplications and additions, or else a result's elements.

    torch's own counter would add hooks to every module in the process.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.operations: Counter[str] = Counter()
        self.dtypes: set[torch.dtype] = set()

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inner = Work()
        looks_inside = _is_custom(op) and all(t.layout == torch.strided and not t.is_quantized for t in _tensors(args))
        result = run_kernel(op, args, kwargs, inner) if looks_inside else op(*args, **kwargs)
        self.dtypes.update(tensor.dtype for tensor in _tensors(result))
        if not getattr(op, "is_view", False):
            self.add(str(op), max(_operations(op, args, kwargs, result), inner.products))
        return result

    @property
    def products(self) -> int:
        """The operations of those operators that multiply or factorise matrices."""
        return sum(count for name, count in self.operations.items() if re.search(f"linalg|{_PRODUCTS}", name))

    def add(self, name: str, operations: int) -> None:
        """Count one call."""
        self.calls[name] += 1
        self.operations[name] += operations


@contextmanager
def counting() -> Iterator[Work]:
    """Inside `isolated`, count what this thread computes: in torch, and in NumPy on arrays that come from tensors."""
    work = Work()
    counted = _counted_array(work)

    def giving_counted(convert: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            array = convert(*args, **kwargs)
            return array.view(counted) if args and isinstance(args[0], (Tensor, counted)) else array

        return replacement

    with patch("numpy conversions", lambda target: giving_counted(target.original)), work:
        yield work


def _counted_array(work: Work) -> type[Any]:
    """A kind of array that adds whatever is computed from it to `work`."""

    def run(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map(lambda v: v.view(numpy.ndarray) if isinstance(v, Counted) else v, (args, kwargs))
        result = function(*args, **kwargs)
        work.add(f"numpy.{name}", _numpy_operations(name, args, result))
        return tree_map(lambda v: v.view(Counted) if type(v) is numpy.ndarray else v, result)

    class Counted(numpy.ndarray):  # type: ignore[type-arg,unused-ignore]
        def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
            return run(ufunc.__name__, getattr(ufunc, method), args, kwargs)

        def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
            name = "linalg." * ("linalg" in function.__module__) + function.__name__
            return run(name, function, args, kwargs)

        def dot(self, *args: Any, **kwargs: Any) -> Any:
            return numpy.dot(self, *args, **kwargs)

    return Counted


def _numpy_operations(name: str, args: Any, result: Any) -> int:
    operands, results = ([a for a in tree_flatten(v)[0] if isinstance(a, numpy.ndarray)] for v in (args, result))
    made = max(sum(array.size for array in results), 1)
    if name in _NUMPY_PRODUCTS and len(operands) > 1:  # m x k by k x n makes m x n, in m k n steps.
        return 2 * int((operands[0].size * operands[1].size * made) ** 0.5)
    if name.startswith("linalg."):
        return max([made, *map(_factorising, (array.shape for array in operands))])
    return made


def _operations(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    made = sum(tensor.numel() for tensor in _tensors(result) if tensor.layout == torch.strided)
    with suppress(RuntimeError, IndexError, AttributeError):  # Operands of another form, such as nested tensors.
        return max(made, _products(op, args, kwargs, result))
    return made


def _products(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    name, operands = str(op), _tensors(args)
    if "linalg" in name:
        return max(_factorising(tensor.shape) for tensor in operands) if operands else 0
    if not re.search(_PRODUCTS, name) or _is_custom(op):
        return 0
    first = _tensors(result)[0]
    for sparse in (tensor for tensor in operands if tensor.layout != torch.strided):
        return 2 * sparse.to_sparse().coalesce().values().numel() * first.shape[-1]
    if getattr(op, "overloadpacket", None) in flop_registry:
        return int(flop_registry[op.overloadpacket](*args, **kwargs, out_val=result))
    if "attention" in name:
        return int(4 * args[0].numel() * args[1].shape[-2])
    if re.search("rnn|lstm|gru", name):
        return _recurrent(name, args, result)
    if "conv" in name:
        weight = args[1] if isinstance(args[1], Tensor) else args[1].unpack()[0]
        return 2 * (operands[0] if "transpose" in name else first).numel() * weight.numel() // len(weight)
    if "trilinear" in name:
        return 2 * len(first) * operands[1].numel()
    return 2 * first.numel() * operands["add" in name].shape[-1]


def _recurrent(name: str, args: Sequence[Any], result: Any) -> int:
    """Each step multiplies by every weight once. Packed weights have no shape, so theirs follows from the state's."""
    steps, results = args[0].numel() // args[0].shape[-1], _tensors(result)
    if "quantized" not in name:
        weights = _tensors(args[1] if isinstance(args[1], list) else args[1:3])
        return int(2 * steps * sum(weight.numel() for weight in weights))
    gates, hidden = 4 if "lstm" in name else 3 if "gru" in name else 1, results[-1].shape[-1]
    cells, directions = 1 if "cell" in name else len(results[-1]), results[0].shape[-1] // hidden
    inputs = directions * args[0].shape[-1] + (cells - directions) * directions * hidden
    return int(2 * steps * gates * hidden * (inputs + cells * hidden))


def _factorising(shape: Sequence[int]) -> int:
    """An n x n matrix takes about n ** 3 steps."""
    return 2 * torch.Size(shape).numel() * min(shape[-2:], default=1)


def _is_custom(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in _BUILT_IN


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]
