"""Whatever the caller gave as a config, as a `Config`."""

from __future__ import annotations

import os
from typing import Any, Mapping, Union

from pydantic import ValidationError

from hal.config.files import read_mapping
from hal.config.schema import Config, config_errors
from hal.errors import ConfigError, HalError, PluginError
from hal.registry.loading import registry

ConfigLike = Union[Config, Mapping[str, Any], str, "os.PathLike[str]", None]


def resolve_config(config: ConfigLike, overrides: Mapping[str, Any]) -> Config:
    """Keywords override the config's fields; `options` override one by one."""
    fields = _fields(config)
    for name, value in overrides.items():
        key = _spelling(name, fields)
        old = fields.pop(key, None)
        if name == "options" and isinstance(value, Mapping) and isinstance(old, Mapping):
            value = {**old, **{_spelling(option, old): setting for option, setting in value.items()}}
        fields[name] = value
    return Config(**fields)


def every_error(error: HalError) -> list[HalError]:
    """The separate errors that a failure to build a `Config` stands for."""
    cause = error.__cause__
    if not isinstance(cause, ValidationError):
        return [error]
    errors: list[HalError] = [*config_errors(cause, None)]
    errors[0].notes += [note for note in error.notes if not note.startswith("also:")]
    return errors


def _spelling(name: Any, mapping: Mapping[Any, Any]) -> Any:
    return next((key for key in mapping if str(key).lower() == str(name).lower()), name)


def _fields(config: ConfigLike) -> dict[str, Any]:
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
