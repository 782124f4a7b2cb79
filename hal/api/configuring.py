"""Making a `Config` from what the caller gave: a `Config`, a dict or a file, and keywords."""

from __future__ import annotations

import os
from typing import Any, Mapping, Union

from pydantic import ValidationError

from hal.compiler.selection import select
from hal.config.files import read_mapping
from hal.config.schema import Config, config_errors
from hal.contract.options import without_mistakes
from hal.errors import ConfigError, HalError, PluginError
from hal.jobs.auto import AUTO, check_auto
from hal.registry.loading import registry

ConfigLike = Union[Config, Mapping[str, Any], str, "os.PathLike[str]", None]

_DECISIVE = {"backend", "options", "device", "target", "training", "gradients"}
"""After a mistake in one of these fields, checking the model against the other fields would mislead."""


def read_config(config: ConfigLike = None, **overrides: Any) -> Config:
    """The `Config` that `hal.compile` makes of these arguments. Raises for any mistake that shows without a model."""
    resolved = resolve_config(config, overrides)
    if resolved.backend == AUTO:
        check_auto(resolved)
    else:
        select(resolved).checked()
    return resolved


def resolve_config(config: ConfigLike, overrides: Mapping[str, Any]) -> Config:
    """Keywords override the config's fields; `options` override one by one."""
    return Config(**_merged(config, overrides))


def salvage_config(config: ConfigLike, overrides: Mapping[str, Any]) -> tuple[Config | None, list[HalError]]:
    """For `hal.check`: the config without its wrong fields, or None if those are decisive; and every mistake."""
    fields: dict[str, Any] = {}
    try:
        return Config(**(fields := _merged(config, overrides))), []
    except HalError as error:
        if not isinstance(failure := error.__cause__, ValidationError):
            return None, [error]
    errors: list[HalError] = [*config_errors(failure, fields.get("source"))]
    rest, doubted = without_mistakes(fields, failure, Config)
    try:
        return None if doubted & _DECISIVE else Config(**rest), errors
    except HalError:
        return None, errors


def _merged(config: ConfigLike, overrides: Mapping[str, Any]) -> dict[str, Any]:
    fields = config_fields(config)
    for name, value in overrides.items():
        key = _spelling(name, fields)
        old = fields.pop(key, None)
        if name == "options" and isinstance(value, Mapping) and isinstance(old, Mapping):
            value = {**old, **{_spelling(option, old): setting for option, setting in value.items()}}
        fields[name] = value
    return fields


def _spelling(name: Any, mapping: Mapping[Any, Any]) -> Any:
    """The mapping's key that equals `name` but for its case; or else `name`."""
    return next((key for key in mapping if str(key).lower() == str(name).lower()), name)


def config_fields(config: ConfigLike) -> dict[str, Any]:
    """The fields that were set, by name. A config file is read."""
    if config is None:
        return {}
    if isinstance(config, Config):
        return {name: getattr(config, name) for name in config.model_fields_set}
    if isinstance(config, Mapping):
        return {str(name): value for name, value in config.items()}
    if isinstance(config, (str, os.PathLike)):
        return _read(os.fspath(config))
    raise ConfigError(
        f"a {type(config).__name__} is not a config",
        help="pass a hal.Config, a dict or a file's path; example inputs go in inputs=...",
        stage="config",
    )


def _read(source: str) -> dict[str, Any]:
    """A config file's fields. Each backend is asked first, since the file may be in its vendor's format."""
    backends = registry().backends
    faults = []
    for plugin in backends.values():
        try:
            fields = plugin.read_config(source)
        except PluginError as fault:  # One vendor's broken reader must not keep others' files from loading.
            faults.append(fault.message)
            continue
        if fields is not None:
            return {"backend": plugin.backend.name, "source": source, **fields}
    try:
        return {"source": source, **read_mapping(source)}
    except ConfigError as error:
        error.notes += faults
        if source in backends:
            error.help = f"to name a backend, write backend={source!r}"
        raise
