"""Leaving out of an artifact what running does not need: the model's source, local paths and unread tensors."""

from __future__ import annotations

import re
from typing import Any, Iterator

import torch

from hal.frontend.library import model_library
from hal.store.manifest import Bundle, LadderRecord, VariantRecord, add_file

_LOCATION = re.compile(r":\d+(: |$)|\.py\b|[/\\]\w+[/\\]")
_NO_SYMBOLIC_GRAPH = "the model did not compile for sizes that vary"


def stripped(bundle: Bundle) -> Bundle:
    """The same programs, with the same results. Errors then name a module, but no line of its source."""
    bundle = model_library().stripped(_without_sources(bundle))
    # A pickled model refers to all of its tensors, and may read any of them for a new signature.
    return bundle if bundle.manifest.model.pickle else _without_unread_tensors(bundle)


def _without_sources(bundle: Bundle) -> Bundle:
    manifest = bundle.manifest
    graph_files = manifest.graph_files()
    files = {name: content for name, content in bundle.files.items() if name not in graph_files}
    graphs: dict[str | None, str | None] = {None: None}
    for name in graph_files:
        from hal.graph.stored.serializing import without_sources

        graphs[name] = add_file(files, "program.graph", without_sources(bundle.files[name]))

    def record_without_sources(record: VariantRecord) -> VariantRecord:
        report = {name: value for name, value in record.report.items() if name != "dynamic"}  # Loading remakes it.
        plan = _plan_fields(record) if isinstance(record, LadderRecord) else {}
        return record.model_copy(update={"graph": graphs[record.graph], "report": report, **plan})

    changes = {
        "variants": list(map(record_without_sources, manifest.variants)),
        "ladders": list(map(record_without_sources, manifest.ladders)),
    }
    return bundle._replace(manifest=manifest.model_copy(update=changes), files=files)


def _plan_fields(record: LadderRecord) -> dict[str, Any]:
    """A size plan explains each limit on a size, often by a line of the model's source. Drop those explanations."""

    def words(text: str, otherwise: str = "") -> str:
        return otherwise if _LOCATION.search(text) else text

    sizes = record.sizes and record.sizes.model_copy(
        update={
            "constraints": tuple((text, words(place)) for text, place in record.sizes.constraints),
            "fixed": tuple((index, dim, words(place)) for index, dim, place in record.sizes.fixed),
            "exact": {symbol: operator.partition(", at ")[0] for symbol, operator in record.sizes.exact.items()},
        }
    )
    return {"sizes": sizes, "why": words(record.why, _NO_SYMBOLIC_GRAPH)}


def _without_unread_tensors(bundle: Bundle) -> Bundle:
    """Drop the tensors that no graph reads. State is part of each signature, so unread state is saved as zeros."""
    manifest, model = bundle.manifest, bundle.manifest.model
    records = [record for record in (*manifest.variants, *manifest.ladders) if record.graph]
    read = {name for record in records for name in _tensors_read(record, bundle)}
    needed = {own.key for name, own in model.tensors.items() if name in read or own.kind != "attribute"}
    needed |= {constant.key for record in records for constant in record.constants}
    checks = [record.check for record in records if record.check]
    needed |= {own.key for check in checks for own in (*check.inputs, *check.results, *check.others)}
    tensors = {
        model.tensors[name].key: torch.zeros_like(bundle.tensors[model.tensors[name].key]) for name in model.state
    }
    tensors.update({key: tensor for key, tensor in bundle.tensors.items() if key in needed})
    model = model.model_copy(update={"tensors": {n: own for n, own in model.tensors.items() if own.key in tensors}})
    return bundle._replace(manifest=manifest.model_copy(update={"model": model}), tensors=tensors)


def _tensors_read(record: VariantRecord, bundle: Bundle) -> Iterator[str]:
    """The names of the model's tensors on whose values one program's results depend."""
    from hal.graph.stored.restored import unread_inputs, weight_names

    text, state, layout = bundle.files[str(record.graph)], bundle.manifest.model.state, record.layout
    yield from weight_names(text)
    unread = unread_inputs(text) if state else set()
    for from_end, name in enumerate(reversed(state), 1):
        place = layout.positions[-from_end]
        # An input that is returned as it is, or moved to another attribute, never enters the graph.
        is_passed_on = layout.sources.count(place) > (layout.sources[-from_end] == place)
        if place not in unread or is_passed_on:
            yield name
