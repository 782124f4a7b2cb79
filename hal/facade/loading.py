"""A bundle as a program."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, Mapping

from torch import nn

from hal.config.schema import first_of
from hal.contract.executable import Executable
from hal.contract.records import Device
from hal.contract.request import Request
from hal.contract.stages import stage, timed
from hal.errors import ArtifactError, HalError, UnavailableError, summarize
from hal.facade.configuring import resolve_config
from hal.facade.program import Program
from hal.facade.reports import Report
from hal.facade.target import resolve_target
from hal.facade.trial import make_request
from hal.facade.variant import Variant
from hal.model.isolation import isolated
from hal.store.folder import reading
from hal.store.layouts import decode_layout
from hal.store.manifest import Bundle, VariantRecord
from hal.store.stored_model import StoredVariant, stored_model
from hal.store.weights import restore_tensor, restore_tensors, unpickle_model

log = logging.getLogger("hal")


def program_from(bundle: Bundle, source: str, trust: bool, native: bool, overrides: Mapping[str, Any]) -> Program:
    """Variants whose native code fits are ready at once; the others are compiled at their first call."""
    manifest = bundle.manifest
    if manifest.model.pickle is not None and not trust:
        raise ArtifactError(
            f"{source} holds a pickled model, which its backend needs, and loading a pickle can run any code",
            code="untrusted",
            help="pass trust=True (--trust) if you trust its source",
        )
    with timed() as times:
        with stage("load"), isolated(), reading(source):
            model, optimizer, variants = _contents(bundle)
        saved = resolve_config(manifest.config, {"source": source, "optimizer": optimizer})
        target = resolve_target(resolve_config(saved, overrides))
        if target.problems:
            raise first_of(target.problems)
        with reading(source):
            program = Program(model, target, manifest.model.state, manifest.model.mutating)
        program.start()
        with program.still():
            device = target.assert_available(program.bare_request)
            toolchain = target.plugin.toolchain(program.bare_request)
            now = {**toolchain.versions, "the target": toolchain.target}
            then = {**manifest.versions, "the target": manifest.target}
            changes = [f"{name} is {now[name]}, not {then.get(name)}" for name in now if now[name] != then.get(name)]
            settings = ("backend", "options", "precision", "route")
            changes += [
                f"{name} is changed" for name in settings if getattr(target.config, name) != getattr(saved, name)
            ]
            if changes:
                log.info("the artifact's native code does not fit, so it is rebuilt: %s", "; ".join(changes))
            for stored in variants if native and not changes else ():
                variant = _restore(program, stored, bundle, device)
                if variant is not None:
                    variant.report.times = times
                    program.adopt(stored.signature, variant)
    return program


def _contents(bundle: Bundle) -> tuple[nn.Module, Any, list[StoredVariant]]:
    record = bundle.manifest.model
    tensors = restore_tensors(record.tensors, bundle.tensors)
    model, optimizer = None, None
    if record.pickle is not None:
        try:
            model, optimizer = unpickle_model(bundle.files[record.pickle], tensors)
        except Exception as error:
            if not bundle.manifest.variants or any(variant.graph is None for variant in bundle.manifest.variants):
                raise ArtifactError(
                    f"the pickled model does not load: {summarize(error)}",
                    help="make the model's own modules importable here, as they were where it was saved",
                ) from error
            log.info("the pickled model does not load, so only its compiled signatures work: %s", summarize(error))
    variants = [
        StoredVariant(variant, decode_layout(variant.layout, tuple(record.state)), _graph(variant, bundle))
        for variant in bundle.manifest.variants
    ]
    return stored_model(record, tensors, variants) if model is None else model, optimizer, variants


def _graph(record: VariantRecord, bundle: Bundle) -> Any:
    if record.graph is None:
        return None
    from hal.graph.serializing import restore

    return restore(
        bundle.files[record.graph], [restore_tensor(constant, bundle.tensors) for constant in record.constants]
    )


def _restore(program: Program, stored: StoredVariant, bundle: Bundle, device: Device) -> Variant | None:
    target, record = program.target, stored.record
    if not record.native:
        return None
    try:
        report = Report(program.backend.name, device.name, precision=target.config.precision, **record.report)
        graph = stored.graph
        request = make_request(target, program.snapshot, stored.layout, None if graph is None else lambda: graph)
        request = replace(request, route=report.route)
        files = {name: bundle.files[file] for name, file in record.native.items()}
        variant = Variant(target, stored.layout, _load(program, request, files, report), request, device)
    except UnavailableError:
        raise
    except Exception as error:
        reason = error.message if isinstance(error, HalError) else summarize(error)
        log.warning("the artifact's native code does not load, so it is rebuilt: %s", reason)
        return None
    variant.report = report
    return variant


def _load(program: Program, request: Request, files: dict[str, bytes], report: Report) -> Executable:
    plugin = program.target.plugin
    if not report.fallback_ops:
        return plugin.load(request, files)
    from hal.graph.fallback import load_partitioned

    return load_partitioned(request, files, plugin.load)
