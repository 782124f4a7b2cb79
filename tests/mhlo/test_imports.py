"""On the way from a captured graph to primitives, imports point one way."""

import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "plugins" / "mhlo" / "hal_mhlo"
# A package imports none that stands after it.
LAYERS = ["kernels", "lowering", "passes", "fusing", "rules", "expansions", "frontend", "mlir"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_earlier_ones(layer):
    files, later = list((PACKAGE / layer).rglob("*.py")), set(LAYERS[LAYERS.index(layer) + 1 :])
    assert files
    for file in files:
        assert not later & set(re.findall(r"(?:from|import) hal_mhlo(?:\.| import )(\w+)", file.read_text())), file
