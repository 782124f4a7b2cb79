import sys

import pytest

from hal.conformance.case import Subject
from hal.conformance.guarantees import CASES

BACKENDS = ["torch"] + (["mhlo"] if sys.version_info >= (3, 11) else [])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_guarantee(case, backend):
    case.run(Subject({"backend": backend}))
