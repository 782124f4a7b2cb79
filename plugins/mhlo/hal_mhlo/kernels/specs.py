"""What a kernel is to compute, as plain data. Its buffers are its operands, and then its one result.

Lowering imports only this of the package, so that programs without kernels need no llvmlite.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, Sequence, Union

HANDLER = "hal_kernel"
"""What a program calls to run any kernel."""
KEEP_SUBNORMALS, KEEP_SUBNORMALS_IN_POOL = "hal_keep_subnormals", "hal_keep_subnormals_in_pool"
"""Handlers that turn flush-to-zero off: in the calling thread, and in each thread of XLA's pool."""
_ON_ARM = "mrs x9, fpcr\nand x9, x9, #0xfffffffffeffffff\nmsr fpcr, x9", "r,~{memory},~{x9}"
STOP_FLUSHING = {
    "x86_64": ("stmxcsr ($0); andl $$0xffff7fbf, ($0); ldmxcsr ($0)", "r,~{memory},~{flags}"),
    "aarch64": _ON_ARM,
    "arm64": _ON_ARM,
}
"""For each family of CPUs that can flush subnormal numbers: LLVM's inline assembly that stops it, and its constraints.

Its operand is the address of a word that it may overwrite.
"""
MOST_BUFFERS = 128
FEW_ROWS = 4
"""A product with at most this many rows is bound by memory, and reads its right operand without packing."""
POINTWISE = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "rsqrt", "exp", "sigmoid", "tanh", "erf"}
POINTWISE |= {"lt", "le", "gt", "ge", "eq", "ne", "maximum", "minimum", "where"}
REDUCING = {"sum", "amax"}
"""The operators of formulas, by ATen's names."""
SCALED_TOGETHER = 512
"""This many rounded numbers share a scale. The sum of their products with int8 cannot overflow 32 bits."""
TILE, SPAN = 4, 6
"""Winograd's F(4x4, 3x3) makes a square of pixels from a larger one, with a quarter of the multiplications."""


class Cpu(NamedTuple):
    """A tile is the part of a product that is summed in registers: `height` rows of `vectors` vectors."""

    lanes: int
    height: int
    vectors: int
    multiplies_pairs: bool = False
    """Whether one instruction multiplies 16-bit integers and adds them in pairs: twice the work of one on floats."""
    multiplies_bfloat16: bool = False
    """Whether the CPU has instructions for bfloat16 products, which XLA uses and hal's kernels do not."""
    streams: int = 4
    """How many streams a core should read from memory at once. Zen 3 gains a quarter by four, and Zen 4 loses."""

    def panel_width(self, columns: int) -> int:
        """The columns of a tile, given the columns of the product."""
        return self.lanes * min(self.vectors, -(-columns // self.lanes))


AVX512, AVX2, NEON, PLAIN = Cpu(16, 6, 4, True), Cpu(8, 6, 2, True), Cpu(4, 6, 4), Cpu(4, 4, 2)


@functools.lru_cache(maxsize=None)
def host_cpu() -> Cpu:
    """The tiles that suit this machine."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    if features.get("avx512bw"):
        is_amd = features.get("sse4a")
        return AVX512._replace(multiplies_bfloat16=bool(features.get("avx512bf16")), streams=1 if is_amd else 4)
    if features.get("avx2") and features.get("fma"):
        return AVX2
    return NEON if binding.get_process_triple().startswith(("aarch64", "arm64")) else PLAIN


class Axis(NamedTuple):
    """The stride counts elements."""

    size: int
    stride: int


class View(NamedTuple):
    """A tensor within a buffer. A dimension may be several axes, outermost first, as after a permute and a reshape."""

    buffer: int
    dtype: str
    dims: tuple[tuple[Axis, ...], ...]
    start: int = 0
    selection: tuple[int, int] | None = None
    """If the tensor is some slices of the buffer: the buffer with their int64 indices, and the elements in each."""

    @property
    def shape(self) -> list[int]:
        return [math.prod(axis.size for axis in axes) for axes in self.dims]

    def stride(self, dim: int) -> int | None:
        """None for a dimension of several axes. One of a single element has none, and passes for contiguous."""
        axes = self.dims[dim]
        return None if len(axes) > 1 else axes[0].stride if axes else 1


class Step(NamedTuple):
    """An operator of a formula, on earlier steps by their numbers. "load" takes a view, and "number" a float's hex."""

    op: str
    operands: tuple[Any, ...] = ()


Formula = tuple[Step, ...]
"""Steps, of which the last gives each element of a stack of matrices. "own" is the kernel's sum for the element."""
UNCHANGED: Formula = (Step("own"),)


class Product(NamedTuple):
    """A product of two stacks of matrices. Only the left one's rows and columns may have several axes."""

    left: View
    right: View
    packed: bool = False
    """Whether the right operand is laid out as [stack, panels, depth, panel width], whatever its view says."""
    formula: Formula = UNCHANGED
    streams: bool = False
    """Whether to read the right operand as for `FEW_ROWS`, so that a row's sums do not depend on the number of rows."""


class Writing(NamedTuple):
    """Copies rows of 16-bit numbers to their int64 indices, in place. Its operands are matrix, indices and rows."""

    rows: int
    columns: int


class Rounding(NamedTuple):
    """Rows as 16-bit integers, for a product with int8. Each becomes 32-bit words: pairs, and then scales."""

    source: View


def rounded_words(cpu: Cpu, depth: int) -> tuple[int, int]:
    """How many 32-bit words a `Rounding` takes for a row's pairs, and for its scales."""
    return -(-depth // (2 * cpu.lanes)) * cpu.lanes, -(-depth // SCALED_TOGETHER)


class Rows(NamedTuple):
    """A formula that may reduce along rows, as a norm or a softmax does."""

    shape: tuple[int, int, int]
    formula: Formula


class Attention(NamedTuple):
    """Attention over stacks of matrices. A mask is added to the scores, or if boolean selects among them."""

    query: View
    key: View
    value: View
    result: View
    mask: View | None
    scale: float
    is_causal: bool
    is_cached: bool
    """Whether the keys and values are a KV cache, whose hidden slots are unused and need not be read."""


class Windows(NamedTuple):
    """The sliding windows along one dimension of an image."""

    count: int  # type: ignore[assignment]
    taps: int
    stride: int
    dilation: int
    padding: int

    def place(self, window: Any, tap: Any) -> Any:
        """The pixel under one tap of one window. It may be outside the image."""
        return window * self.stride + tap * self.dilation - self.padding


class Stencil(NamedTuple):
    """For each channel, the "sum" or "amax" of each window. Weights are [taps down, taps across, channels]."""

    image: View
    windows: tuple[Windows, Windows]
    reduction: str
    weights: View | None = None
    formula: Formula = UNCHANGED


class ToTiles(NamedTuple):
    """From an image to Winograd's [tiles, SPAN**2, channels]. A tile with an outlier gets a NaN, for `FromTiles`."""

    image: View
    windows: tuple[Windows, Windows]


class FromTiles(NamedTuple):
    """From [SPAN**2, tiles, channels] to an image's pixels.

    A tile that is not finite is computed again, tap by tap, from `source` and the `weights`: [9, inputs, outputs].
    """

    products: View
    source: ToTiles
    weights: View
    height: int
    width: int
    formula: Formula = UNCHANGED


Spec = Union[Product, Rounding, Rows, Attention, Stencil, ToTiles, FromTiles, Writing]
Kernels = Sequence[tuple[Spec, int]]
"""A program's kernels, each with its count of operands."""
