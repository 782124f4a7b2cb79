"""Products as kernels, with their weights laid out once."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor, fx

from hal_mhlo.fusing.calls import KernelCall, is_float32
from hal_mhlo.kernels.specs import FEW_ROWS, Axis, Cpu, Product, Rounding, View, rounded_words
from hal_mhlo.lowering.preparing import is_fixed, prepared
from hal_mhlo.lowering.primitives import pad, permute, reshape, with_rank
from hal_mhlo.lowering.tracing import Target, Tracer, Value, aten, is_fixed_node
from hal_mhlo.passes.layouts import Layout
from hal_mhlo.passes.rewriting import is_widened, rewrite, shape_of
from hal_mhlo.passes.scales import as_stored

LEAST_WEIGHTS, LEAST_WORK = 2**13, 2**22
"""A product below both limits is left to XLA: a kernel would save microseconds, and take 0.3 s to compile."""
_LONGEST_RUN, _LARGEST_WINDOW = 2**11, 2**14
"""The most elements in a row of a convolution's window, and in all of it. They must fit on a thread's stack."""


def fuse_products(results: Sequence[Value], cpu: Cpu) -> list[Value]:
    """Each product that is large enough becomes a kernel."""

    def change(node: fx.Node, args: Any) -> Tensor | None:
        if not _is_worth_it(node):
            return None
        target = Tracer.current().target
        streams = args[0].shape[-2] <= FEW_ROWS or (target.decodes and is_fixed(args[1]))
        if cpu.multiplies_bfloat16 and all(map(is_widened, args)) and not streams:
            return None
        call, (a, b) = KernelCall(), (with_rank(x, 3) for x in args)
        spec = _product(call, a, b, cpu, target)._replace(streams=streams)
        return reshape(call.emit(spec, [*a.shape[:2], b.shape[2]]), shape_of(node))

    return rewrite(results, change)


def _is_worth_it(node: Any) -> bool:
    if node.target not in (aten.mm.default, aten.bmm.default) or not is_float32(node):
        return False
    *_, depth, columns = shape_of(node.args[1])
    work = math.prod(shape_of(node)) * depth
    is_large = work >= LEAST_WORK or (is_fixed_node(node.args[1]) and depth * columns >= LEAST_WEIGHTS)
    return is_large and math.prod(shape_of(node)[-2:]) * depth >= LEAST_WEIGHTS // 8


def _product(call: KernelCall, a: Tensor, b: Tensor, cpu: Cpu, target: Target) -> Product:
    """Weights in float32 are packed, unless they are lent. Narrower ones are widened as they are read."""
    stored = as_stored(b)
    if stored.dtype == torch.int8 and is_fixed(stored):
        right = call.view(stored if _has_contiguous_columns(KernelCall().view(stored)) else _by_columns(stored))
        is_exact = as_stored(a).dtype == torch.int8
        if cpu.multiplies_pairs and len(a) == 1 and (target.quantized or is_exact):
            return Product(call.view(_rounded(as_stored(a) if is_exact else a, cpu)), right)
        return Product(call.view(a, _has_runs), right)
    stored = b if stored.dtype == torch.int8 else stored
    lies_well = _is_contiguous_or_transposed(KernelCall().view(stored))
    if not is_fixed(b) or stored.dtype != torch.float32 or (target.lent and lies_well):
        right = call.view(stored if lies_well else _by_columns(stored), _is_contiguous_or_transposed)
        return Product(call.view(a, _has_runs), right)
    return Product(call.view(a, _has_runs), _packed(call, b, cpu), packed=True)


def _packed(call: KernelCall, weights: Tensor, cpu: Cpu) -> View:
    """Weights laid out in panels, ahead of the calls. The view has their own shape, and the packed layers' stride."""
    (layers, depth, columns), width = weights.shape, cpu.panel_width(weights.shape[2])
    room = columns + -columns % width
    panels = reshape(pad(permute(weights, [0, 2, 1]), 1, 0, room - columns, 0), [layers, room // width, width, depth])
    view = call.view(prepared(reshape(permute(panels, [0, 1, 3, 2]), [layers, depth, room])))
    return view._replace(dims=(*view.dims[:2], *Layout.dense([columns]).dims))


def _by_columns(x: Tensor) -> Tensor:
    """Weights, laid out once with each column contiguous. Anything else is left to XLA."""
    return permute(prepared(permute(x, [0, 2, 1])), [0, 2, 1])


def _has_contiguous_rows(view: View) -> bool:
    return view.stride(2) == 1


def _has_runs(view: View) -> bool:
    """Whether each row is contiguous, or a few runs that are: those of a convolution's window."""
    *outer, run = view.dims[2] or [Axis(1, 1)]
    return run.stride == 1 and (not outer or (run.size <= _LONGEST_RUN and view.shape[2] <= _LARGEST_WINDOW))


def _has_contiguous_columns(view: View) -> bool:
    return view.stride(1) == 1 and view.stride(2) is not None


def _is_contiguous_or_transposed(view: View) -> bool:
    return _has_contiguous_columns(view) or (_has_contiguous_rows(view) and view.stride(1) is not None)


def _rounded(x: Tensor, cpu: Cpu) -> Tensor:
    call = KernelCall()
    spec = Rounding(call.view(x, _has_runs))
    return call.emit(spec, [*x.shape[:2], sum(rounded_words(cpu, x.shape[2]))], torch.int32)
