"""A `Worker`'s process: it reads a job and then case names from stdin, and answers each on its original stdout."""

from __future__ import annotations

import _thread
import faulthandler
import gc
import json
import os
import queue
import sys
from dataclasses import asdict


def main() -> None:
    """Serve until stdin closes."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    faulthandler.enable()
    gc.set_threshold(50_000)  # Tracing makes so many objects that the usual rate would take a tenth of the time.
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    _thread.start_new_thread(_read, (lines,))  # Unknown to `threading`, so that cases see only one thread.

    from hal.conformance.cases import all_cases
    from hal.conformance.outcomes import run_case

    job = json.loads(lines.get())
    by_name = {case.name: case for case in all_cases(*job["cases"])}
    print(json.dumps({}), file=answers)
    while True:
        result = run_case(by_name[json.loads(lines.get())], job["config"])
        print(json.dumps(asdict(result)), file=answers)


def _read(lines: queue.SimpleQueue[str]) -> None:
    """Queue the parent's lines. This has its own thread, so that the worker ends with its parent even in a hang."""
    # Not sys.stdin, whose lock a forked child would find held.
    for line in os.fdopen(os.dup(sys.stdin.fileno())):
        lines.put(line)
    os._exit(0)


if __name__ == "__main__":
    main()
