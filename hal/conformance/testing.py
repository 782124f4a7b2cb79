"""The suite as pytest cases."""

from __future__ import annotations

import atexit
import functools
from typing import Any, Callable

from hal.conformance.case import Case
from hal.conformance.cases import all_cases
from hal.conformance.suite import Suite


def pytest_cases(**config: Any) -> Callable[[Case], None]:
    """A test for each case. In a test module, write `test_conformance = pytest_cases(backend="acme")`."""
    import pytest

    @functools.lru_cache(maxsize=None)
    def suite() -> Suite:
        made = Suite(**config)
        atexit.register(made.close)
        return made

    @pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
    def test_conformance(case: Case) -> None:
        suite().check(case)

    return test_conformance
