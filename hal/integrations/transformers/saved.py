"""What transformers needs from an artifact: a config, a processor, and a model without weights for `generate`."""

from __future__ import annotations

import contextlib
import inspect
import json
from typing import Any

import torch
from torch import nn

from hal.errors import ArtifactError, UncompiledMethodError, summarize
from hal.frontend.saved import SavedModel
from hal.integrations.transformers.processors import processor_from, tokenizer_of

_OF_GENERATION = ("generation_config", "can_generate", "main_input_name", "input_modalities", "output_modalities")


def saved_attribute(model: SavedModel, name: str) -> Any:
    """A loaded model's attribute, or None. Each is built once, and none is built for an artifact of plain data."""
    artifact = model.artifact
    record, built = artifact.manifest.model, artifact.attributes
    if artifact.plain:
        return None
    if name == "config" and record.config and record.config.transformers and name not in built:
        built[name] = _config_from_json(record.config.data)
    elif name == "processor" and record.processor and name not in built:
        built[name] = processor_from(artifact.processor_files)
    elif name == "tokenizer":
        return tokenizer_of(saved_attribute(model, "processor"))
    elif name in _OF_GENERATION and record.generation:
        return getattr(_skeleton(model), name, None)
    return built.get(name) if name in ("config", "processor") else None


def generator_of(model: SavedModel) -> nn.Module:
    """The module on which a loaded model's `generate` runs, with the loaded model's current generation config."""
    if model.artifact.manifest.model.generation is None:
        help = "call generate() before saving the model, or make the artifact with `hal compile --generate`"
        raise UncompiledMethodError("the artifact was not compiled for generate()", help=help, stage="run")
    if model.artifact.plain:
        message = "generate() builds transformers' classes from the artifact, which native=False rules out"
        raise UncompiledMethodError(message, code="untrusted", help="add trust=True if you trust its source")
    generator = _skeleton(model)
    generator.generation_config = model.generation_config
    return generator


def _skeleton(saved: SavedModel) -> nn.Module:
    """A model of the original's class on the meta device, which reports the device and dtype of the saved weights."""
    record, built = saved.artifact.manifest.model, saved.artifact.attributes
    assert record.generation is not None and record.config is not None
    if "_skeleton" not in built:
        weight = next(weight for weight in saved.parameters() if weight.is_floating_point())
        members = {"device": weight.device, "dtype": weight.dtype}
        try:
            import transformers

            base: Any = getattr(transformers, record.generation.architecture or "", None)
            if isinstance(base, type) and issubclass(base, transformers.GenerationMixin):
                config = _config_from_json(record.config.data)
                with torch.device("meta"):
                    model = base(config)
                model.__class__ = type(base.__name__, (base,), {**members, "__module__": base.__module__})
            else:  # The class was the user's own. The loop reads the signature of its forward.
                bases = transformers.PreTrainedModel, transformers.GenerationMixin
                cls = type("Model", bases, {**members, "forward": type(saved).forward})
                model = cls(transformers.PretrainedConfig(**record.config.data))
            model.generation_config = transformers.GenerationConfig.from_dict(dict(record.generation.settings))
        except Exception as error:
            raise ArtifactError(
                f"generating from the artifact takes transformers' loop, which does not load: {summarize(error)}",
                help="install transformers, in the version that the artifact was made with",
            ) from error
        built["_skeleton"] = model.eval()
    skeleton: nn.Module = built["_skeleton"]
    return skeleton


def _config_from_json(data: dict[str, Any]) -> Any:
    """A config of transformers' own class; or None, if transformers is not installed or refuses the data."""
    with contextlib.suppress(Exception):
        import transformers

        return transformers.CONFIG_MAPPING[data["model_type"]].from_dict(dict(data))
    return None


def library_class(model: Any) -> str | None:
    """The name of the model's class if transformers has that class, or else of the nearest such base class."""
    known = (cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models."))
    return next((cls.__name__ for cls in known if hasattr(cls, "generate")), None)


def own_generation_code(model: Any, package: str = "transformers.") -> list[str]:
    """The methods of transformers' generation loop that the model overrides with code from outside `package`."""
    from transformers import GenerationMixin

    outside = [vars(cls) for cls in type(model).__mro__ if not cls.__module__.startswith(package)]
    methods = [name for name, member in vars(GenerationMixin).items() if inspect.isfunction(member)]
    return [name for name in methods if any(name in members for members in (*outside, vars(model)))]


def generation_settings(model: Any) -> dict[str, Any]:
    """The model's generation config, as JSON data."""
    settings: dict[str, Any] = json.loads(model.generation_config.to_json_string(use_diff=True))
    return settings
