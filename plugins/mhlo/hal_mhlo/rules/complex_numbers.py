"""Complex numbers, as pairs of real ones."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import COMPLEX_RULES, RULES, rule
from hal_mhlo.lowering.primitives import scalar
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.rules.promotion import common_dtype

on_complex = functools.partial(rule, table=COMPLEX_RULES)


@on_complex(aten.view_as_real.default)
def as_pairs(x: Value) -> Tensor:
    return Value(x.tracer, x.node, [*x.shape, 2], x.dtype.to_real())


@rule(aten.view_as_complex.default)
def from_pairs(x: Value) -> Tensor:
    return Value(x.tracer, x.node, x.shape[:-1], x.dtype.to_complex())


@rule(aten.complex.default)
def join(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


@rule(aten.polar.default)
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return join(size * angle.cos(), size * angle.sin())


def parts(x: Any, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of a tensor or a number, as those of the complex `dtype`."""
    real = (dtype or x.dtype).to_real()
    x = x if isinstance(x, Tensor) else scalar(x, torch.complex128)
    if not x.is_complex():
        return x.to(real), torch.zeros((), dtype=real).expand(x.shape)
    pairs = torch.view_as_real(x.resolve_conj()).to(real)
    return pairs[..., 0], pairs[..., 1]


@on_complex(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def to_dtype(x: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    dtype = dtype or x.dtype
    if dtype.is_complex:
        return x if dtype == x.dtype else join(*parts(x, dtype))
    return x != 0 if dtype == torch.bool else parts(x)[0].to(dtype)


@on_complex(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def conjugate(x: Tensor) -> Tensor:
    real, imaginary = parts(x)
    return join(real, -imaginary)


def _partwise(op: Any, operands: Sequence[int]) -> None:
    """An operator that is linear in these operands together acts on each part alone."""

    @on_complex(op)
    def apply(*args: Any, **kwargs: Any) -> Any:
        listed = [args[index] if isinstance(args[index], (list, tuple)) else [args[index]] for index in operands]
        dtype = kwargs.pop("dtype", None) or common_dtype(*(operand for group in listed for operand in group))
        if not dtype.is_complex or any(isinstance(value, complex) for value in kwargs.values()):
            return NotImplemented
        halves = []
        for half in (0, 1):
            real_args = list(args)
            for index, group in zip(operands, listed):
                split = [parts(operand, dtype)[half] for operand in group]
                real_args[index] = (
                    split if group is args[index] else split[0] if isinstance(args[index], Tensor) else split[0].item()
                )
            halves.append(op(*real_args, **kwargs))
        return join(*halves) if isinstance(halves[0], Tensor) else [join(*pair) for pair in zip(*halves)]


_MOVES = (
    "view.default _unsafe_view.default unsqueeze.default squeeze.default squeeze.dim squeeze.dims expand.default"
    " permute.default transpose.int t.default slice.Tensor select.int split_with_sizes.default unbind.int cat.default"
    " flip.default repeat.default unfold.default diagonal.default index_select.default gather.default index.Tensor"
    " neg.default sum.dim_IntList sum.default mean.dim mean.default cumsum.default"
)
_LINEAR = {
    **dict.fromkeys(_MOVES.split(), (0,)),
    **dict.fromkeys(["add.Tensor", "sub.Tensor", "slice_scatter.default", "select_scatter.default"], (0, 1)),
    **dict.fromkeys(["constant_pad_nd.default", "index_put.default"], (0, 2)),
    "where.self": (1, 2),
}
for _name, _operands in _LINEAR.items():
    _partwise(functools.reduce(getattr, _name.split("."), aten), _operands)
for _op in (aten.alias, aten.detach, aten.clone, aten.full_like, aten.zeros_like, aten._assert_tensor_metadata):
    COMPLEX_RULES[_op.default] = lambda *args, _op=_op.default, **kwargs: RULES[_op](*args, **kwargs)


@on_complex(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.dtype).expand(x.shape)


def _bilinear(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    def multiply(x: Any, y: Any) -> Tensor:
        dtype = common_dtype(x, y)
        (a, b), (c, d) = parts(x, dtype), parts(y, dtype)
        return join(product(a, c) - product(b, d), product(a, d) + product(b, c))

    return multiply


on_complex(aten.mul.Tensor, aten.mul.Scalar)(_bilinear(torch.mul))
on_complex(aten.mm.default, aten.bmm.default)(_bilinear(torch.matmul))


@on_complex(aten.div.Tensor, aten.div.Scalar)
def divide(x: Any, y: Any) -> Tensor:
    dtype = common_dtype(x, y)
    (a, b), (c, d) = parts(x, dtype), parts(y, dtype)
    # Scaled, so that the divisor's square cannot overflow.
    scale = torch.maximum(c.abs(), d.abs())
    c, d = torch.where(scale == 0, 1, c / scale), torch.where(scale == 0, 0, d / scale)
    size = (c * c + d * d) * scale
    return join((a * c + b * d) / size, (b * c - a * d) / size)


@on_complex(aten.abs.default)
def magnitude(x: Tensor) -> Tensor:
    return torch.hypot(*parts(x))


@on_complex(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    return torch.atan2(*reversed(parts(x)))


@rule(aten.angle.default)
def angle_of_real(x: Tensor) -> Tensor:
    x = x.to(common_dtype(x, floating=True))
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * torch.pi)


@on_complex(aten.exp.default)
def exponential(x: Tensor) -> Tensor:
    real, imaginary = parts(x)
    return polar(real.exp(), imaginary)


@on_complex(aten.eq.Tensor, aten.eq.Scalar)
def equal(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = (parts(operand, common_dtype(x, y)) for operand in (x, y))
    return (a == c) & (b == d)


@on_complex(aten.ne.Tensor, aten.ne.Scalar)
def unequal(x: Any, y: Any) -> Tensor:
    return ~equal(x, y)
