import dataclasses
import inspect
import re
import sys
from pathlib import Path

import pytest
import typer

import hal
from hal import plugin
from hal.cli.app import app
from hal.contract import hooks
from hal.registry import loading
from hal_ipu import IpuOptions
from hal_mhlo import MhloOptions
from hal_native import TorchOptions
from support.models import mlp

ROOT = Path(__file__).parents[2]
DOCS = "\n".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
SOURCE = "\n".join(file.read_text() for folder in ("hal", "plugins") for file in (ROOT / folder).rglob("*.py"))


def read(page):
    return (ROOT / page).read_text()


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", read(page), re.S)


def test_error_codes_are_documented_and_none_is_stale():
    used = set(re.findall(r'\bcode(?:: str)? ?= ?"([a-z-]+)"', SOURCE))
    rows = [line for line in read("docs/errors.md").splitlines() if line.startswith("|")]
    documented = {code for row in rows for code in re.findall(r"`([a-z-]+)`", row.rsplit("|", 2)[0])}
    assert used - documented == set()
    assert {code for code in documented if f'"{code}"' not in SOURCE} == set()


@pytest.mark.parametrize("schema", [hal.Config, IpuOptions, MhloOptions, TorchOptions])
def test_every_field_and_option_is_documented(schema):
    names = {re.sub("^inference_", "", name) for name in schema.model_fields}
    assert [name for name in names if f"`{name}`" not in DOCS] == []


def commands(group, prefix=""):
    for name, command in group.commands.items():
        yield from commands(command, f"{name} ") if hasattr(command, "commands") else [(prefix + name, command)]


def test_commands_and_flags_are_documented_and_none_is_stale():
    page, every = read("docs/cli.md"), dict(commands(typer.main.get_command(app)))
    assert set(re.findall(r"`hal ([a-z][a-z -]*[a-z])[ A-Z]*`", page)) == set(every)
    documented = {
        (command, flag)
        for flags, users in re.findall(r"^\| (`-.*?) \| (.*?) \|", page, re.M)
        for flag in re.findall(r"`(.*?)`", flags)
        for command in (every if users == "all" else users.split(", "))
    }
    flags = [(name, (*each.opts, *each.secondary_opts)) for name, command in every.items() for each in command.params]
    assert documented == {(name, flag) for name, spellings in flags for flag in spellings if flag[0] == "-"}


def test_environment_variables_are_documented():
    assert set(re.findall(r'"(HAL_\w+)"', SOURCE)) == set(re.findall(r"`(HAL_\w+)`", read("docs/cli.md")))


def test_the_plugin_reference_is_complete():
    page = read("docs/hooks.md")
    specs = {name: inspect.signature(spec).parameters for name, spec in vars(hooks).items() if name.startswith("hal_")}
    assert set(re.findall(r"^\| `(hal_.*?)`", page, re.M)) == {f"{name}({', '.join(p)})" for name, p in specs.items()}
    fields = [field.name for record in (plugin.Backend, plugin.Request) for field in dataclasses.fields(record)]
    names = [*plugin.__all__, *fields, *vars(plugin.Executable)]
    assert [name for name in names if name[0] != "_" and not re.search(rf"`@?{name}[`(]", page)] == []


def test_the_plugin_guide_shows_the_real_source():
    files = list((ROOT / "plugins/ort/hal_ort").glob("*.py"))
    assert files and [file.name for file in files if file.read_text() not in python_blocks("docs/plugins.md")] == []


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub("(?s)```.*?```", "", page.read_text())):
            target = (page.parent / path if path else page).read_text()
            headings = [re.sub(r"[^\w -]", "", text).lower() for text in re.findall(r"^#+ (.*)", target, re.M)]
            assert anchor in ("", *(heading.replace(" ", "-") for heading in headings)), (page.name, path, anchor)


def test_the_policy_example_holds(monkeypatch):
    monkeypatch.setattr(loading, "_registry", None)
    exec(python_blocks("docs/plugins.md")[-1], {})
    with pytest.raises(hal.ConfigError, match="must stay on"):
        hal.compile(mlp(), backend="torch", verify=False)


if sys.version_info >= (3, 11):

    def test_the_install_for_a_target_lacks_only_the_compilers():
        import tomllib

        needed = tomllib.loads(read("pyproject.toml"))["project"]["dependencies"]
        listed = re.search(r"pip install (.*) && pip install --no-deps", read("docs/devices.md"))[1].split()
        left_out = {re.match(r"[\w-]+", each)[0] for each in needed} ^ set(listed)
        assert left_out == {"torch-mlir", "jax", "llvmlite", "iree-base-compiler", "tomli"}

    @pytest.mark.parametrize(
        "page",
        [
            "README.md",
            *(
                pytest.param(f"docs/{name}.md", marks=pytest.mark.slow)
                for name in ("serving", "artifacts", "sizes", "devices", "quantization", "training")
            ),
        ],
    )
    def test_example_runs(page, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        names = {}
        exec(python_blocks(page)[0], names)
        assert names["fast"].report.verified
