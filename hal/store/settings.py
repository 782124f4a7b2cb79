"""A model's `config` attribute, to and from JSON."""

from __future__ import annotations

import logging
from types import SimpleNamespace
from typing import Any

from pydantic_core import to_jsonable_python
from torch import nn

from hal.frontend.tree import is_container
from hal.integrations.transformers.conventions import config_as_json, config_from_json
from hal.store.manifest import ConfigRecord
from hal.store.stand_ins import record_class

log = logging.getLogger("hal")


def encode_config(model: nn.Module) -> ConfigRecord | None:
    """None if the model has none, or it holds something that has no JSON."""
    try:
        config = model.config
        data = config_as_json(config)
        return ConfigRecord(transformers=data is not None, data=data or to_jsonable_python(config, fallback=_fields))
    except Exception as error:
        if not isinstance(error, AttributeError):
            log.info("the model's config is not saved: %s", error)
        return None


def decode_config(record: ConfigRecord, plain: bool) -> Any:
    """transformers' own config class; or else nested mappings with attribute access."""
    own = config_from_json(record.data) if record.transformers and not plain else None
    return _with_attributes(record.data) if own is None else own


def _fields(value: Any) -> dict[str, Any]:
    if (
        callable(value)
        or not (isinstance(value, SimpleNamespace) or is_container(type(value)))
        or hasattr(value, "shape")
    ):
        raise TypeError(f"a {type(value).__name__} has no JSON")
    return dict(vars(value))


def _with_attributes(data: Any) -> Any:
    if isinstance(data, dict):
        return record_class("Config")({key: _with_attributes(value) for key, value in data.items()})
    return list(map(_with_attributes, data)) if isinstance(data, list) else data
