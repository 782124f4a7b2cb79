"""What a transformers model keeps in its config."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from torch import nn

_FROM_CONFIG = ("return_dict", "output_attentions", "output_hidden_states", "use_cache")


def keyword_defaults(model: nn.Module) -> dict[str, list[Any]]:
    """The library's own forward methods take these from the config, when they are left out."""
    if not str(getattr(model.forward, "__module__", "")).startswith("transformers."):
        return {}
    settings = {name: getattr(getattr(model, "config", None), name, None) for name in _FROM_CONFIG}
    off = {name: [False, None] for name in ("output_attentions", "output_hidden_states") if settings[name] is False}
    return {**{name: [value] for name, value in settings.items() if isinstance(value, bool)}, **off}


def holds_weight_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers have theirs as [in, out]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def config_as_json(config: Any) -> Any:
    """None unless it is one of the library's."""
    if not any(cls.__module__ == "transformers.configuration_utils" for cls in type(config).__mro__):
        return None
    return json.loads(config.to_json_string(use_diff=False))


def config_from_json(data: dict[str, Any]) -> Any:
    """The library's own class; or None, if that is not installed, or does not take the data."""
    with contextlib.suppress(Exception):
        import transformers

        return transformers.CONFIG_MAPPING[data["model_type"]].from_dict(dict(data))
    return None
