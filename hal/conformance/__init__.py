"""The conformance suite: does a backend give eager PyTorch's answers?"""

from hal.conformance.outcomes import Result
from hal.conformance.suite import Suite, SuiteReport, pytest_cases

__all__ = ["Result", "Suite", "SuiteReport", "pytest_cases"]
