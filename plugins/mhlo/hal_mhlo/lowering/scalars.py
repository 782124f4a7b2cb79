"""Python arithmetic on numbers that `.item()` reads from tensors. They stay 0-d tensors in the program."""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import guard, reshape, scalar
from hal_mhlo.lowering.tracing import Tracer, Unsupported, aten, is_constant

DTYPES: dict[Any, torch.dtype] = {
    **dict.fromkeys((torch.SymInt, int), torch.int64),
    **dict.fromkeys((torch.SymFloat, float), torch.float64),
    **dict.fromkeys((torch.SymBool, bool), torch.bool),
}

_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "and_", "or_")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(operator, name): getattr(operator, name) for name in (*_ARITHMETIC, *_COMPARISONS)},
    operator.truediv: lambda a, b: a.double() / b.double(),
    operator.pow: torch.pow,
    torch.sym_not: torch.logical_not,
    torch.sym_float: Tensor.double,
    torch.sym_int: Tensor.long,
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_ite: torch.where,
    torch.sym_sqrt: lambda a: a.double().sqrt(),
    math.trunc: Tensor.long,
    math.floor: lambda a: a.floor().long(),
    math.ceil: lambda a: a.ceil().long(),
}


def apply(function: Any, args: Sequence[Any]) -> Any:
    """Call a Python function of the graph on numbers, some of which are known only at run time."""
    if function not in _FUNCTIONS:
        raise Unsupported
    if is_constant(args):
        return function(*args)
    return _FUNCTIONS[function](*map(as_tensor, args))


def as_tensor(number: Any) -> Tensor:
    """A Python number as a 0-d tensor that loses nothing. A tensor stays as it is."""
    return number if isinstance(number, Tensor) else scalar(number, DTYPES[type(number)])


@rule(aten._local_scalar_dense.default, aten.item.default)
def item(x: Tensor) -> Tensor:
    if x.is_complex():
        raise Unsupported("on complex numbers")
    wide = torch.float64 if x.is_floating_point() else torch.bool if x.dtype == torch.bool else torch.int64
    return scalar(reshape(x, []), wide)


@rule(aten._assert_scalar.default, aten._assert_async.msg, aten._assert_async.default)
def check(condition: Tensor, message: str = "an assertion in the model failed") -> None:
    guard(condition.bool(), message)


rule(aten._is_all_true.default)(torch.all)
rule(aten._is_any_true.default)(torch.any)


@rule(aten.sym_storage_offset.default)
def storage_offset(x: Tensor) -> int:
    """Values have no storage. Export asks for this only to assert that it is not negative."""
    node: Any = Tracer.current().place
    if any(user.target is not operator.ge or user.args[1] != 0 for user in node.users):
        raise Unsupported("values have no storage")
    return 0


@rule(aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
def checked_at_export(*args: Any, **kwargs: Any) -> None:
    return None
