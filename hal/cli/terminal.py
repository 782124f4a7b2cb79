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
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from hal.cli import views
from hal.errors import HalError, HalWarning, summarize

if TYPE_CHECKING:
    from hal.conformance import Result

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
        self.width = self._errors.width
        self.results: list[Any] = []
        self.exit_code = 0
        self.streamed = ""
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

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self.streamed and not self.streamed.endswith("\n"):  # An answer was cut short.
            self.stream("\n")
        self._context.close()
        if isinstance(error, KeyboardInterrupt):
            self.say("interrupted", "red")
            sys.exit(130)
        if error is not None:
            self._fail(error)
        output = _console(sys.stdout)
        for result in self.results:
            if isinstance(result, str):
                print(result)
            elif output.is_terminal:
                output.print(result)
            else:
                with output.capture() as table:
                    output.print(result)
                print("\n".join(line.rstrip() for line in table.get().splitlines()))
        if self.exit_code:
            sys.exit(self.exit_code)

    def emit(self, record: logging.LogRecord) -> None:
        """Show a stage as progress. Of the rest of hal's log, show warnings, or everything with --debug."""
        message = record.getMessage()
        if record.name != "hal.stage":
            if self._debug or record.levelno >= logging.WARNING:
                self.say(self.format(record), "dim")
        elif message not in _INSTANT_STAGES:
            line = f"{message} ({task})" if (task := getattr(record, "task", "")) else message
            if self._status is not None:
                self._status.update(Text(line))
            elif line not in self._shown:
                self._shown.add(line)
                self.say(f"hal: {line}", "dim")

    def show(self, data: Any, *lines: Any, error: HalError | None = None) -> None:
        """Set the command's result: `data` for --json, or else lines of text and tables.

        With an error, the JSON has the key "error", and the command fails with the error's exit code.
        """
        if error is not None:
            data, self.exit_code = {**data, "error": error.to_dict()}, error.exit_code
        if self._json:
            self.results = [json.dumps(data, indent=2, default=str)]
        else:
            self.results = [views.text(line).plain if isinstance(line, str) else line for line in lines]

    @contextlib.contextmanager
    def counting(self, total: int) -> Iterator[Callable[[Result], None]]:
        """A progress bar over conformance cases; or, where stderr is no terminal, a line for each."""
        if self._status is None:
            done = itertools.count(1)
            yield lambda result: self.say(f"[{next(done)}/{total}] {result.name}: {result.outcome}")
            return
        self._status.stop()
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=self._errors, transient=True) as bar:
            task = bar.add_task("conformance", total=total)
            yield lambda result: bar.advance(task)

    def stream(self, text: str) -> None:
        """Print a part of the result at once. With --json, nothing is printed until the end."""
        self.streamed += text
        if not self._json:
            if self._status is not None:
                self._status.stop()
            self._stdout(views.text(text).plain)

    def _fail(self, error: BaseException) -> None:
        if self._debug:
            self.say("".join(traceback.format_exception(type(error), error, error.__traceback__)))
        if not isinstance(error, HalError):
            error = HalError(summarize(error), code="internal", help="run again with --debug, and report the traceback")
        self.say(str(error), "red")
        self.show({}, error=error)

    def _show_warning(self, message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        text = str(message) if isinstance(message, HalWarning) else f"{category.__name__}: {message}"
        self.say(self.wrapped(text), "yellow")

    def wrapped(self, message: str) -> str:
        """Wrap long lines, with an indent. Paths and names stay whole."""
        width = min(self.width, _TEXT_WIDTH)
        wrapper = textwrap.TextWrapper(width, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False)
        return "\n".join(map(wrapper.fill, views.text(message).plain.splitlines()))

    def say(self, message: str, style: str = "") -> None:
        """Print to stderr, with the first line in colour."""
        text = views.text(message)
        text.stylize(style, 0, len(message.partition("\n")[0]))
        self._errors.print(text, soft_wrap=True)


def _console(stream: Any) -> Console:
    width = None if stream.isatty() or "COLUMNS" in os.environ else _PIPED_WIDTH
    return Console(file=stream, highlight=False, width=width)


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
