"""From flags to a call of `hal.compile` or `hal.check`."""

from __future__ import annotations

import ast
import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

from torch import nn

from hal.cli.inputs import read_inputs
from hal.cli.models import load_model
from hal.config.schema import Config, first_of
from hal.errors import ArtifactError, ConfigError, HalError, InputError
from hal.facade.checking import check
from hal.facade.compiled import compile, unknown_stage
from hal.facade.configuring import every_error, resolve_config
from hal.facade.reports import CheckReport, Report
from hal.facade.target import resolve_target
from hal.model.calls import Binder
from hal.model.examples import Defaults


@dataclass
class Job:
    """The flags that `compile` and `check` share. Mistakes in them are found before the model is loaded."""

    model: str
    config_file: str | None
    inputs: Sequence[str]
    settings: Sequence[str]
    trust: bool
    fields: dict[str, Any]

    def compile(self, emit: str | None, output: Path | None) -> tuple[Report, str | None]:
        """The report, and any IR that is left to print."""
        config = self._config()
        target = resolve_target(config)
        if target.problems:
            raise first_of(target.problems)
        backend = target.plugin.backend
        if emit is not None and emit.lower() not in backend.ir_stages:
            raise unknown_stage(emit, backend.name, backend.ir_stages)
        if output is not None:
            _check_output(output, emit)
        model, inputs = self._load(config)
        with compile(model, config, inputs=inputs) as compiled:
            if inputs is None:
                raise InputError(
                    f"{self.model} brings no example inputs",
                    help="add one for each argument, such as --input 'float32[1,3,224,224]'",
                    stage="inputs",
                )
            ir = None if emit is None else compiled.ir(emit)
        if ir is None or output is None:
            return compiled.report, ir
        _write(output, ir)
        return compiled.report, None

    def check(self) -> CheckReport:
        """Every problem."""
        try:
            config = self._config()
            target = resolve_target(config)
        except HalError as error:
            return CheckReport(problems=every_error(error))
        try:
            model, inputs = self._load(config)
        except HalError as error:
            return CheckReport(target.plugin.backend.name, problems=[*target.problems, error])
        return check(model, config, inputs=inputs)

    def _config(self) -> Config:
        overrides = {name: value for name, value in self.fields.items() if value is not None}
        options = parse_settings(self.settings)
        return resolve_config(self.config_file, {**overrides, **({"options": options} if options else {})})

    def _load(self, config: Config) -> tuple[nn.Module, Any]:
        """The model; and the inputs from the flags, or else from the config, or else its own."""
        positional, named = read_inputs(self.inputs)
        model, defaults = load_model(self.model, self.trust)
        if positional and named:
            names = Binder(model).names(len(positional))
            for name in named.keys() & set(names):
                raise InputError(f"{name} is given twice, by position and by name", help="name every --input")
            return model, {**dict(zip(names, positional)), **named}
        if positional or named:
            return model, named or tuple(positional)
        if config.inputs is not None or defaults is None:
            return model, config.inputs
        return model, Defaults(defaults)


def parse_settings(settings: Sequence[str]) -> dict[str, Any]:
    """The values of --set as options."""
    return dict(map(_setting, settings))


def _setting(text: str) -> tuple[str, Any]:
    """A value is JSON or a Python literal if it reads as one, and otherwise a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"--set {text!r} is not KEY=VALUE", code="usage", help="write, say, --set runtime=iree")
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return key.strip(), parse(value.strip())
    return key.strip(), value.strip()


def _check_output(output: Path, emit: str | None) -> None:
    if emit is None:
        raise ConfigError("-o needs --emit, to say what to write", code="usage", help="add, say, --emit stablehlo")
    if output.is_dir() or not output.parent.is_dir():
        problem = "it is a folder" if output.is_dir() else f"there is no folder {output.parent}"
        raise ArtifactError(f"{output} cannot be written: {problem}", help="give -o a file in an existing folder")


def _write(output: Path, text: str) -> None:
    """All or nothing: an earlier file stays whole until the new one is."""
    destination = output.resolve()
    partial = destination.with_name(f".{destination.name}.{os.getpid()}.partial")
    try:
        if output.exists() and not output.is_file():  # A pipe or a device must not be replaced.
            output.write_text(text)
        else:
            partial.write_text(text)
            partial.replace(destination)
    except OSError as error:
        raise ArtifactError(f"{output} cannot be written: {error.strerror}", help="give -o another path") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
