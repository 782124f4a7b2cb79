"""The suite on the bundled backends. `.ci/run conformance` runs all of it on every mhlo route too."""

import sys

import pytest

from hal.conformance import Suite, pytest_cases

test_torch = pytest_cases(backend="torch", device="cpu")
test_ipu_emulator = pytest_cases(backend="ipu", device="emulator")

if sys.version_info >= (3, 11):

    @pytest.mark.parametrize("part", ["call/", "op/signs/", "op/errors/", "op/index/negative"])
    def test_mhlo(part):
        suite = Suite(backend="mhlo")
        report = suite.run(suite.select([part]))
        assert [(result.name, result.detail) for result in report.results if result.outcome != "pass"] == []
