"""What an artifact needs for the library's `generate`: the model's class and settings, without its weights."""

from __future__ import annotations

import inspect
import json
from typing import Any, Callable

import torch

from hal.errors import ArtifactError, summarize
from hal.integrations.transformers.conventions import config_from_json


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


def skeleton(
    name: str | None, config: dict[str, Any], settings: dict[str, Any], forward: Callable[..., Any], like: torch.Tensor
) -> Any:
    """A model on the meta device, with `like` as its device and dtype. `forward` gives a signature, if need be."""
    try:
        import transformers

        base: Any = getattr(transformers, name or "", None)
        members = {"device": like.device, "dtype": like.dtype}
        if isinstance(base, type) and issubclass(base, transformers.GenerationMixin):
            own = config_from_json(config)
            with torch.device("meta"):
                model = base(own)
            model.__class__ = type(base.__name__, (base,), {**members, "__module__": base.__module__})
        else:
            bases = transformers.PreTrainedModel, transformers.GenerationMixin
            model = type("Model", bases, {**members, "forward": forward})(transformers.PretrainedConfig(**config))
        model.generation_config = transformers.GenerationConfig.from_dict(dict(settings))
    except Exception as error:
        raise ArtifactError(
            f"generating from the artifact takes transformers' loop, which does not load: {summarize(error)}",
            help="install transformers, in the version that the artifact was made with",
        ) from error
    return model.eval()
