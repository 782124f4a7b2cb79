"""Silencing one thread's warnings and log records. Python's own tools silence every thread."""

from __future__ import annotations

import logging
import warnings
from contextlib import ExitStack, contextmanager, suppress
from threading import get_ident
from typing import Any, Iterator


@contextmanager
def ignoring_warnings() -> Iterator[None]:
    """Ignore the warnings that this thread gives."""
    threads = {get_ident()}

    class MatchesThread(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return get_ident() in threads

    category: Any = MatchesThread("AnyWarningOfOneThread", (Warning,), {})
    warnings.filterwarnings("ignore", category=category)
    try:
        yield
    finally:
        threads.clear()  # Another thread's `catch_warnings` may have saved the filter, and bring it back.
        filters: Any = warnings.filters
        with suppress(ValueError):
            filters.remove(("ignore", None, category, None, 0))


@contextmanager
def ignoring_logs(prefixes: tuple[str, ...]) -> Iterator[None]:
    """Drop the records that this thread logs to the loggers whose names start with one of the prefixes."""
    thread = get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return get_ident() != thread

    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(prefixes)]
    with ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_from_other_thread)
            stack.callback(logger.removeFilter, is_from_other_thread)
        yield
