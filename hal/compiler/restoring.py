"""A variant from an artifact's native code, with no compilation."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict, replace

from hal.compiler.building import restore
from hal.compiler.selection import Selection
from hal.compiler.targets.load_check import verify_at_load
from hal.errors import ArtifactError, HalError, UnavailableError, summarize
from hal.frontend.calls import Call
from hal.frontend.isolation import isolated
from hal.frontend.source import Source
from hal.report import Report
from hal.runtime.variant import Variant
from hal.stages import stage, timed
from hal.store.artifact import SavedVariant
from hal.verify.verdict import Verdict


def restore_variant(selection: Selection, source: Source, call: Call, saved: SavedVariant) -> Variant:
    """Raises `ArtifactError` if its native code does not load, and `VerificationError` if that fails its check."""
    call = call.copied()
    with timed() as times, isolated():
        try:
            graph = saved.graph and (lambda: saved.graph)
            request = selection.request(source, call, saved.results, graph, bucket=saved.bucket)
            report = Report("", "", **saved.record.report)
            request = replace(request, route=report.route)
            executable = restore(selection.plugin, request, saved.native, in_pieces=bool(report.fallback_ops))
        except UnavailableError:
            raise
        except Exception as error:
            raise ArtifactError(error.message if isinstance(error, HalError) else summarize(error)) from error
        variant = Variant(selection, call, saved.results, executable, request, saved.bucket)
        variant.report = replace(variant.report, **saved.record.report, times=times)
        variant.set_plan(saved.plan)
        if saved.check is not None:
            verdict = Verdict.switched_off()
            with stage("verify"), ExitStack() as undo:
                undo.callback(variant.retire)
                if selection.config.verify:
                    verdict = verify_at_load(selection, source, variant, saved.check)
                undo.pop_all()
            variant.report = replace(variant.report, **asdict(verdict))
    return variant
