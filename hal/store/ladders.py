"""Ladders and rungs, to and from their records in a manifest."""

from __future__ import annotations

from typing import Any, Sequence

from hal.model.calls import Call
from hal.model.results import ResultSpec
from hal.model.sizes import Constraint, Domain, symbols_in
from hal.sizes.ladder import Ladder
from hal.sizes.rungs import Rung
from hal.sizes.symbolic import SymbolicGraph
from hal.store.manifest import LadderRecord, RungRecord, SizesRecord

_SHARED_FIELDS = ("example", "results", "extents", "exact", "rows")


def encode_sizes(symbolic: SymbolicGraph) -> SizesRecord:
    """All of a symbolic graph but its nodes, which have a file of their own."""
    return SizesRecord(**symbolic.domain._asdict(), **{name: getattr(symbolic, name) for name in _SHARED_FIELDS})


def decode_ladder(record: LadderRecord, example: Call, results: ResultSpec, graph: Any) -> Ladder:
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
    return Ladder(example, results, record.mode, symbolic, record.buckets, record.why, any_size=record.any_size)


def encode_rung(rung: Rung, ladders: Sequence[Ladder]) -> RungRecord:
    """It names its ladder by position."""
    position = [ladder.symbolic for ladder in ladders].index(rung.symbolic)
    return RungRecord(ladder=position, sizes=rung.sizes, padded=sorted(rung.padded), rows=rung.rows)


def decode_rung(record: RungRecord, ladder: Ladder) -> Rung:
    """The inverse of `encode_rung`."""
    if ladder.symbolic is None:
        raise ValueError("a rung's ladder has no graph")
    return Rung(ladder.symbolic, record.sizes, frozenset(record.padded), record.rows)
