"""The operators that reach MLIR: ATen's through torch-mlir, and the rest by `mlir/definitions.py`.

torch-mlir's own handling of type promotion, broadcasting, negative dimensions, small integers and empty
tensors differs by route, and is at times silently wrong. So each primitive is given none of these.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.tracing import Guard, Unsupported, Value, aten, is_constant, values_in

DTYPES = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
)


def emit(op: Any, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype, **kwargs: Any) -> Tensor:
    """Apply a primitive whose result has this shape and dtype."""
    if dtype not in DTYPES:
        raise Unsupported(f"in {dtype}")
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype)
    value = next((arg for arg in args if isinstance(arg, Value)), None)
    value = next(iter(values_in(args)), None) if value is None else value
    if value is None:
        constant: Tensor = op(*args, **kwargs)
        return constant
    return value.tracer.emit(op, args, kwargs, shape, dtype)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in: at least 32 bits wide, as in eager."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Change the dtype."""
    if x.dtype == dtype:
        return x
    if not isinstance(x, Value) or x.is_complex() or dtype.is_complex:
        return x.to(dtype)
    if dtype == torch.bool:
        wide = convert(x, working_dtype(x.dtype))
        return elementwise(aten.ne.Tensor, wide, torch.zeros((), dtype=wide.dtype), dtype=dtype)
    if x.dtype == torch.bool:
        wide_dtype = working_dtype(dtype)
        return convert(where(x, torch.ones((), dtype=wide_dtype), torch.zeros((), dtype=wide_dtype)), dtype)
    # Narrow types convert only to and from their working type.
    for step in (working_dtype(x.dtype), working_dtype(dtype)):
        if step not in (x.dtype, dtype):
            return convert(convert(x, step), dtype)
    result = emit(torch.ops.prims.convert_element_type.default, (x, dtype), x.shape, dtype)
    if x.dtype == torch.uint8:  # It is carried as int8.
        return elementwise(aten.bitwise_and.Tensor, result, torch.tensor(255, dtype=dtype))
    return result


def elementwise(op: Any, *operands: Tensor, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    """An operator on operands of one working dtype, broadcast here."""
    shape = broadcast_shape(*(operand.shape for operand in operands))
    return emit(op, [expand(operand, shape) for operand in operands], shape, dtype or operands[-1].dtype, **kwargs)


def where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Select between two tensors of one dtype."""
    if not isinstance(condition, Value) and (condition.all() or not condition.any()):
        shape = broadcast_shape(condition.shape, chosen.shape, other.shape)
        return expand(chosen if condition.all() else other, shape)
    return elementwise(aten.where.self, condition, chosen, other)


def broadcast_shape(*shapes: Sequence[int]) -> list[int]:
    """The shape that these broadcast to."""
    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]
    return [next((size for size in sizes if size != 1), 1) for sizes in zip(*padded)]


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast."""
    if not isinstance(x, Value):
        return x.expand(tuple(shape))
    if x.numel() == math.prod(shape):
        return reshape(x, shape)
    return emit(aten.broadcast_to.default, (with_rank(x, len(shape)), list(shape)), shape, x.dtype)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in another shape."""
    if not isinstance(x, Value):
        return x.reshape(tuple(shape))
    if x.is_complex():
        raise Unsupported("on complex numbers")
    if x.node.target is aten.reshape.default and "prepared" not in x.node.meta:
        x = source_of(x)
    return x if list(x.shape) == list(shape) else emit(aten.reshape.default, (x, list(shape)), shape, x.dtype)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """With leading dimensions of size 1, as broadcasting adds them."""
    return reshape(x, [1] * (rank - x.dim()) + list(x.shape))


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """Reorder the dimensions."""
    shape = [x.shape[dim] for dim in order]
    if isinstance(x, Value) and x.node.target is aten.permute.default and "prepared" not in x.node.meta:
        earlier: Any = x.node.args[1]
        x, order = source_of(x), [earlier[dim] for dim in order]
    moved = [dim for dim in order if x.shape[dim] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return emit(aten.permute.default, (x, list(order)), shape, x.dtype)


def source_of(x: Value) -> Value:
    """The tensor that `x` is a rearrangement or a conversion of."""
    node: Any = x.node.args[0]
    dtype = node.meta["tensor_meta"].dtype
    # Rearranging keeps uint8, which the node records as int8.
    return Value(x.tracer, node, node.meta["tensor_meta"].shape, x.dtype if dtype == torch.int8 else dtype)


def narrow(x: Tensor, dim: int, start: int, count: int, step: int = 1) -> Tensor:
    """`count` elements along `dim`, all of them in range."""
    if count == x.shape[dim]:
        return x
    end = start + (count - 1) * step + 1
    return emit(aten.slice.Tensor, (x, dim, start, end, step), resized(x, dim, count), x.dtype)


def concatenate(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Join tensors of one dtype."""
    parts = [part for part in parts if part.shape[dim]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0], dim, sum(part.shape[dim] for part in parts))
    return emit(aten.cat.default, (list(parts), dim), shape, parts[0].dtype)


