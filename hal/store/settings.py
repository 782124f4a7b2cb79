"""A model's `config` attribute, to and from JSON."""

from __future__ import annotations

import logging
from types import SimpleNamespace
from typing import Any

from pydantic_core import to_jsonable_python
from torch import nn

from hal.frontend.library import model_library
from hal.frontend.tree import is_container
from hal.store.manifest import ConfigRecord
from hal.store.placeholders import record_class

log = logging.getLogger("hal")


def encode_config(model: nn.Module) -> ConfigRecord | None:
    """None if the model has no config, or if a value in the config has no JSON form."""
    try:
        config = model.config
        data = model_library().config_as_json(config)
        return ConfigRecord(transformers=data is not None, data=data or to_jsonable_python(config, fallback=_fields))
    except Exception as error:
        if not isinstance(error, AttributeError):
            log.info("the model's config is not saved: %s", error)
        return None


def _fields(value: Any) -> dict[str, Any]:
    if (
        callable(value)
        or not (isinstance(value, SimpleNamespace) or is_container(type(value)))
        or hasattr(value, "shape")
    ):
        raise TypeError(f"a {type(value).__name__} has no JSON")
    return dict(vars(value))


def decode_config(data: Any) -> Any:
    """The config's JSON data as nested mappings with attribute access."""
    if isinstance(data, dict):
        return record_class("Config")({key: decode_config(value) for key, value in data.items()})
    return list(map(decode_config, data)) if isinstance(data, list) else data
