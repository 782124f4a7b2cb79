"""Writes into a large tensor of 16-bit floats, such as a KV cache, as a kernel."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from hal_mhlo.kernels.specs import Writing
from hal_mhlo.lowering.primitives import kernel_in_place, reshape, source_of
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.passes.rewriting import rewrite, shape_of

_LEAST_ELEMENTS = 2**16


def fuse_writes(results: Sequence[Value]) -> list[Value]:
    """Each such `put_rows` becomes a kernel."""

    def change(node: Any, args: Any) -> Tensor | None:
        if node.target is aten.reshape.default:  # Two reshapes in a row become one, or none.
            return reshape(args[0], shape_of(node)) if node.args[0].target is aten.index_put.default else None
        if node.target is not aten.index_put.default:
            return None
        matrix, (indices,), rows, accumulates = args
        if (
            accumulates
            or not matrix.is_floating_point()
            or matrix.element_size() != 2
            or matrix.numel() < _LEAST_ELEMENTS
        ):
            return None
        tracer = Tracer.current()
        launch = tracer.launch(Writing(*rows.shape), 3)
        # XLA would copy the tensor to reshape it, so the kernel takes it in the shape that it came in.
        whole = source_of(matrix) if matrix.node.target is aten.reshape.default else matrix
        written = tracer.record(kernel_in_place, (launch, whole, indices, rows), {}, whole.shape, whole.dtype)
        return reshape(written, matrix.shape)

    return rewrite(results, change)
