"""Rewrites of the graph of primitives. Each takes the program's results and returns their replacements."""

from __future__ import annotations

from hal_mhlo.lowering.tracing import Target, Value
from hal_mhlo.passes.bfloat16 import multiply_in_bfloat16
from hal_mhlo.passes.copies import copy_before_updates
from hal_mhlo.passes.permutes import sink_permutes
from hal_mhlo.passes.products import orient_products
from hal_mhlo.passes.siblings import join_siblings
from hal_mhlo.passes.slices import push_slices_back


def optimize(results: list[Value], target: Target) -> list[Value]:
    """Run the passes that suit the target."""
    results = push_slices_back(results)
    if target.runtime == "xla":
        results = join_siblings(results, target.lent)
    results = multiply_in_bfloat16(results, target.bfloat16)
    if target.is_xla_cpu:
        results = sink_permutes(orient_products(results))
    if target.runtime == "iree":
        results = copy_before_updates(results)
    return results
