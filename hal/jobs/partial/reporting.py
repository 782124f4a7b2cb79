"""What ran where, in a call of a model that runs in parts."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from torch import nn

from hal.config.schema import Config
from hal.jobs.partial.copies import Copies
from hal.jobs.partial.parts import Parts, Trace
from hal.jobs.partial.verifying import verify
from hal.report import Report
from hal.stages import stage, timed
from hal.verify.verdict import Verdict

if TYPE_CHECKING:
    from hal.graph.arithmetic import Work

PYTHON = "Python code"
"""Stands in `fallback_ops` where no operator can be named."""


def measure(copies: Copies, parts: Parts, trace: Trace, config: Config, blank: Report) -> Report:
    """Run copies of the model in parts, verify the result, and count the work."""

    def in_parts(trace: Trace) -> Callable[..., Any]:
        return lambda model, args, kwargs: parts.run(model, args, kwargs, trace)

    with timed() as times, stage("parts"):
        whole = _count_eager(copies)
        result = copies.run(in_parts(trace))
        if not any(work.calls for work, _ in trace.work):
            verdict = Verdict(reason="nothing could be compiled")
        elif not config.verify:
            verdict = Verdict.switched_off()
        else:
            if copies.draws:  # Compiling and counting took some of the random numbers.
                result = copies.run(in_parts(Trace(trace.signature)))
            with stage("verify"):
                verdict = verify(result, copies, whole.dtypes if whole else set(), config)
    report = replace(blank, times=times, **asdict(verdict))
    _take_from_parts(report, trace)
    if whole is not None:
        report.fallback_ops, report.compiled_share, report.arithmetic_share = _shares(whole, trace)
    return report


def unmeasured(trace: Trace, blank: Report) -> Report:
    """For a call that copies cannot make again. No share is claimed."""
    report = replace(blank)
    if trace.compiled:
        report.reason = "this call cannot be made again, so only its parts were compared, and no share was measured"
    _take_from_parts(report, trace)
    return report


def _count_eager(copies: Copies) -> Work | None:
    from hal.graph.arithmetic import counting

    def counted(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Work:
        with counting() as work:
            model(*args, **kwargs)
        return work

    with suppress(Exception):  # The model cannot bear being watched, so no share is claimed.
        work: Work = copies.run(counted)
        return work
    return None


def _take_from_parts(report: Report, trace: Trace) -> None:
    reports = list(trace.compiled.values())
    for name in ("backend", "device", "route"):
        values = dict.fromkeys(filter(None, (getattr(each, name) for each in reports)))
        setattr(report, name, ", ".join(values) or getattr(report, name))
    report.cache_hit = bool(reports) and all(each.cache_hit for each in reports)
    report.rejected_routes = {route: why for each in reports for route, why in each.rejected_routes.items()}
    report.warnings = [*report.warnings, *{w.message: w for each in reports for w in each.warnings}.values()]
    report.fallback_reasons = [*report.fallback_reasons, *dict.fromkeys(trace.refused.values())]
    if report.verified:
        doubts = [each.second_input or each.reason for each in reports if each.second_input != "checked"]
        report.second_input = f"by part: {doubts[0] if doubts else 'checked'}"


def _shares(whole: Work, trace: Trace) -> tuple[list[str], float, float]:
    """What eager computes and no compiled part does has run in PyTorch; so has what the parts themselves left to it."""
    inside: Counter[str] = sum((work.calls for work, _ in trace.work), Counter())
    names = sorted(whole.calls - inside, key=lambda name: -whole.operations[name])
    names += [name for _, report in trace.work for name in report.fallback_ops]
    calls = sum(sum(work.calls.values()) * report.compiled_share for work, report in trace.work)
    operations = sum(sum(work.operations.values()) * report.arithmetic_share for work, report in trace.work)
    return (
        list(dict.fromkeys(names)) or [PYTHON],
        min(calls / max(sum(whole.calls.values()), 1), 1.0),
        min(operations / max(sum(whole.operations.values()), 1), 1.0),
    )
