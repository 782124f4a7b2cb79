"""`hal new-plugin`: the files of `template/`, with a name filled in."""

from __future__ import annotations

import importlib.util
import re
import tempfile
from argparse import Namespace
from pathlib import Path
from string import Template

import hal
from hal.cli.terminal import Terminal
from hal.contract.hooks import CONTRACT_VERSION
from hal.errors import ArtifactError, ConfigError
from hal.registry.loading import registry

_MAX_LENGTH = 40
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "hooks.py": "$module/__init__.py",
    "executable.py": "$module/executable.py",
    "tests.py": "tests/test_backend.py",
}


def new_plugin(terminal: Terminal, flags: Namespace) -> None:
    folder = write_plugin(flags.name, Path())
    steps = [f"pip install -e './{folder}[test]'", f"hal compile hal.demo:transformer --backend {flags.name}"]
    terminal.show({"path": str(folder)}, "\n  ".join([f"wrote ./{folder}; next:", *steps, f"pytest {folder}"]))


def write_plugin(name: str, parent: Path) -> Path:
    """Write the folder whole, or not at all."""
    folder, module = parent / f"hal-{name}", f"hal_{name.replace('-', '_')}"
    if len(name) > _MAX_LENGTH or not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        help = f"use up to {_MAX_LENGTH} lowercase letters and digits, a letter first, in words joined by '-' or '_'"
        raise ConfigError(f"{name!r} cannot name a backend", code="usage", help=help)
    if folder.exists() or folder.is_symlink():
        raise ArtifactError(f"{folder} exists already", help="move it away, or choose another name")
    if name == "auto" or name in registry().names() or importlib.util.find_spec(module):
        raise ConfigError(f"the name {name!r} is taken", code="usage", help="choose another")
    title = "".join(word.capitalize() for word in re.split("[_-]", name))
    values = {"name": name, "module": module, "title": title, "version": hal.__version__, "contract": CONTRACT_VERSION}
    try:
        with tempfile.TemporaryDirectory(".partial", ".hal-", parent) as scratch:
            for source, destination in _FILES.items():
                text = (Path(__file__).with_name("template") / f"{source}.in").read_text()
                file = Path(scratch, "plugin", Template(destination).substitute(values))
                file.parent.mkdir(exist_ok=True)
                file.write_text(Template(text).substitute(values))
            Path(scratch, "plugin").rename(folder)
    except OSError as error:
        raise ArtifactError(f"{folder} cannot be written: {error.strerror}", help="run it in another folder") from error
    return folder
