"""Loading: from the bundle of an artifact or a pickle to a program."""

from __future__ import annotations

import logging
from typing import Any, Mapping

from hal.api.configuring import resolve_config
from hal.compiler.selection import select
from hal.compiler.targets.load_check import synthetic_call
from hal.config.schema import Config
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import ArtifactError, HalWarning, UnavailableError
from hal.frontend.isolation import isolated
from hal.frontend.saved import SavedModel, requantizing_error
from hal.jobs.train.router import new_dispatcher
from hal.jobs.train.setup import refuse_artifact
from hal.registry.loading import registry
from hal.stages import stage, timed
from hal.store.artifact import Artifact, Trust, on_cpu, unpickled
from hal.store.encoding import decode_call
from hal.store.folder import reading
from hal.store.manifest import Bundle, Manifest
from hal.store.screening import NOT_OWN, PASS_TRUST, allows_option, allows_setting, screened

log = logging.getLogger("hal")

_NO_COMPILER = ("sdk-missing", "sdk-broken", "sdk-version")
_PLAIN_MAY_SET = ("buckets", "dynamic", "precision", "quantize", "fallback")
"""These describe its graphs. The other fields say how far to trust them, and with which tools to run them."""


def trust_for(bundle: Bundle, name: str, trust: bool, native: bool) -> Trust:
    """What `hal.load` allows an artifact, given these arguments."""
    if bundle.manifest.model.pickle is not None and not trust:
        raise ArtifactError(
            f"{name} holds a pickled model, which its backend needs, and loading a pickle can run any code",
            code="untrusted",
            help=PASS_TRUST,
        )
    is_own = bundle.signed and not bundle.manifest.foreign
    return Trust(
        native=native and (trust or bundle.signed), screened=not (trust or is_own), plain=not (trust or native)
    )


def program_from(bundle: Bundle, name: str, overrides: Mapping[str, Any], trust: Trust) -> Dispatcher:
    """Variants whose native code is trusted and fits are ready at once; the others are compiled at their first call."""
    with timed() as times, stage("load"), isolated(), reading(name):
        bundle = screened(bundle) if trust.screened else bundle
        model, optimizer = unpickled(bundle)
        artifact = Artifact(bundle if model is not None else on_cpu(bundle), trust)
        model = artifact.model(bundle) if model is None else model
    manifest = bundle.manifest
    fields, warnings = _trusted_fields(manifest, _saved_fields(manifest, overrides), overrides, trust)
    saved = resolve_config(fields, {"source": name, "optimizer": optimizer})
    selection = select(resolve_config(saved, overrides)).checked()
    if selection.config.quantize != saved.quantize and isinstance(model, SavedModel):
        raise requantizing_error()
    if selection.config.training or selection.config.gradients:
        refuse_artifact(model)
    with reading(name):
        program = new_dispatcher(selection, model, state=manifest.model.state, mutating=manifest.model.mutating)
    is_foreign = trust.screened and not (trust.native or trust.plain)
    is_withheld = is_foreign and any(record.native for record in manifest.variants)
    is_declined = not (trust.native or is_foreign)  # The caller passed native=False.

    def start(variants: Variants) -> None:
        variants.notify(warnings)
        missing = _start(variants)
        if selection.config.target and missing is None:
            _compile_all(variants, artifact)
            return
        misfit = "native=False is set" if is_declined else _misfit(variants, saved, manifest)
        variants.misfit = misfit or (f"it is {NOT_OWN}" if is_withheld else None)
        if variants.misfit is None:
            _restore(variants, artifact, name)
            variants.report.times = {**variants.report.times, **times}
        elif misfit and not is_declined:
            log.info("the artifact's native code does not fit, so it is rebuilt: %s", misfit)
        if missing is not None and (variants.misfit or not variants.table.variants):
            missing.notes.append(f"the artifact has to be compiled here: {variants.misfit or 'it has no native code'}")
            if is_withheld and not misfit:
                missing.help = f"to run its native code, {PASS_TRUST}; or {missing.help}"
            raise missing
        if is_withheld:
            variants.notify([_withheld_warning(name, misfit)])

    program.change(start)
    return program


def _withheld_warning(name: str, misfit: str | None) -> HalWarning:
    message = f"{name} is {NOT_OWN}, so its native code is not run, and its graphs are compiled instead"
    once = "precompile it and save it again, to compile only once"
    return HalWarning(message, code="untrusted", help=once if misfit else f"{PASS_TRUST}; or {once}")


def _saved_fields(manifest: Manifest, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The saved config's fields that still apply, on this machine and under these overrides."""
    fields = dict(manifest.config)
    had_target, backend = fields.pop("target", None), fields.get("backend")
    if overrides.get("target") or (had_target and overrides.get("backend", backend) != backend):
        fields.pop("device", None)
    if str(overrides.get("backend", backend)).lower() != backend:  # Options and routes belong to one backend.
        fields = {key: value for key, value in fields.items() if key not in ("options", "route")}
    return fields


def _trusted_fields(
    manifest: Manifest, fields: dict[str, Any], overrides: Mapping[str, Any], trust: Trust
) -> tuple[dict[str, Any], list[HalWarning]]:
    """The saved config fields that the artifact is trusted to set, and warnings about the others."""
    if trust.plain:
        kept, made_for = {key: fields[key] for key in _PLAIN_MAY_SET if key in fields}, manifest.config.get("backend")
        if "backend" in overrides or made_for == Config().backend:
            return kept, []
        message = f"the artifact was made for {made_for!r:.40}, and with native=False it runs on {Config().backend}"
        moved = HalWarning(message, code="untrusted", help="name the backend that you want")
        return {**kept, "fallback": True}, [moved]
    if not trust.screened:
        return fields, []
    kept = {key: value for key, value in fields.items() if allows_setting(key, value)}
    ignored, config = fields.keys() - kept.keys() - overrides.keys(), Config(**kept)
    if config.options:
        schema = registry().find(config.backend).backend.options
        kept["options"] = {key: value for key, value in config.options.items() if allows_option(schema, key, value)}
        ignored |= config.options.keys() - kept["options"].keys() - Config(**overrides).options.keys()
    message = f"the artifact is {NOT_OWN}, so these of its settings are ignored: {', '.join(sorted(ignored))}"
    warning = HalWarning(message, code="untrusted", help=f"set them yourself, or {PASS_TRUST}")
    return kept, [warning] if ignored else []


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
    """Compile every program for a target, whose code is never called here, so that no first call would."""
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
            if variants.table.source.live and each.bucket is None:  # Signatures once held more defaults.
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
