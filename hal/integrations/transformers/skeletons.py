"""What an artifact needs for the library's `generate`: the model's class and settings, without its weights."""

from __future__ import annotations

import inspect
import json
from typing import Any


def library_class(model: Any) -> str | None:
    """The name of the model's class, or of the nearest of its bases, that the library has."""
    known = (cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models."))
    return next((cls.__name__ for cls in known if hasattr(cls, "generate")), None)


def own_generation_code(model: Any) -> list[str]:
    """The loop's methods that the model replaces with code from outside the library."""
    from transformers import GenerationMixin

    outside = [vars(cls) for cls in type(model).__mro__ if not cls.__module__.startswith("transformers.")]
    methods = [name for name, member in vars(GenerationMixin).items() if inspect.isfunction(member)]
    return [name for name in methods if any(name in members for members in (*outside, vars(model)))]


def generation_settings(model: Any) -> dict[str, Any]:
    """Its generation config, as JSON data."""
    settings: dict[str, Any] = json.loads(model.generation_config.to_json_string(use_diff=True))
    return settings
