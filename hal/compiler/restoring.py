"""A variant from an artifact's native code, with no compilation."""

from __future__ import annotations

import logging
from dataclasses import replace

from hal.compiler.building import restore
from hal.compiler.report import Report
from hal.compiler.selection import Selection
from hal.compiler.variant import Variant
from hal.errors import HalError, UnavailableError, summarize
from hal.model.calls import Call
from hal.model.isolation import isolated
from hal.model.source import Source
from hal.stages import timed
from hal.store.artifact import SavedVariant

log = logging.getLogger("hal")


def restore_variant(selection: Selection, source: Source, call: Call, saved: SavedVariant) -> Variant | None:
    """None if it has no native code, or that does not load."""
    if not saved.native:
        return None
    call = call.copied()
    try:
        with timed() as times, isolated():
            graph = saved.graph and (lambda: saved.graph)
            request = selection.request(source, call, saved.results, graph, rung=saved.rung)
            report = Report("", "", **saved.record.report)
            request = replace(request, route=report.route)
            executable = restore(selection.plugin, request, saved.native, in_pieces=bool(report.fallback_ops))
    except UnavailableError:
        raise
    except Exception as error:
        reason = error.message if isinstance(error, HalError) else summarize(error)
        log.warning("the artifact's native code does not load, so it is rebuilt: %s", reason)
        return None
    variant = Variant(selection, call, saved.results, executable, request, saved.rung)
    variant.ladder = saved.ladder
    variant.report = replace(variant.report, **saved.record.report, times=times)
    return variant
