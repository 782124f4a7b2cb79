"""`hal.check`: a dry run that lists every problem."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable

from torch import nn

from hal.config.schema import Config
from hal.contract.records import Finding
from hal.errors import HalError, HalWarning, UnsupportedOperatorError
from hal.facade.auto import AUTO, candidates, check_auto
from hal.facade.compiled import source_model
from hal.facade.concurrency import compiling
from hal.facade.configuring import ConfigLike, every_error, resolve_config
from hal.facade.program import Program
from hal.facade.reports import CheckReport
from hal.facade.routes import routes_of
from hal.facade.target import resolve_target
from hal.model.isolation import isolated


def check(model: nn.Module, config: ConfigLike = None, **overrides: Any) -> CheckReport:
    """Check a config against a model without compiling. It needs neither the SDK nor the device."""
    report = CheckReport()
    try:
        resolved = resolve_config(config, overrides)
        if resolved.backend == AUTO:
            return _check_candidates(source_model(model), resolved)
        target = resolve_target(resolved)
        report.backend = target.plugin.backend.name
        report.device = target.device.name if target.device else None
        _record(report, target.problems)
        if target.options is not None:
            program = Program(source_model(model), target)
            with compiling(program.backend), isolated():
                _check_program(program, report)
    except HalError as error:
        _record(report, every_error(error) if report.backend is None else [error])
    for problem in report.problems:
        problem.backend = problem.backend or report.backend
    return report


def _check_candidates(model: nn.Module, config: Config) -> CheckReport:
    """The problems of one backend are only warnings, so long as another has none."""
    check_auto(config)
    targets, absent = candidates(model, config)
    configs = {target.config.backend: target.config for target in targets}
    reports = [check(model, own, inputs=config.inputs, route=config.route) for own in configs.values()]
    report = CheckReport(AUTO, available=any(own.ok and own.available for own in reports))
    for own in reports:
        losses = [HalWarning(f"{own.backend} cannot take it: {p.message}", code=p.code) for p in own.problems]
        _record(report, [*(losses if report.available else own.problems), *own.warnings])
    _record(report, [HalWarning(f"{loser.name} is left out: {loser.reason}", code="no-device") for loser in absent])
    return report


def _check_program(program: Program, report: CheckReport) -> None:
    target = program.target
    _record(report, program.findings())
    if not target.problems:
        try:
            target.assert_available(program.bare_request)
            report.available = True
        except HalError as error:
            _record(report, [HalWarning(f"it cannot run here: {error.message}", code=error.code, help=error.help)])
    if target.config.inputs is None:
        return
    _, trial = program.try_padded(*program.padded(*program.examples()))
    request = trial.request()
    _record(report, [*program.warnings_from(trial), *target.validate(request)])
    if report.available:
        try:
            target.plugin.dry_run(replace(request, route=routes_of(target, request)[0]))
        except UnsupportedOperatorError as error:
            if not target.config.fallback:
                raise
            _record(
                report, [HalWarning(f"{operator} will run in PyTorch", code="fallback") for operator in error.operators]
            )


def _record(report: CheckReport, findings: Iterable[Finding]) -> None:
    """Validation runs without the inputs and then with them, so findings repeat."""
    for finding in findings:
        if isinstance(finding, HalError):
            if all(known.message != finding.message for known in report.problems):
                report.problems.append(finding)
        elif isinstance(finding, HalWarning):
            if all(known.message != finding.message for known in report.warnings):
                report.warnings.append(finding)
        else:
            report.tables = [*(table for table in report.tables if table.title != finding.title), finding]
