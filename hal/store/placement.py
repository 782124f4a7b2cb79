"""A saved model lies on the CPU, wherever the original was, so that its artifact loads on any machine."""

from __future__ import annotations

import re
from typing import Any

from hal.store.manifest import Bundle, VariantRecord

_DEVICE = re.compile(rb'"device": "(?!cpu"|meta")[\w:]+"')


def on_cpu(bundle: Bundle) -> Bundle:
    """With the CPU in the place of every torch device in its signatures and graphs."""
    manifest = bundle.manifest
    graphs = {record.graph for record in (*manifest.variants, *manifest.ladders)}
    files = {name: _DEVICE.sub(b'"device": "cpu"', bundle.files[name]) for name in graphs if name is not None}
    records = {"variants": [*map(_moved, manifest.variants)], "ladders": [*map(_moved, manifest.ladders)]}
    return bundle._replace(manifest=manifest.model_copy(update=records), files={**bundle.files, **files})


def _moved(record: VariantRecord) -> VariantRecord:
    def moved(types: Any) -> list[Any]:
        return [(*rest, "cpu") for *rest, _ in types]

    layout = record.layout.model_copy(
        update={"inputs": moved(record.layout.inputs), "results": moved(record.layout.results)}
    )
    signature = {**record.signature, "tensors": moved(record.signature["tensors"])}
    return record.model_copy(update={"layout": layout, "signature": signature})