def pad(x: Tensor, dim: int, before: int, after: int, value: Any) -> Tensor:
    """Add copies of `value` at both ends of `dim`; a negative count cuts instead."""
    size = x.shape[dim]
    start, end = min(max(-before, 0), size), max(size - max(-after, 0), 0)
    total = size + before + after
    kept = narrow(x, dim, start, max(end - start, 0))
    leading = min(max(before, 0), total)
    filler = scalar(value, x.dtype)
    ends = [expand(filler, resized(x, dim, count)) for count in (leading, total - leading - kept.shape[dim])]
    return concatenate([ends[0], kept, ends[1]], dim)


def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Reverse along `dims`."""
    dims = sorted(dim for dim in dims if x.dim() and x.shape[dim] > 1)
    return emit(aten.flip.default, (x, dims), x.shape, x.dtype) if dims else x


def reduce(op: Any, x: Tensor, dims: Sequence[int]) -> Tensor:
    """Sum, amax or amin over `dims`, which are dropped, in a working dtype."""
    shape = [size for dim, size in enumerate(x.shape) if dim not in dims]
    if not isinstance(x, Value):
        return op(x, list(dims), False).to(x.dtype) if dims else x
    dims = sorted(dim for dim in dims if x.shape[dim] != 1)
    if not dims:
        return reshape(x, shape)
    reduced = [size for dim, size in enumerate(x.shape) if dim not in dims]
    return reshape(emit(op, (x, dims, False), reduced, x.dtype), shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product of two matrices, or of two equal stacks of them, in a working dtype."""
    op = aten.mm.default if a.dim() == 2 else aten.bmm.default
    return emit(op, (a, b), [*a.shape[:-1], b.shape[-1]], a.dtype)


def dot(a: Tensor, b: Tensor, is_transposed: bool, dtype: torch.dtype) -> Tensor:
    """XLA's `matmul` on tensor cores: of 16-bit operands, or of float32 ones as TF32. It sums in float32.

    `dtype` is the result's. If `is_transposed`, the rows of `b` are the columns of the product's right operand.
    """
    if is_constant((a, b)):
        return (a.float() @ (b.mT if is_transposed else b).float()).to(dtype)
    return emit(dot, (a, b, is_transposed, dtype), [*a.shape[:-1], b.shape[-2 if is_transposed else -1]], dtype)


def convolution(
    x: Tensor,
    kernel: Tensor,
    stride: Sequence[int],
    padding: Sequence[Sequence[int]],
    spread: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    is_flipped: bool,
    is_tf32: bool,
) -> NoReturn:
    """A node's target: XLA's convolution of any rank, in any float dtype. The kernel is [outputs, *taps, inputs].

    A transposed convolution has a flipped kernel, and `spread - 1` zeros between the input's elements.
    """
    raise NotImplementedError


