"""What the command prints: results to stdout, and progress, warnings and errors to stderr."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import sys
import textwrap
import traceback
import warnings
from dataclasses import asdict
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from hal.cli import views
from hal.errors import HalError, HalWarning, summarize

if TYPE_CHECKING:
    from hal.api.checking import CheckReport
    from hal.bench.benchmark import Measurement
    from hal.cli.answering import Answer
    from hal.conformance import Result
    from hal.report import Report

_INSTANT_STAGES = {"cache", "save", "config", "discovery", "availability", "compile", "conformance", "inputs", "run"}
_PIPED_WIDTH = 160
_TEXT_WIDTH = 120


class Terminal(logging.Handler):
    """The context in which a command runs. An error becomes a message and an exit code."""

    def __init__(self, as_json: bool, debug: bool) -> None:
        super().__init__()
        self._json = as_json
        self._debug = debug
        self._errors = _console(sys.stderr)
        self._results: list[Any] = []
        self._exit_code = 0
        self._line_is_open = False
        self._shown: set[str] = set()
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
        self._stdout = self._context.enter_context(_stdout_to_stderr())
        if self._status is not None:
            self._context.enter_context(self._status)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._line_is_open:  # An answer was cut short.
            self.stream("\n")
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
            elif output.is_terminal:
                output.print(result)
            else:
                with output.capture() as table:
                    output.print(result)
                print("\n".join(line.rstrip() for line in table.get().splitlines()))
        if self._exit_code:
            sys.exit(self._exit_code)

    def emit(self, record: logging.LogRecord) -> None:
        """Show a stage as progress. Of the rest of hal's log, show warnings, or everything with --debug."""
        message = record.getMessage()
        if record.name != "hal.stage":
            if self._debug or record.levelno >= logging.WARNING:
                self._say(self.format(record), "dim")
        elif message not in _INSTANT_STAGES:
            line = f"{message} ({task})" if (task := getattr(record, "task", "")) else message
            if self._status is not None:
                self._status.update(Text(line))
            elif line not in self._shown:
                self._shown.add(line)
                self._say(f"hal: {line}", "dim")

    def show(self, data: Any, *lines: Any, exit_code: int = 0) -> None:
        """Set the command's result: `data` for --json, or else lines of text and tables."""
        escaped = [views.text(line).plain if isinstance(line, str) else line for line in lines]
        self._results, self._exit_code = [_dump(data)] if self._json else escaped, exit_code

    def show_compiled(self, report: Report, ir: str | None, written: Path | None = None) -> None:
        """The result of `hal compile`. If there is IR to print, it has stdout to itself."""
        if written is not None:
            size = sum(file.stat().st_size for file in (written.iterdir() if written.is_dir() else [written]))
            self._say(f"wrote {written} ({decimal(size)})")
        if ir is None or self._json:
            self.show({**report.to_dict(), **({} if ir is None else {"ir": ir})}, str(report))
        else:
            self._say(str(report))
            self._results = [ir]

    def show_check(self, report: CheckReport) -> None:
        """The result of `hal check`."""
        warned = [self._wrapped(str(warning)) for warning in report.warnings]
        lines = [*map(views.facts, report.tables), *map(str, report.problems), *warned, report.summary()]
        self._show_outcome(report.to_dict(), lines, report.problems[0] if report.problems else None)

    def show_bench(self, rows: Sequence[Measurement]) -> None:
        """The result of `hal bench`, which fails only if every backend does. One of the rows is eager's."""
        errors = [row.error for row in rows if row.error]
        error = errors[0] if errors and len(errors) == len(rows) - 1 else None
        lines = views.bench(rows, _console(sys.stdout).width)
        self._show_outcome({"results": [row.to_dict() for row in rows]}, lines, error)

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

    def stream(self, text: str) -> None:
        """Print a part of the result at once. With --json, nothing is printed until the end."""
        if not self._json:
            if self._status is not None:
                self._status.stop()
            self._stdout(views.text(text).plain)
            self._line_is_open = not text.endswith("\n") if text else self._line_is_open

    def show_answer(self, answer: Answer) -> None:
        """The end of `hal generate`."""
        self.stream("\n")
        self._say(str(answer))
        self.show(asdict(answer))

    def _show_outcome(self, data: dict[str, Any], lines: Sequence[Any], error: HalError | None) -> None:
        """With an error, the JSON has the key "error", and the command fails with the error's exit code."""
        data = {**data, "error": error.to_dict()} if error else data
        self.show(data, *lines, exit_code=error.exit_code if error else 0)

    def _fail(self, error: BaseException) -> None:
        if self._debug:
            self._say("".join(traceback.format_exception(type(error), error, error.__traceback__)))
        if not isinstance(error, HalError):
            error = HalError(summarize(error), code="internal", help="run again with --debug, and report the traceback")
        self._say(str(error), "red")
        self._show_outcome({}, [], error)

    def _show_warning(self, message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        text = str(message) if isinstance(message, HalWarning) else f"{category.__name__}: {message}"
        self._say(self._wrapped(text), "yellow")

    def _wrapped(self, message: str) -> str:
        """Wrap long lines, with an indent. Paths and names stay whole."""
        width = min(self._errors.width, _TEXT_WIDTH)
        wrapper = textwrap.TextWrapper(width, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False)
        return "\n".join(map(wrapper.fill, views.text(message).plain.splitlines()))

    def _say(self, message: str, style: str = "") -> None:
        """Print to stderr, with the first line in colour."""
        text = views.text(message)
        text.stylize(style, 0, len(message.partition("\n")[0]))
        self._errors.print(text, soft_wrap=True)


def _console(stream: Any) -> Console:
    return Console(
        file=stream, highlight=False, width=None if stream.isatty() or "COLUMNS" in os.environ else _PIPED_WIDTH
    )


def _dump(data: Any) -> str:
    return json.dumps(data, indent=2, default=str)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[Callable[[str], None]]:
    """Send what models and native libraries print to stderr. Yields a writer to the real stdout."""
    sys.stdout.flush()
    saved, stdout = os.dup(1), sys.stdout

    def write(text: str) -> None:
        os.dup2(saved, 1)
        try:
            print(text, end="", file=stdout, flush=True)
        finally:
            os.dup2(2, 1)

    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield write
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
