"""What the command prints: results to stdout, and progress, warnings and errors to stderr."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import re
import sys
import traceback
import warnings
from dataclasses import asdict
from types import TracebackType
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table as RichTable
from rich.text import Text

from hal.errors import HalError, HalWarning, summarize

if TYPE_CHECKING:
    from hal.conformance import Result, SuiteReport
    from hal.contract.records import Device, Table
    from hal.facade.reports import CheckReport, Report

_STATUS_STYLES = {"ready": "green", "simulated": "cyan", "compile-only": "cyan", "busy": "yellow"}
_INSTANT_STAGES = {"config", "discovery", "availability", "compile", "conformance"}
_BAR_WIDTH = 16
_PIPED_WIDTH = 160


class Terminal(logging.Handler):
    """Surrounds a command. An error inside it becomes a message and an exit code."""

    def __init__(self, as_json: bool, debug: bool) -> None:
        super().__init__()
        self._json = as_json
        self._debug = debug
        self._errors = _console(sys.stderr)
        self._results: list[Any] = []
        self._exit_code = 0
        self._stage = ""
        self._status = self._errors.status("") if self._errors.is_terminal else None
        self._context = contextlib.ExitStack()

    def __enter__(self) -> Terminal:
        log = logging.getLogger("hal")
        self._context.callback(log.setLevel, log.level)
        self._context.callback(log.removeHandler, self)
        log.setLevel(logging.DEBUG)
        log.addHandler(self)
        log.propagate = False
        self._context.enter_context(warnings.catch_warnings())
        warnings.showwarning = self._show_warning
        self._context.enter_context(_stdout_to_stderr())
        if self._status is not None:
            self._context.enter_context(self._status)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._context.close()
        if isinstance(error, KeyboardInterrupt):
            self._say("interrupted", "red")
            sys.exit(130)
        if error is not None:
            self._fail(error)
        output = _console(sys.stdout)
        for result in self._results:
            if isinstance(result, str):
                print(result)
            else:
                output.print(result)
        if self._exit_code:
            sys.exit(self._exit_code)

    def emit(self, record: logging.LogRecord) -> None:
        """Show a stage as progress, and the rest of hal's log as asked."""
        message = record.getMessage()
        if record.name != "hal.stage":
            if self._debug or record.levelno >= logging.WARNING:
                self._say(self.format(record), "dim")
        elif message not in (self._stage, *_INSTANT_STAGES):
            self._stage = message
            if self._status is None:
                self._say(f"hal: {message}", "dim")
            else:
                self._status.update(Text(message))

    def show_devices(self, devices: Sequence[Device]) -> None:
        """The result of `hal devices`."""
        table = _table(["backend", "device", "status", "details"])
        for device in devices:
            details = [device.description, device.reason, device.help and f"help: {device.help}"]
            status = _text(device.status, _STATUS_STYLES.get(device.status, "red"))
            table.add_row(
                _text(device.backend),
                _text(device.name),
                status,
                _text("\n".join(map(str, filter(None, details)))),
            )
        self._results.append(_dump([asdict(device) for device in devices]) if self._json else table)

    def show_compiled(self, report: Report, ir: str | None) -> None:
        """The result of `hal compile`. If there is IR to print, it has stdout to itself."""
        if self._json:
            self._results.append(_dump({**report.to_dict(), **({} if ir is None else {"ir": ir})}))
        elif ir is None:
            self._results.append(_text(str(report)).plain)
        else:
            self._say(str(report))
            self._results.append(ir)

    def show_check(self, report: CheckReport) -> None:
        """The result of `hal check`."""
        self._exit_code = report.problems[0].exit_code if report.problems else 0
        if self._json:
            first = {"error": report.problems[0].to_dict()} if report.problems else {}
            self._results.append(_dump({**report.to_dict(), **first}))
        else:
            self._results += [*map(_facts, report.tables), _text(str(report)).plain]

    @contextlib.contextmanager
    def counting(self, total: int) -> Iterator[Callable[[Result], None]]:
        """A progress bar over conformance cases; or, where stderr is no terminal, a line for each."""
        if self._status is None:
            done = itertools.count(1)
            yield lambda result: self._say(f"[{next(done)}/{total}] {result.name}: {result.outcome}")
            return
        self._status.stop()
        with Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=self._errors, transient=True
        ) as bar:
            task = bar.add_task("conformance", total=total)
            yield lambda result: bar.advance(task)

    def show_conformance(self, report: SuiteReport) -> None:
        """The result of `hal conformance`: every case that did not simply pass, then the counts."""
        self._exit_code = 0 if report.ok else 1
        if self._json:
            self._results.append(_dump(report.to_dict()))
            return
        table = _table(["case", "outcome", "details"])
        for result in report.results:
            if result.problem or result.outcome not in ("pass", "excluded"):
                known = result.known and f"known: {result.known}"
                details = [result.problem and f"FAILED: {result.problem}", known or result.detail, result.stderr[:1000]]
                outcome = _text(result.outcome, "red" if result.problem else "yellow")
                table.add_row(_text(result.name), outcome, _text("\n".join(filter(None, details))))
        counts = ", ".join(f"{count} {outcome}" for outcome, count in report.counts.items())
        self._results += [table] * bool(table.rows)
        self._results += [_text(f"FAILED: the known failure {pattern!r} names no case") for pattern in report.stale]
        self._results.append(f"{report.backend} on {report.device} {'conforms' if report.ok else 'fails'}: {counts}")

    def _fail(self, error: BaseException) -> None:
        if self._debug:
            self._say("".join(traceback.format_exception(type(error), error, error.__traceback__)))
        if not isinstance(error, HalError):
            error = HalError(summarize(error), code="internal", help="run again with --debug, and report the traceback")
        self._say(str(error), "red")
        self._results = [_dump({"error": error.to_dict()})] if self._json else []
        self._exit_code = error.exit_code

    def _show_warning(self, message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        self._say(str(message) if isinstance(message, HalWarning) else f"{category.__name__}: {message}", "yellow")

    def _say(self, message: str, style: str = "") -> None:
        """Print to stderr, with the first line in colour."""
        text = _text(message)
        text.stylize(style, 0, len(message.partition("\n")[0]))
        self._errors.print(text, soft_wrap=True)


def _console(stream: Any) -> Console:
    return Console(file=stream, highlight=False, width=None if stream.isatty() else _PIPED_WIDTH)


def _text(content: str, style: str = "") -> Text:
    """Users' text as text: no markup is read in it, and control characters are shown rather than obeyed."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", content), style)


def _table(columns: Sequence[str]) -> RichTable:
    table = RichTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, title_justify="left", caption_justify="left"
    )
    for column in columns:
        table.add_column(_text(column), overflow="fold")
    return table


def _facts(facts: Table) -> RichTable:
    def cell(value: str | int | float) -> Text:
        if not isinstance(value, float):
            return _text(f"{value:,}" if isinstance(value, int) else value)
        filled = round(min(value, 1.0) * _BAR_WIDTH)
        return Text(f"{'#' * filled}{'.' * (_BAR_WIDTH - filled)} {value:.0%}", "red" if value > 1 else "green")

    table = _table(facts.columns)
    table.title, table.caption = _text(facts.title, "bold"), _text(facts.caption)
    for row in facts.rows:
        table.add_row(*map(cell, row))
    return table


def _dump(data: Any) -> str:
    return json.dumps(data, indent=2, default=str)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Models, plugins and native libraries may print; stdout must hold the result alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
