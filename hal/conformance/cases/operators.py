"""Operators, on the inputs where compilers go wrong."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from hal.conformance.case import Case, Maker, Subject, Wrong, exactly, floats, integers
from hal.errors import ExecutionError, InputError

CASES: list[Case] = []


EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-6, 30.0, -100.0, 1e4, math.inf, -math.inf, math.nan]


def case(name: str, function: Callable[..., Any], *inputs: Maker, basic: bool = False) -> None:
    """Add a case that is called twice, on new inputs each time."""

    def run(subject: Subject) -> None:
        subject.agrees(function, *(tuple(make() for make in inputs) for _ in range(2)))

    CASES.append(Case(f"op/{name}", run, basic))


def raises(name: str, function: Callable[..., Any], good: Any, *bad: Any) -> None:
    """Add a case that compiles for good values, and must raise for each of the bad, as eager does."""

    def run(subject: Subject) -> None:
        compiled = subject.compile(function, torch.tensor(good))
        for values in bad:
            try:
                compiled(torch.tensor(values))
            except (InputError, ExecutionError):
                continue
            raise Wrong(f"{values} gave a result, but eager raises")

    CASES.append(Case(f"op/{name}", run))


def each(names: str) -> Callable[..., list[Any]]:
    """A function that applies each of these torch functions."""
    return lambda *operands: [getattr(torch, name)(*operands) for name in names.split()]


def every_dim(function: Callable[[Tensor, int], Any]) -> Callable[[Tensor], list[Any]]:
    """A function that tries each dimension, counted from the end."""
    return lambda x: [function(x, dim) for dim in range(-x.dim(), 0)]


matrix, cube, image = floats(3, 4), floats(2, 3, 4), floats(2, 4, 6, 6)
edges, edge_column = exactly(EDGES), exactly([[value] for value in EDGES])

case("arithmetic", lambda a, b: (a + b, a - b, a * b, a / (b.abs() + 1), -a, 2 - a), matrix, matrix, basic=True)
case("broadcasting", lambda a, b, c: a * b + c, floats(2, 1, 4), floats(3, 1), floats(), basic=True)
case("activations", each("relu tanh sigmoid exp"), matrix, basic=True)
case("matmul", lambda a, b: (a @ b, a[0] @ b, a @ a.transpose(1, 2)), cube, floats(4, 5), basic=True)
case("reductions", lambda x: (x.sum(), x.mean(-1), x.amax(0, keepdim=True), x.softmax(-2)), cube, basic=True)
case("shapes", lambda x: (x.permute(2, 0, 1).reshape(4, 6), x[:, 1:, ::2], torch.cat([x, x], -2)), cube, basic=True)
case("select", lambda a, b: torch.where(a > b, a, 0.5 * b), matrix, matrix, basic=True)
case("embedding", F.embedding, integers(2, 5, low=0, high=3), matrix, basic=True)

# Signs, integers and type promotion
division = each("floor_divide remainder fmod")
case("signs/integers", division, exactly([[-7], [7], [0], [6]]), exactly([2, -2, -1, 7]))
case("signs/floats", division, exactly([[-7.5], [7.5], [6.0], [1e7]]), exactly([2.0, -2.0, 0.3]))
case("signs/scalars", lambda x: (x // -2, x % -3, 5 % (x.abs() + 1), x.div(2, rounding_mode="trunc")), integers(9))
case(
    "signs/exact_quotients",
    lambda x: ((x / 41).floor(), (x / x[0]).long(), x // 41),
    exactly([41.0 * n for n in range(1, 60)]),
)
case("integers/shifts", lambda x: (x >> 1, x << 2, x & 6, x | 1, x ^ 3, ~x), exactly([-8, -3, 5], torch.int32))
case("integers/powers", lambda a, b: (a**2, a**b, 2**b), integers(6), integers(6, low=0, high=5))
case("integers/products", lambda a, b: (a @ b, a.prod(1), a.cumsum(0)), integers(3, 4), integers(4, 2))
case("integers/64_bits", lambda x: (-x, x + 1, x // 3, x.max(), x == x - 1), exactly([2**60 + 1, -(2**40) - 1]))
unsigned = exactly([128, 200], torch.uint8)
case("signedness/mixed", lambda a, b: (a - b, a < b, b.float()), exactly([1, -1], torch.int32), unsigned)
case("signedness/uint8", lambda x: (x + x, x // 3, x >> 1, x.max(), x.sum(), F.pad(x, (1, 1), value=255)), unsigned)
case("signedness/int8", lambda x: (x * x, x.abs(), x.to(torch.uint8)), exactly([-128, 100], torch.int8))
case("signedness/bool", lambda x: (x.max(), x.min(), x.sum(), x + x, x.int(), x > ~x), exactly([False, True]))
case("promotion", lambda a, b: (a * 1.5, a / 2, a + b, a.sqrt(), (b * 3).long(), b.bool()), integers(4), floats(4))
raises("errors/division_by_zero", lambda x: 6 // x, [1, 2], [1, 0])

# Other dtypes
case("float64/abs", lambda x: (x.abs(), x * 1e-200, x.sum(), x.exp()), floats(5, dtype=torch.float64))
case("float64/trigonometry", each("sin cos tan tanh"), floats(9, dtype=torch.float64))
case("float64/erf", torch.erf, floats(9, dtype=torch.float64))
case("bfloat16/linear", F.linear, *(floats(*s, dtype=torch.bfloat16) for s in [(3, 256), (5, 256), (5,)]))
case("bfloat16/long_sum", lambda x: x.abs().sum(), floats(5000, dtype=torch.bfloat16))
case("float16/arithmetic", lambda x: (x * 3 + 1, x.float()), floats(5, dtype=torch.float16))
case(
    "complex/rotation",
    lambda x, t: torch.view_as_real(torch.view_as_complex(x) * torch.polar(t.abs(), t)),
    floats(3, 2),
    floats(3),
)

# NaN and infinity
case("edges/unary", each("abs neg sign exp expm1 log log1p log2 sqrt rsqrt reciprocal sigmoid tanh erf erfc"), edges)
case("edges/trigonometry", each("sin cos tan asin acos atan sinh cosh asinh acosh atanh"), edges)
case("edges/rounding", each("floor ceil round trunc isnan isinf isfinite relu nan_to_num"), edges)
case("edges/binary", each("add mul div maximum minimum fmax pow atan2 fmod eq ne lt ge"), edge_column, edges)
case("edges/identities", lambda x: (x == x, x >= x, x < x, x - x, x / x, x * 0, 0 / x, x.maximum(x), x + -x), edges)
case("edges/reductions", lambda x: [each("amax amin argmax argmin sum")(r) for r in (x, x[:-1], x[-2:-1])], edges)
case("edges/softmax", lambda x: (x.softmax(-1), x.logsumexp(-1)), exactly([[-math.inf, 1e4], [-math.inf] * 2]))

# Empty and 0-d tensors
case("empty", lambda e, x: (e + 1, e.sum(0), torch.cat([e, x]), e @ x.t(), x[:0], e.t() @ e), floats(0, 4), matrix)
case("zero_dim", lambda x: (x + 1, x.sum(0), x.argmax(), x.softmax(0), x.cumsum(-1), x[None], x.sort()), floats())

# Negative dimensions
for _name in ("sum", "mean", "prod", "amin", "max", "argmin", "var", "logsumexp", "softmax", "log_softmax", "cumsum"):
    case(f"dims/{_name}", every_dim(getattr(torch, _name)), cube)
case("dims/joining", every_dim(lambda x, d: (torch.cat([x, x * 2], d), torch.stack([x, -x], d), x.chunk(2, d))), cube)
case(
    "dims/moving",
    every_dim(lambda x, d: (x.flip(d), x.roll(1, d), x.select(d, -1), x.unsqueeze(d), x.movedim(d, 0))),
    cube,
)
case("dims/sorting", every_dim(lambda x, d: (x.sort(d), x.topk(2, d), x.median(d), x.argsort(d, True))), cube)

# Indices
signed = integers(5, low=-3, high=3)
case("index/negative", lambda a, i: a[i], matrix, exactly([-1, 0]))
case("index/advanced", lambda a, i, j: (a[:, i, j], a[i % 2, :, j], a[..., i[:, None]]), cube, signed, signed)
case("index/gather", lambda a, i: (a.gather(-1, i), a.index_select(-2, i[0])), matrix, integers(2, 5, low=0, high=3))
case("index/put", lambda a, i, v: (a.index_put((i,), v, True), a.index_add(0, i % 3, v)), matrix, signed, floats(5, 4))
case("index/update_slice", lambda a, i, v: a.index_copy(1, i, v), matrix, integers(1, low=0, high=4), floats(3, 1))
case("index/mask_assignment", lambda a: a.index_put((a > 0,), torch.tensor(2.0)), matrix)
for _how in ("sum", "prod", "mean", "amax", "amin"):
    case(
        f"index/scatter_reduce_{_how}",
        lambda a, i, v, how=_how: [a.scatter_reduce(-1, i, v, how, include_self=own) for own in (True, False)],
        *(matrix, integers(3, 5, low=0, high=3), floats(3, 5)),
    )
raises("errors/index", lambda i: torch.arange(3.0)[i], [0, -3], [0, 3], [-4, 0])
raises("errors/token", lambda i: F.embedding(i, torch.eye(3)), [0, 2], [0, 3], [-1, 0])
raises("errors/scatter", lambda i: torch.zeros(3).scatter(0, i, 1.0), [0, 2], [0, 3])

# Windows
case("windows/max_ceil", lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), image)
case("windows/max_indices", lambda x: F.max_pool2d(x.round(), 2, 1, 1, 2, return_indices=True), image)
case("windows/average_ceil", lambda x: [F.avg_pool2d(x, 3, 2, 1, True, pad) for pad in (True, False)], image)
case("windows/adaptive", lambda x: (F.adaptive_avg_pool2d(x, (4, 1)), F.adaptive_max_pool2d(x, 5)), image)
case("windows/grouped_convolution", lambda x, w: F.conv2d(x, w, None, 2, (1, 2), (1, 2), 2), image, floats(6, 2, 3, 2))
case(
    "windows/transposed_convolution", lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2), image, floats(4, 3, 3, 3)
)
case(
    "windows/convolution_1d_3d",
    lambda x, w: (F.conv1d(x[0], w[0, :, :, 0].expand(2, 6, 3)), F.conv3d(x[None], w)),
    image,
    floats(1, 2, 1, 2, 3),
)
case(
    "windows/padding", lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")], image
)
for _mode in ("nearest", "bilinear", "bicubic"):
    case(
        f"windows/interpolate_{_mode}",
        lambda x, mode=_mode: (F.interpolate(x, (5, 9), mode=mode), F.interpolate(x, scale_factor=1.7, mode=mode)),
        image,
    )

# Scans, and ordinary operators that often do not lower
case("scans", lambda x: (x.logcumsumexp(-1), (x * 50).logcumsumexp(0), x.cumprod(1), x.cummax(0)), floats(5, 7))
case("ordinary/roll_repeat", lambda x: (x.roll(5), x.roll((1, -2), (0, 1)), x.repeat(2, 1, 3), x.tile(2)), matrix)
case("ordinary/unfold_diagonal", lambda x: (x.unfold(-1, 2, 2), x.diagonal(1, -1, 0), x.tril(-1), x.diag_embed()), cube)
case(
    "ordinary/isclose_new_zeros",
    lambda a, b: (a.isclose(b, 0.5), a.new_zeros(2, 3), a.new_ones(2) * b[0, 0]),
    matrix,
    matrix,
)
case("ordinary/long_sort", lambda x: (x.round().sort(stable=True, descending=True), x.topk(5)), floats(2, 300))
case("ordinary/vocabulary", lambda x: (x.topk(50), x.softmax(-1).sort().values.cumsum(-1)), floats(1, 20_000))
case(
    "ordinary/long_attention",
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    floats(1, 4, 1100, 4),
)
case("ordinary/search", lambda x, e: torch.searchsorted(e.sort().values, x), matrix, floats(7))
case(
    "ordinary/linear_systems",
    lambda a, b: (a.inverse(), a.det(), torch.linalg.solve(a, b)),
    lambda: torch.eye(3) * 4 + torch.randn(3, 3),
    matrix,
)
case("ordinary/vector_products", lambda a, v: (v @ a.t(), a @ v, v @ v), matrix, floats(4))
case("complex/rfft", lambda x: (torch.fft.rfft(x), torch.fft.irfft(torch.fft.rfft(x, dim=0), 3, 0)), floats(3, 8))
case("complex/long_fft", lambda x: (torch.fft.fft(x).abs(), torch.fft.irfft(torch.fft.rfft(x))), floats(1200))

# Values that Python reads
case("values/item", lambda x, s: x * s.item() + (s.item() > 0), matrix, floats())
case("values/nonzero", lambda x: x[x > 0].sum() + x.nonzero()[:, 0].float().mean(), matrix)
