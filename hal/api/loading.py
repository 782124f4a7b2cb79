"""Loading: from the bundle of an artifact or a pickle to a program."""

from __future__ import annotations

import logging
from typing import Any, Mapping

from hal.api.configuring import resolve_config
from hal.compiler.selection import select
from hal.compiler.targets.load_check import synthetic_call
from hal.config.schema import Config
from hal.errors import ArtifactError, HalWarning, UnavailableError
from hal.model.isolation import isolated
from hal.model.saved import SavedModel, requantizing_error
from hal.runtime.program import Program
from hal.runtime.training.by_backend import program_for
from hal.runtime.variants import Variants
from hal.stages import stage, timed
from hal.store.artifact import Artifact, unpickled
from hal.store.folder import reading
from hal.store.layouts import decode_call
from hal.store.manifest import Bundle, Manifest
from hal.store.placement import on_cpu

log = logging.getLogger("hal")

_NO_COMPILER = ("sdk-missing", "sdk-broken", "sdk-version")
_UNTRUSTED_MAY_SET = ("buckets", "dynamic", "precision", "quantize", "fallback")
"""These describe its graphs. The other fields say how far to trust them, and with which tools to run them."""


def program_from(
    bundle: Bundle, name: str, overrides: Mapping[str, Any], trust: bool, native: bool, plain: bool
) -> Program:
    """Variants whose native code fits are ready at once; the others are compiled at their first call."""
    manifest, untrusted = bundle.manifest, not (native or trust)
    if manifest.model.pickle is not None and not trust:
        raise ArtifactError(
            f"{name} holds a pickled model, which its backend needs, and loading a pickle can run any code",
            code="untrusted",
            help="pass trust=True (--trust) if you trust its source",
        )
    with timed() as times, stage("load"), isolated(), reading(name):
        model, optimizer = unpickled(bundle)
        artifact = Artifact(bundle if model is not None else on_cpu(bundle), plain)
        model = artifact.model(bundle) if model is None else model
    fields, made_for = _saved_fields(manifest, overrides, untrusted), manifest.config.get("backend")
    moved = untrusted and "backend" not in overrides and made_for != Config().backend
    saved = resolve_config(fields, {"source": name, "optimizer": optimizer, **({"fallback": True} if moved else {})})
    selection = select(resolve_config(saved, overrides)).checked()
    if selection.config.quantize != saved.quantize and isinstance(model, SavedModel):
        raise requantizing_error()
    selection.refuse_saved(model)
    with reading(name):
        program = program_for(selection, selection.read(model, manifest.model.state, manifest.model.mutating))

    def start(variants: Variants) -> None:
        if moved:
            message = f"the artifact was made for {made_for!r:.40}, and with native=False it runs on {Config().backend}"
            variants.notify([HalWarning(message, code="untrusted", help="name the backend that you want")])
        missing = _start(variants)
        if selection.config.target and missing is None:
            _compile_all(variants, artifact)
            return
        variants.misfit = _misfit(variants, saved, manifest) if native else "native=False is set"
        if variants.misfit is None:
            _restore(variants, artifact, name)
            variants.report.times = {**variants.report.times, **times}
        elif native:
            log.info("the artifact's native code does not fit, so it is rebuilt: %s", variants.misfit)
        if missing is not None and (variants.misfit or not variants.table.variants):
            missing.notes.append(f"the artifact has to be compiled here: {variants.misfit or 'it has no native code'}")
            raise missing

    program.change(start)
    return program


def _saved_fields(manifest: Manifest, overrides: Mapping[str, Any], untrusted: bool) -> dict[str, Any]:
    """The saved config's fields that still apply, on this machine and under these overrides."""
    fields = {key: value for key, value in manifest.config.items() if not untrusted or key in _UNTRUSTED_MAY_SET}
    had_target, backend = fields.pop("target", None), fields.get("backend")
    if overrides.get("target") or (had_target and overrides.get("backend", backend) != backend):
        fields.pop("device", None)
    made_for = manifest.config.get("backend")
    if str(overrides.get("backend", made_for)).lower() != made_for:  # Options and routes belong to one backend.
        fields = {key: value for key, value in fields.items() if key not in ("options", "route")}
    return fields


def _start(variants: Variants) -> UnavailableError | None:
    """Returns the error if only the compiler is missing, since native code may run without it."""
    try:
        variants.start()
    except UnavailableError as error:
        device = variants.selection.device
        if error.code not in _NO_COMPILER or device is None or device.status == "unavailable":
            raise
        return error
    return None


def _compile_all(variants: Variants, artifact: Artifact) -> None:
    """For a target: its code cannot be called here, so no first call would compile it."""
    variants.make_room(len(artifact.variants))
    for each in artifact.variants.values():
        call = decode_call(each.record, artifact.manifest.model.state).copied()
        with isolated():
            call = synthetic_call(variants.table.source, call)
        variants.provide_example(call)


def _restore(variants: Variants, artifact: Artifact, name: str) -> None:
    variants.adopt(artifact)
    for each in list(artifact.variants.values())[-variants.limit :]:
        with reading(name):
            call = decode_call(each.record, artifact.manifest.model.state)
            if variants.table.source.live and each.rung is None:  # Signatures once held more defaults.
                call = variants.table.source.binder.rebind(call, *call.copied().arguments())
        variants.restore(call, each)


def _misfit(variants: Variants, saved: Config, manifest: Manifest) -> str | None:
    """Why the native code is not for these tools, this hardware or this config."""
    selection = variants.selection
    with isolated():
        toolchain = selection.plugin.toolchain(selection.request(variants.table.source))
    now = {**toolchain.versions, "the target": toolchain.target}
    then = {**manifest.versions, "the target": manifest.target}
    if manifest.config.get("target") and selection.device:
        # The backend judges the hardware as it loads, and no other machine has the very same build of torch.
        now = {tool: now[tool] for tool in now.keys() & manifest.versions.keys() - {"torch"}}
        now["the device"], then["the device"] = selection.device.name.partition(":")[0], str(saved.device)
    changes = [f"{name} is {now[name]}, not {then.get(name)}" for name in now if now[name] != then.get(name)]
    settings = ("backend", "options", "precision", "quantize", "route", "target")
    changes += [f"{name} is changed" for name in settings if getattr(selection.config, name) != getattr(saved, name)]
    return "; ".join(changes) or None
