"""`hal.check`: a dry run that lists every problem."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field
from typing import Any, Collection, Iterable

from torch import nn

from hal.api.compiling import source_model
from hal.api.configuring import ConfigLike, salvage_config
from hal.compiler.pipeline import run_pipeline
from hal.compiler.selection import Selection, select
from hal.config.schema import Config
from hal.contract.records import Finding, Table
from hal.errors import ConfigError, HalError, HalWarning, UnsupportedOperatorError
from hal.frontend.context import current_context
from hal.frontend.examples import example_arguments
from hal.frontend.isolation import isolated
from hal.frontend.locking import compile_lock_for
from hal.frontend.source import unreadable
from hal.jobs.auto import AUTO, candidates, check_auto
from hal.jobs.partial.copies import run_copies
from hal.jobs.partial.refusals import as_refusal, explained
from hal.jobs.partial.router import check_parts, may_run_in_parts
from hal.jobs.train.router import new_dispatcher
from hal.jobs.train.setup import optimizer_for
from hal.runtime import forks
from hal.stages import interruptible


@dataclass
class CheckReport:
    """The result of a dry run. That this machine lacks the device is a warning, not a problem."""

    backend: str | None = None
    device: str | None = None
    available: bool = False
    problems: list[HalError] = field(default_factory=list)
    warnings: list[HalWarning] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def record(self, findings: Iterable[Finding]) -> None:
        """Add findings, each once: validation runs without the inputs and then with them, so they repeat."""
        for finding in findings:
            if isinstance(finding, Table):
                name = finding.title.partition(":")[0]
                self.tables = [*(table for table in self.tables if table.title.partition(":")[0] != name), finding]
            else:
                kept: list[Any] = self.problems if isinstance(finding, HalError) else self.warnings
                if all(known.message != finding.message for known in kept):
                    kept.append(finding)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data."""
        return {
            "ok": self.ok,
            "backend": self.backend,
            "device": self.device,
            "available": self.available,
            "problems": [problem.to_dict() for problem in self.problems],
            "warnings": [warning.to_dict() for warning in self.warnings],
            "tables": [asdict(table) for table in self.tables],
        }

    def summary(self) -> str:
        """One line."""
        problems, warnings = len(self.problems), len(self.warnings)
        found = f"{problems} problem{'s' * (problems > 1)} found" if problems else "ok: no problem found"
        return f"{found}, {warnings} warning{'s' * (warnings > 1)}" if warnings else found

    def __str__(self) -> str:
        return "\n".join([*map(str, self.problems), *map(str, self.warnings), self.summary()])


@interruptible()
def check(model: nn.Module, config: ConfigLike = None, **overrides: Any) -> CheckReport:
    """Check a config against a model without compiling. It needs neither the SDK nor the device."""
    resolved, mistakes = salvage_config(config, overrides)
    report = CheckReport() if resolved is None else _check(model, resolved)
    report.problems[:0] = mistakes
    return report


def _check(model: nn.Module, resolved: Config) -> CheckReport:
    report, selection = CheckReport(), None
    try:
        if resolved.backend == AUTO:
            return _check_candidates(source_model(model, resolved), resolved)
        selection = select(resolved)
        report.backend = selection.plugin.backend.name
        report.device = selection.device_name or None
        report.record(selection.problems)
        if selection.options is not None and not (resolved.training and resolved.gradients):  # Else the job is unknown.
            with compile_lock_for(model := source_model(model, resolved)):
                _check_selection(model, selection, report)
    except HalError as error:
        report.record([error])
    if selection is not None:
        for problem in report.problems:
            selection.annotate(problem)
    return report


def _check_selection(model: nn.Module, selection: Selection, report: CheckReport) -> None:
    forks.claim(selection.plugin.backend)
    config, refusal = selection.config, unreadable(model)
    if config.training and config.optimizer is not None and refusal is None:
        try:
            optimizer_for(model, config.optimizer)
        except ConfigError as error:  # The rest can be checked with another.
            report.record([error])
            selection.config = config.model_copy(update={"optimizer": "sgd"})
    variants = new_dispatcher(selection, nn.Identity() if refusal else model).variants
    source = variants.table.source

    def record(findings: Iterable[Finding]) -> None:
        report.record(finding for finding in findings if not _follows_from(selection.doubted, finding))

    try:
        if not selection.problems:
            with isolated():
                selection.assert_available(selection.request(source))
            report.available = True
    except ConfigError as error:
        report.record([error])
    except HalError as error:
        report.record([HalWarning(f"it cannot run here: {error.message}", code=error.code, help=error.help)])
    try:
        if refusal is None:
            run_pipeline(
                selection, source, None, record, "dry run" if report.available else "validate", derive=variants.derive
            )
    except HalError as error:
        if isinstance(error, UnsupportedOperatorError) and config.fallback:
            report.record(HalWarning(f"{use} will run in PyTorch", code="fallback") for use in error.operators)
        elif may_run_in_parts(model, config) and as_refusal(error):
            refusal = error
        else:
            raise
    if refusal is not None:
        check_parts(config, refusal)
        if config.inputs is not None:
            run_copies(model, *example_arguments(config.inputs, model, 1), current_context(), refusal)
        report.record([HalWarning(f"the model will run in parts: {explained(refusal)}", code="fallback")])


def _follows_from(doubted: Collection[str], finding: Finding) -> bool:
    """Whether the finding names an invalid option. Its default stood in for it, so the finding may be false."""
    text = finding.title if isinstance(finding, Table) else finding.message
    return not set(doubted).isdisjoint(re.findall(r"\w+", text))


def _check_candidates(model: nn.Module, config: Config) -> CheckReport:
    """The problems of one backend are only warnings, so long as another has none."""
    check_auto(config)
    selections, absent = candidates(nn.Identity() if unreadable(model) else model, config)
    configs = {selection.config.backend: selection.config for selection in selections}
    reports = [check(model, own, inputs=config.inputs, route=config.route) for own in configs.values()]
    report = CheckReport(AUTO, available=any(own.ok and own.available for own in reports))
    for own in reports:
        losses = [HalWarning(f"{own.backend} cannot take it: {p.message}", code=p.code) for p in own.problems]
        report.record([*(losses if report.available else own.problems), *own.warnings])
    report.record(HalWarning(f"{loser.name} is left out: {loser.reason}", code="no-device") for loser in absent)
    return report
