"""A bundle as a program."""

from __future__ import annotations

import logging
from typing import Any, Mapping

from hal.api.configuring import resolve_config
from hal.compiler.selection import Selection, select
from hal.config.schema import Config
from hal.errors import ArtifactError, HalWarning
from hal.model.isolation import isolated
from hal.model.saved import read_source
from hal.runtime.program import Program
from hal.runtime.variants import Variants
from hal.stages import stage, timed
from hal.store.artifact import Artifact
from hal.store.folder import reading
from hal.store.layouts import decode_call
from hal.store.manifest import Bundle, Manifest

log = logging.getLogger("hal")

_STRANGER_MAY_SET = ("buckets", "dynamic", "precision", "fallback")
"""These describe its graphs. The other fields say how far to trust them, and with which tools to run them."""


def program_from(
    bundle: Bundle, name: str, overrides: Mapping[str, Any], trust: bool, native: bool, plain: bool
) -> Program:
    """Variants whose native code fits are ready at once; the others are compiled at their first call."""
    manifest, stranger = bundle.manifest, not (native or trust)
    if manifest.model.pickle is not None and not trust:
        raise ArtifactError(
            f"{name} holds a pickled model, which its backend needs, and loading a pickle can run any code",
            code="untrusted",
            help="pass trust=True (--trust) if you trust its source",
        )
    with timed() as times, stage("load"), isolated(), reading(name):
        artifact = Artifact(bundle, plain)
        model, optimizer = artifact.model(bundle)
    fields = {key: value for key, value in manifest.config.items() if not stranger or key in _STRANGER_MAY_SET}
    made_for = manifest.config.get("backend")
    moved = stranger and "backend" not in overrides and made_for != Config().backend
    saved = resolve_config(fields, {"source": name, "optimizer": optimizer, **({"fallback": True} if moved else {})})
    selection = select(resolve_config(saved, overrides)).checked()
    with reading(name):
        config, record = selection.config, manifest.model
        program = Program(
            selection, read_source(model, config.training, config.optimizer, record.state, record.mutating)
        )

    def start(variants: Variants) -> None:
        if moved:
            message = f"the artifact was made for {made_for!r:.40}, and with native=False it runs on {config.backend}"
            variants.notify([HalWarning(message, code="untrusted", help="name the backend that you want")])
        variants.start()
        if native and _fits(variants, selection, saved, manifest):
            variants.adopt(artifact)
            for each in list(artifact.variants.values())[-variants.limit :]:
                with reading(name):
                    call = decode_call(each.record, record.state)
                    if variants.table.source.live and each.rung is None:  # Signatures once held more defaults.
                        call = variants.table.source.binder.rebind(call, *call.copied().arguments())
                if each.native:
                    variants.restore(call, each)
            variants.report.times = {**variants.report.times, **times}

    program.change(start)
    return program


def _fits(variants: Variants, selection: Selection, saved: Config, manifest: Manifest) -> bool:
    with isolated():
        toolchain = selection.plugin.toolchain(selection.request(variants.table.source))
    now = {**toolchain.versions, "the target": toolchain.target}
    then = {**manifest.versions, "the target": manifest.target}
    changes = [f"{name} is {now[name]}, not {then.get(name)}" for name in now if now[name] != then.get(name)]
    settings = ("backend", "options", "precision", "route")
    changes += [f"{name} is changed" for name in settings if getattr(selection.config, name) != getattr(saved, name)]
    if changes:
        log.info("the artifact's native code does not fit, so it is rebuilt: %s", "; ".join(changes))
    return not changes