def convolve(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """A plain 2-D convolution with no bias, in a working dtype."""
    sizes = convolved_sizes(x, weight, stride, padding, dilation)
    args = (x, weight, None, list(stride), list(padding), list(dilation), False, [0, 0], groups)
    return emit(aten.convolution.default, args, [x.shape[0], weight.shape[0], *sizes], x.dtype)


def windows(image: Tensor, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """From [batch, height, width, channels] to [batch, down, across, *taps, channels]. Kernels read it in place."""
    settings = zip(image.shape[1:3], taps, stride, dilation)
    sizes = [(size - gap * (count - 1) - 1) // step + 1 for size, count, step, gap in settings]
    shape = [len(image), *sizes, *taps, image.shape[3]]
    return emit(windows, (image, list(taps), list(stride), list(dilation)), shape, image.dtype)


def kernel(launch: Tensor, *operands: Tensor) -> NoReturn:
    """A node's target: a call of one of hal's own kernels. See `Tracer.launch`."""
    raise NotImplementedError


def kernel_in_place(launch: Tensor, *operands: Tensor) -> NoReturn:
    """As `kernel`, but the result starts as the first operand, and takes its memory if nothing else needs that."""
    raise NotImplementedError


def convolved_sizes(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    """The height and width of a convolution's result."""
    settings = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    return [(size + 2 * margin - gap * (taps - 1) - 1) // step + 1 for size, taps, step, margin, gap in settings]


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Select along `dim`, which is replaced by the index's shape. The int64 indices are in range."""
    shape = [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]]
    flat = reshape(index, [index.numel()])
    if x.shape[dim] == 1:
        return reshape(expand(x, resized(x, dim, len(flat))), shape)
    if not isinstance(flat, Value) and len(flat):
        first, step = int(flat[0]), int(flat[1] - flat[0]) if len(flat) > 1 else 1
        if step > 0 and bool((flat.diff() == step).all()):
            return reshape(narrow(x, dim, first, len(flat), step), shape)
    return reshape(emit(aten.index_select.default, (x, dim, flat), resized(x, dim, len(flat)), x.dtype), shape)


def put_rows(x: Tensor, index: Tensor, rows: Tensor, accumulate: bool) -> Tensor:
    """Write or add `rows` into a matrix, in a working dtype or on XLA any float. The 1-D int64 indices are in range."""
    if rows.numel() == 0:
        return x
    return emit(aten.index_put.default, (x, [index], rows, accumulate), x.shape, x.dtype)


def dynamic_slice(x: Tensor, dim: int, start: Tensor, count: int) -> Tensor:
    """`count` elements along `dim`, all of them in range, from an int64 `start` that is known at run time."""
    if not isinstance(start, Value) or count == x.shape[dim]:
        return narrow(x, dim, 0 if isinstance(start, Value) else int(start), count)
    return emit(dynamic_slice, (x, dim, reshape(start, []), count), resized(x, dim, count), x.dtype)


def update_slice(x: Tensor, dim: int, start: Tensor, part: Tensor) -> Tensor:
    """`x` with `part` in the place of a `dynamic_slice`. Runtimes do it in place where `x` is not needed again."""
    if part.shape == x.shape or part.numel() == 0:
        return part if part.numel() else x
    if is_constant((x, start, part)):
        return x.slice_scatter(part, dim, int(start), int(start) + part.shape[dim])
    return emit(update_slice, (x, dim, reshape(start, []), part), x.shape, x.dtype)


def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits, as another type of the same width."""
    return emit(bitcast, (x, dtype), x.shape, dtype) if isinstance(x, Value) else x.view(dtype)


def barrier(x: Tensor) -> Tensor:
    """The same values, which XLA computes once, and not again inside each user."""
    return emit(barrier, (x,), x.shape, x.dtype) if isinstance(x, Value) else x


def sine_barrier(x: Tensor) -> Tensor:
    """A `barrier` for values between -1 and 1 that XLA's CPU code heeds when it fuses."""
    return emit(sine_barrier, (x,), x.shape, x.dtype) if isinstance(x, Value) else x


def sort(rows: Tensor) -> Tensor:
    """Each row of an int64 matrix, in ascending order."""
    if not isinstance(rows, Value):
        return rows.sort().values
    return emit(sort, (rows,), rows.shape, rows.dtype) if rows.shape[1] > 1 else rows


def top_k(rows: Tensor, count: int) -> Tensor:
    """For each row of a float32 matrix, the int32 places of its largest `ordered_bits`. The first of equals wins."""
    if isinstance(rows, Value):
        return emit(top_k, (rows, count), [len(rows), count], torch.int32)
    return ordered_bits(rows).argsort(dim=1, descending=True, stable=True)[:, :count].int()


def ordered_bits(x: Tensor) -> Tensor:
    """Floats as integers in the same order, in which -0 is below 0, and a NaN is at the end that its sign bit says."""
    bits = bitcast(x, torch.int32 if x.dtype == torch.float32 else torch.int64)
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def guard(holds: Tensor, message: str, is_index: bool = False) -> None:
    """Make the call raise unless every element of `holds` is true."""
    if not isinstance(holds, Value):
        if not holds.all():
            raise Unsupported(message)
        return
    flag = reshape(reduce(aten.amin.default, convert(holds, torch.int32), range(holds.dim())), [1])
    if isinstance(flag, Value):
        flag.tracer.guards.setdefault(flag.node, Guard(message, is_index, flag.tracer.place))


def scalar(value: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or a Python number in `dtype`. Integers wrap, as they do in eager arithmetic."""
    if isinstance(value, Tensor):
        return convert(value, dtype)
    wide = {float: torch.float64, complex: torch.complex128}.get(type(value))
    return torch.tensor(value, dtype=wide).to(dtype)


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    """The shape of `x`, with another size at `dim`."""
    return [*x.shape[:dim], size, *x.shape[dim + 1 :]]
