"""Silencing one thread's warnings and log records. Python's own tools silence every thread."""

from __future__ import annotations

import logging
import warnings
from contextlib import contextmanager, suppress
from threading import get_ident
from typing import Any, Iterator


@contextmanager
def silenced(logger_prefixes: tuple[str, ...]) -> Iterator[None]:
    """Drop this thread's warnings, and its records for the loggers whose names start with one of the prefixes."""
    threads = {get_ident()}

    class MatchesThread(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return get_ident() in threads

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return get_ident() not in threads

    category: Any = MatchesThread("AnyWarningOfOneThread", (Warning,), {})
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(logger_prefixes)]
    try:
        warnings.filterwarnings("ignore", category=category)
        for name in names:
            logging.getLogger(name).addFilter(is_from_other_thread)
        yield
    finally:
        threads.clear()  # Another thread's `catch_warnings` may have saved the filter, and bring it back.
        for name in names:
            logging.getLogger(name).removeFilter(is_from_other_thread)
        with suppress(ValueError):
            warnings.filters.remove(("ignore", None, category, None, 0))  # type: ignore[attr-defined]
