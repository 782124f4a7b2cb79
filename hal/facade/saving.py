"""A program as a bundle: for an artifact, or for a pickle."""

from __future__ import annotations

import json
import logging
from typing import Any

from hal.errors import ArtifactError, HalError, summarize
from hal.facade.program import Program
from hal.facade.variant import Variant
from hal.model.calls import Binder
from hal.store.layouts import encode_layout, signature_text
from hal.store.manifest import Bundle, Manifest, ModelRecord, VariantRecord, add_file
from hal.store.stored_model import StoredModel, parameter_records
from hal.store.weights import TensorTable, pickle_model

log = logging.getLogger("hal")

_NOT_SAVED = {"inputs", "optimizer", "source", "debug", "cache"}
_REPORTED = (
    *("route", "inputs", "verified", "reason", "max_abs_error", "max_scaled_error", "second_input"),
    *("fallback_ops", "compiled_share"),
)


def bundle_of(program: Program, with_model: bool) -> Bundle:
    """Every variant and the weights; and the pickled model, if the backend needs it or `with_model` asks for it."""
    with program.still() as variants:
        files: dict[str, bytes] = {}
        table, model = TensorTable(), program.model
        record = ModelRecord(
            name=type(model).__name__,
            parameters=parameter_records(Binder(model).signature),
            tensors=table.add_model(model),
            state=list(program.state),
            mutating=program.mutating,
        )
        pickled = _pickled(program) if with_model or program.backend.needs_model else None
        record.pickle = pickled and add_file(files, "model.pickle", pickled)  # type: ignore[assignment]
        if not variants and not pickled and not isinstance(model, StoredModel):
            raise ArtifactError("nothing is compiled yet", help="give the config inputs, or call the model, first")
        records = {}
        if isinstance(model, StoredModel):
            for signature, (saved, _, graph) in type(model).contents.variants.items():
                if signature not in map(signature_text, variants):
                    records[signature] = saved.model_copy(update={"native": {}, **_graph(graph, files, table)})
        for signature, variant in variants.items():
            try:
                records[signature_text(signature)] = _variant(program, signature, variant, bool(pickled), files, table)
            except ArtifactError as error:
                if not (with_model and pickled):
                    raise
                log.info("a variant is left out of the pickle, and will be compiled again: %s", error.message)
        toolchain = program.target.plugin.toolchain(program.bare_request)
        manifest = Manifest(
            config=_config(program),
            versions=dict(toolchain.versions),
            target=toolchain.target,
            model=record,
            variants=list(records.values()),
        )
        return Bundle(manifest, files, table.tensors)


def _pickled(program: Program) -> bytes | None:
    if isinstance(program.model, StoredModel):
        return None
    try:
        return pickle_model(program.model, program.optimizer)
    except Exception as error:
        if program.backend.needs_model or program.target.config.training:
            raise ArtifactError(
                f"the {program.backend.name} backend saves the model itself, which does not pickle: {summarize(error)}",
                help="remove from the model what cannot be pickled, such as locks and open files",
            ) from error
        log.info("the model does not pickle, so its copy takes only the compiled signatures: %s", summarize(error))
        return None


def _variant(
    program: Program, signature: Any, variant: Variant, pickled: bool, files: dict[str, bytes], table: TensorTable
) -> VariantRecord:
    if program.target.config.training and not pickled:
        raise ArtifactError("a training step cannot be saved on this backend", help="save the model's state_dict")
    native = program.target.plugin.save(variant.executable)
    needs_graph = not program.backend.needs_model and (bool(native) or not pickled)
    try:
        graph = variant.request(program.snapshot).graph() if needs_graph else None
    except HalError as error:
        error.notes.append("an artifact holds the model's graph")
        raise
    return VariantRecord(
        signature=json.loads(signature_text(signature)),
        layout=encode_layout(variant.layout),
        report={name: getattr(variant.report, name) for name in _REPORTED},
        native={name: add_file(files, name, content) for name, content in native.items()},
        **_graph(graph, files, table),
    )


def _graph(graph: Any, files: dict[str, bytes], table: TensorTable) -> dict[str, Any]:
    if graph is None:
        return {}
    stored = graph.stored
    constants = [table.add(f".{stored.fingerprint[:16]}.{i}", tensor) for i, tensor in enumerate(stored.constants)]
    return {"graph": add_file(files, "program.graph", stored.text), "constants": constants}


def _config(program: Program) -> dict[str, Any]:
    """A device that can only compile is not the one to load on."""
    target = program.target
    config = target.config.model_dump(exclude=_NOT_SAVED, exclude_defaults=True)
    real = target.device is not None and target.device.status != "compile-only"
    config.update(backend=program.backend.name, device=target.device.name if target.device and real else None)
    assert target.options is not None
    return {**config, "options": target.options.model_dump(mode="json", exclude_unset=True)}
