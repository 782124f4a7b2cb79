"""A variant from an artifact's native code, with no compilation."""

from __future__ import annotations

from dataclasses import asdict, replace

from hal.compiler.building import restore
from hal.compiler.job import job_for
from hal.compiler.selection import Selection
from hal.compiler.targets.load_check import verify_at_load
from hal.errors import ArtifactError, HalError, UnavailableError, summarize
from hal.frontend.calls import Call
from hal.frontend.isolation import isolated
from hal.frontend.source import Source
from hal.report import Report
from hal.runtime.residency import for_backend
from hal.runtime.variant import Variant
from hal.stages import stage, timed
from hal.store.artifact import SavedVariant
from hal.verify.trials import Verdict


def restore_variant(selection: Selection, source: Source, call: Call, saved: SavedVariant) -> Variant:
    """Raises `ArtifactError` if the native code does not load, and `VerificationError` if it fails its check."""
    plugin, captured = selection.plugin, saved.graph and (lambda: saved.graph)
    specialization = job_for(call).specialize(selection, call.copied(), saved.results, saved.bucket, captured=captured)
    with timed() as times, isolated():
        try:
            report = Report("", "", **saved.record.report)
            request = replace(specialization.request(source), route=report.route)
            executable = restore(plugin, for_backend(request, plugin.backend), saved.native, bool(report.fallback_ops))
        except UnavailableError:
            raise
        except Exception as error:
            raise ArtifactError(error.message if isinstance(error, HalError) else summarize(error)) from error
        variant = specialization.variant(executable, request)
        variant.report = replace(variant.report, **saved.record.report, times=times)
        variant.set_plan(saved.plan)
        if saved.check is not None:
            try:
                with stage("verify"):
                    verdict = Verdict.switched_off()
                    if selection.config.verify:
                        verdict = verify_at_load(selection, source, variant, saved.check)
            except BaseException:
                variant.retire()
                raise
            variant.report = replace(variant.report, **asdict(verdict))
    return variant
