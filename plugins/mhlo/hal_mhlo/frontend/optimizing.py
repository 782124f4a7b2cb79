"""The order of the passes."""

from __future__ import annotations

from hal_mhlo.fusing.attention import fuse_attention
from hal_mhlo.fusing.epilogues import fuse_epilogues
from hal_mhlo.fusing.products import fuse_products
from hal_mhlo.fusing.rows import fuse_rows
from hal_mhlo.fusing.writes import fuse_writes
from hal_mhlo.lowering.tracing import Target, Value
from hal_mhlo.passes.copies import copy_before_updates
from hal_mhlo.passes.narrowing import absorb_widening, narrow_operands
from hal_mhlo.passes.ordering import keep_order
from hal_mhlo.passes.packing import pack_small_weights
from hal_mhlo.passes.permutes import sink_permutes
from hal_mhlo.passes.products import orient_products
from hal_mhlo.passes.reductions import vectorize_reductions
from hal_mhlo.passes.scales import scale_after_products
from hal_mhlo.passes.siblings import join_siblings
from hal_mhlo.passes.sines import compute_sines_once
from hal_mhlo.passes.subnormals import extend_to_subnormals
from hal_mhlo.passes.windows import copy_windows


def optimize(results: list[Value], target: Target) -> list[Value]:
    """Run the passes that suit the target."""
    results = scale_after_products(results)
    results = narrow_operands(results, target)
    if target.runtime == "xla" and not target.kernels:
        results = join_siblings(results, target)
    if target.kernels:
        results = fuse_products(fuse_attention(sink_permutes(results)), target.kernels)
        results = fuse_writes(fuse_rows(fuse_epilogues(results)))
    if not (target.shaders or target.is_nvidia):  # NVIDIA's own functions handle subnormal numbers.
        results = extend_to_subnormals(results)
    if target.runtime == "xla":
        results = keep_order(results)
    if target.is_xla_cpu:
        results = vectorize_reductions(sink_permutes(orient_products(copy_windows(results))))
        results = compute_sines_once(results)
    if target.runtime == "xla":
        results = absorb_widening(results, target)
    if target.is_xla_accelerator and not target.lent:
        results = pack_small_weights(results)
    if target.runtime == "iree":
        results = copy_before_updates(results)
    return results
