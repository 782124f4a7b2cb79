import re
import sys
from pathlib import Path

import pytest

import hal
from hal_ipu import IpuOptions
from hal_mhlo import MhloOptions
from hal_native import TorchOptions
from support.models import mlp

ROOT = Path(__file__).parents[2]
DOCS = "\n".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))


def python_block(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1]


def test_error_codes_are_documented_and_none_is_stale():
    source = "\n".join(file.read_text() for folder in ("hal", "plugins") for file in (ROOT / folder).rglob("*.py"))
    used = set(re.findall(r'\bcode(?:: str)? ?= ?"([a-z-]+)"', source))
    rows = [line for line in (ROOT / "docs/errors.md").read_text().splitlines() if line.startswith("|")]
    documented = {code for row in rows for code in re.findall(r"`([a-z-]+)`", row.rsplit("|", 2)[0])}
    assert used - documented == set()
    assert {code for code in documented if f'"{code}"' not in source} == set()


@pytest.mark.parametrize("schema", [hal.Config, IpuOptions, MhloOptions, TorchOptions])
def test_every_field_and_option_is_documented(schema):
    names = {re.sub("^inference_", "", name) for name in schema.model_fields}
    assert [name for name in names if f"`{name}`" not in DOCS] == []


if sys.version_info >= (3, 11):

    @pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
    def test_example_runs(page):
        names = {}
        exec(python_block(page), names)
        assert names["fast"].report.verified

    def test_example_backend_verifies(site):
        site.install("acme", python_block("docs/architecture.md"))
        assert hal.compile(mlp(), backend="acme", inputs="float32[2,4]").report.verified
