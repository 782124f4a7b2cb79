"""SizePlans and buckets, to and from their records in a manifest."""

from __future__ import annotations

from typing import Any, Sequence

from hal.frontend.calls import Call
from hal.frontend.results import ResultSpec
from hal.graph.domain import Constraint, Domain, symbols_in
from hal.sizes.buckets import Bucket
from hal.sizes.plan import SizePlan
from hal.sizes.symbolic import SymbolicGraph
from hal.store.manifest import LadderRecord, RungRecord, SizesRecord

_SHARED_FIELDS = ("example", "results", "extents", "exact", "rows")


def encode_sizes(symbolic: SymbolicGraph) -> SizesRecord:
    """All of a symbolic graph but its nodes, which have a file of their own."""
    return SizesRecord(**symbolic.domain._asdict(), **{name: getattr(symbolic, name) for name in _SHARED_FIELDS})


def decode_plan(record: LadderRecord, example: Call, results: ResultSpec, graph: Any) -> SizePlan:
    """`example`, `results` and `graph` have been decoded from the same record."""
    sizes, symbolic = record.sizes, None
    if sizes is not None:
        domain = Domain(sizes.shapes, tuple(Constraint(*each) for each in sizes.constraints), sizes.fixed)
        texts = [size for part in (*sizes.shapes, *sizes.results, sizes.extents, sizes.rows) for size in part]
        known = symbols_in(*texts, *(each.text for each in domain.constraints)) <= sizes.example.keys()
        counts = (len(sizes.shapes), len(sizes.results)) == (len(example.tensors), len(results.names))
        if graph is None or not known or not counts or list(domain.places()) != list(sizes.example):
            raise ValueError("its symbolic sizes do not fit its graph")
        symbolic = SymbolicGraph(graph, domain, **{name: getattr(sizes, name) for name in _SHARED_FIELDS})
    return SizePlan(example, results, record.mode, symbolic, record.buckets, record.why, any_size=record.any_size)


def encode_bucket(bucket: Bucket, plans: Sequence[SizePlan]) -> RungRecord:
    """It names its plan by position."""
    position = [plan.symbolic for plan in plans].index(bucket.symbolic)
    return RungRecord(ladder=position, sizes=bucket.sizes, padded=sorted(bucket.padded), rows=bucket.rows)


def decode_bucket(record: RungRecord, plan: SizePlan) -> Bucket:
    """The inverse of `encode_bucket`."""
    if plan.symbolic is None:
        raise ValueError("a bucket's plan has no graph")
    return Bucket(plan.symbolic, record.sizes, frozenset(record.padded), record.rows)
