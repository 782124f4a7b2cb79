"""The suite as a whole, for one backend and device; also as pytest cases."""

from __future__ import annotations

import atexit
import fnmatch
import queue
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from typing import Any, Callable, Sequence

from torch import nn

from hal.compiler.selection import select
from hal.config.schema import Config, first_of
from hal.conformance.case import Case
from hal.conformance.cases import all_cases
from hal.conformance.outcomes import Result, judge
from hal.conformance.worker import Worker
from hal.errors import ConfigError, HalError, suggest
from hal.frontend.source import Source
from hal.jobs.auto import AUTO

DEFAULT_TIMEOUT = 120.0


@dataclass
class SuiteReport:
    """Each case's result. `stale` lists known failures that name no case."""

    backend: str
    device: str
    results: list[Result]
    stale: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the backend conforms."""
        return not self.stale and not any(result.problem for result in self.results)

    @property
    def counts(self) -> dict[str, int]:
        """How many cases had each outcome."""
        return dict(Counter(result.outcome for result in self.results))

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data."""
        return {"ok": self.ok, "counts": self.counts, **asdict(self)}


class Suite:
    """Takes `Config` fields, such as `backend`, `device`, `options` and `route`. `timeout` is for each case.

    With dtypes in `wide`, it runs PyTorch's operator database; and with `gradients`, those operators' gradients.
    """

    def __init__(
        self, *, wide: Sequence[str] = (), gradients: bool = False, timeout: float = DEFAULT_TIMEOUT, **config: Any
    ) -> None:
        if str(config.get("backend")).lower() == AUTO:
            raise ConfigError("the suite tests one backend, not a choice of them", code="usage", help="name a backend")
        selection = select(Config(**config, timeout=timeout)).checked()
        request = selection.request(Source(nn.Identity()))
        errors = [finding for finding in selection.validate(request) if isinstance(finding, HalError)]
        if errors:
            raise first_of(errors)
        self._device = selection.assert_available(request).name
        selection.routes(request)
        self._backend = selection.plugin.backend.name
        self._known = selection.plugin.known_failures(request)
        self._new_worker = partial(Worker, {**config, "backend": self._backend, "timeout": timeout}, wide, gradients)
        self._worker: Worker | None = None
        self.cases = all_cases(wide, gradients)
        listed = [*all_cases(), *self.cases]
        self._stale = [p for p in self._known if not p.startswith("op_db/") and not _matching(listed, p)]

    def select(self, patterns: Sequence[str]) -> list[Case]:
        """The cases whose names hold any of these texts or wildcard patterns; all, if there are none."""
        chosen = set()
        for pattern in patterns or ["*"]:
            matches = _matching(self.cases, f"*{pattern}*")
            if not matches:
                hint = suggest(pattern, [case.name for case in self.cases])
                raise ConfigError(f"no case matches {pattern!r}", code="usage", help=hint[:300])
            chosen.update(matches)
        return [case for case in self.cases if case in chosen]

    def run(
        self, chosen: Sequence[Case] | None = None, jobs: int = 1, on_result: Callable[[Result], None] | None = None
    ) -> SuiteReport:
        """Run cases in `jobs` worker processes."""
        workers = [self._new_worker() for _ in range(jobs)]
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            idle.put(worker)
        stopping = threading.Event()

        def run_one(case: Case) -> Result:
            worker = idle.get()
            try:
                result = judge(worker.run(case.name, stopping), case, self._known)
            finally:
                idle.put(worker)
            if on_result is not None:
                on_result(result)
            return result

        pool = ThreadPoolExecutor(jobs)
        try:
            results = list(pool.map(run_one, self.cases if chosen is None else chosen))
        finally:
            stopping.set()
            for worker in workers:
                worker.kill()
            pool.shutdown()
            for worker in workers:
                worker.stop()
        return SuiteReport(self._backend, self._device, results, self._stale)

    def check(self, case: Case) -> None:
        """For a test: run one case in a worker that is kept for the next, and fail unless it is acceptable."""
        self._worker = self._worker or self._new_worker()
        result = judge(self._worker.run(case.name, threading.Event()), case, self._known)
        if result.problem or self._stale:
            problem = result.problem or f"known failures name no case: {self._stale}"
            raise AssertionError(f"{case.name}: {result.outcome}: {problem}\n{result.detail}\n{result.stderr}")

    def close(self) -> None:
        """End the worker that `check` kept."""
        if self._worker is not None:
            self._worker.stop()


def pytest_cases(**config: Any) -> Callable[[Case], None]:
    """A test for each case. In a test module, write `test_conformance = pytest_cases(backend="acme")`."""
    import pytest

    @lru_cache(maxsize=None)
    def suite() -> Suite:
        made = Suite(**config)
        atexit.register(made.close)
        return made

    @pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
    def test_conformance(case: Case) -> None:
        suite().check(case)

    return test_conformance


def _matching(among: Sequence[Case], pattern: str) -> list[Case]:
    return [case for case in among if fnmatch.fnmatchcase(case.name, pattern)]
