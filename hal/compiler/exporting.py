"""Checking a captured graph against eager's run. Export can be mistaken, as about `out=` or autocast."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from torch import Tensor

from hal.errors import OR_FALL_BACK, CompileError
from hal.frontend.tensors import spec_of

if TYPE_CHECKING:
    from hal.graph import Graph


def check_export(graph: Graph, names: Sequence[str], expected: Sequence[Tensor], dtypes: bool) -> None:
    """Raise unless the graph's results have eager's shapes, and its `dtypes`. This holds without verification too."""
    results: Any = graph.module.graph.output_node().args[0]
    for name, node, eager in zip(names, results, expected):
        traced = node.meta.get("val")
        if not isinstance(traced, Tensor) or not all(isinstance(size, int) for size in traced.shape):
            continue
        if traced.shape != eager.shape or (dtypes and traced.dtype != eager.dtype):
            raise CompileError(
                f"the model cannot be exported: {name} would be {spec_of(traced)}, not {spec_of(eager)}",
                code="export",
                help=f"give any out= argument its result's shape, and run an LSTM outside autocast; {OR_FALL_BACK}",
                stage="export",
            )
