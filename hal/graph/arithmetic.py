"""An estimate of the arithmetic that operators do, for reporting the share that was compiled.

A matrix product counts its multiplications and additions, and any other operator the elements of its result. The
formulas are those of torch's flop counter, where it has one. The counter itself would hook every module in the process.
"""

from __future__ import annotations

import re
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy
import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from hal._torch.eager import OperatorMode, OpOverload, run_kernel, tree_map
from hal._torch.patches import patch
from hal.frontend.tensors import find_leaves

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
    with counting() as work:  # The operator may decompose into others.
        op(*args, **kwargs)
    return sum(work.operations.values())


class Work(OperatorMode):
    """Counts calls and operations, by operator. A custom operator counts for the products that its kernel calls."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.operations: Counter[str] = Counter()
        self.dtypes: set[torch.dtype] = set()

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inner = Work()
        looks_inside = _is_custom(op) and all(map(_is_strided, find_leaves(args)))
        result = run_kernel(op, args, kwargs, inner) if looks_inside else op(*args, **kwargs)
        self.dtypes.update(tensor.dtype for tensor in find_leaves(result))
        if not getattr(op, "is_view", False):
            products = sum(n for name, n in inner.operations.items() if re.search(f"linalg|{_PRODUCTS}", name))
            self.calls[str(op)] += 1
            self.operations[str(op)] += max(_operations(op, args, kwargs, result), products)
        return result


@contextmanager
def counting() -> Iterator[Work]:
    """Inside `isolated`, count what this thread computes: in torch, and in NumPy on arrays that come from tensors."""
    work = Work()

    class CountedArray(numpy.ndarray):  # type: ignore[type-arg,unused-ignore]
        def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
            return count(ufunc.__name__, getattr(ufunc, method), args, kwargs)

        def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
            return count("linalg." * ("linalg" in function.__module__) + function.__name__, function, args, kwargs)

        def dot(self, *args: Any, **kwargs: Any) -> Any:
            return numpy.dot(self, *args, **kwargs)

    def count(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map(lambda v: v.view(numpy.ndarray) if isinstance(v, CountedArray) else v, (args, kwargs))
        result = function(*args, **kwargs)
        operands = find_leaves(args, numpy.ndarray)
        operations = max(sum(array.size for array in find_leaves(result, numpy.ndarray)), 1)
        if name in _NUMPY_PRODUCTS and len(operands) > 1:  # m x k by k x n gives m x n, in m k n steps.
            operations = 2 * int((operands[0].size * operands[1].size * operations) ** 0.5)
        elif name.startswith("linalg."):
            operations = max(operations, _factorization(operands))
        work.calls[f"numpy.{name}"] += 1
        work.operations[f"numpy.{name}"] += operations
        return tree_map(lambda v: v.view(CountedArray) if type(v) is numpy.ndarray else v, result)

    def convert(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        array = original(*args, **kwargs)
        return array.view(CountedArray) if args and isinstance(args[0], (Tensor, CountedArray)) else array

    with patch("numpy conversions", lambda target: partial(convert, target.original)), work:
        yield work


def _operations(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    elements = sum(tensor.numel() for tensor in find_leaves(result) if tensor.layout == torch.strided)
    with suppress(RuntimeError, IndexError, AttributeError):  # No formula fits the operands, as with nested tensors.
        if "linalg" in str(op):
            return max(elements, _factorization(find_leaves(args)))
        if re.search(_PRODUCTS, str(op)) and not _is_custom(op):
            return max(elements, int(_product(op, args, kwargs, result)))
    return elements


def _product(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """torch has no formula for sparse, quantized, recurrent or bilinear products, nor for attention on the CPU."""
    name, operands, first = str(op), find_leaves(args), find_leaves(result)[0]
    for sparse in (tensor for tensor in operands if tensor.layout != torch.strided):
        return 2 * sparse.to_sparse().coalesce().values().numel() * first.shape[-1]
    if getattr(op, "overloadpacket", None) in flop_registry:
        return flop_registry[op.overloadpacket](*args, **kwargs, out_val=result)
    if "attention" in name:
        return 4 * args[0].numel() * args[1].shape[-2]
    if re.search("rnn|lstm|gru", name):  # Each step multiplies by every weight once.
        return 2 * args[0].numel() // args[0].shape[-1] * _recurrent_weights(name, args, find_leaves(result))
    if "conv" in name:
        weight = args[1] if isinstance(args[1], Tensor) else args[1].unpack()[0]
        return 2 * (operands[0] if "transpose" in name else first).numel() * weight.numel() // len(weight)
    if "trilinear" in name:
        return 2 * len(first) * operands[1].numel()
    return 2 * first.numel() * operands["add" in name].shape[-1]


def _recurrent_weights(name: str, args: Sequence[Any], results: list[Tensor]) -> Any:
    """The number of weights. Quantized weights are packed and have no shape, so that follows from the state's."""
    if "quantized" not in name:
        return sum(weight.numel() for weight in find_leaves(args[1] if isinstance(args[1], list) else args[1:3]))
    gates, hidden = 4 if "lstm" in name else 3 if "gru" in name else 1, results[-1].shape[-1]
    cells, directions = 1 if "cell" in name else len(results[-1]), results[0].shape[-1] // hidden
    inputs = directions * args[0].shape[-1] + (cells - directions) * directions * hidden
    return gates * hidden * (inputs + cells * hidden)


def _factorization(operands: Sequence[Any]) -> int:
    """For the largest operand. An n x n matrix takes about n ** 3 steps."""
    return max((2 * torch.Size(a.shape).numel() * min(a.shape[-2:], default=1) for a in operands), default=0)


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def _is_custom(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in _BUILT_IN
