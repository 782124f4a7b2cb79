"""The suite on the bundled backends. `.ci/run conformance` runs all of it on every mhlo route too."""

import sys

import pytest

from hal.conformance import Suite, pytest_cases

test_torch = pytest_cases(backend="torch", device="cpu")
test_ipu_emulator = pytest_cases(backend="ipu", device="emulator")

if sys.version_info >= (3, 11):

    @pytest.mark.slow
    def test_mhlo():
        """In one run, since a worker takes as long to start as ten cases do."""
        suite = Suite(backend="mhlo")
        report = suite.run(suite.select(["call/", "op/signs/", "op/errors/", "op/index/negative"]))
        assert [(result.name, result.detail) for result in report.results if result.outcome != "pass"] == []
