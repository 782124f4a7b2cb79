import sys

import pytest

from hal.conformance.case import Subject
from hal.conformance.guarantees import CASES

BACKENDS = [("torch", "cpu"), ("ipu", "emulator")] + [("mhlo", "cpu")] * (sys.version_info >= (3, 11))


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_guarantee(case, backend, device):
    case.run(Subject({"backend": backend, "device": device}))
