"""transformers' answers to the core's questions. None of them imports transformers for a model from elsewhere."""

from __future__ import annotations

import json
from typing import Any

from torch import nn

from hal.errors import InputError
from hal.frontend.library import ModelLibrary
from hal.integrations.transformers.saved import saved_attribute
from hal.integrations.transformers.screening import without_code, without_paths
from hal.store.artifact import Artifact

_FROM_CONFIG = ("return_dict", "output_attentions", "output_hidden_states", "use_cache")


class Transformers(ModelLibrary):
    """`ModelLibrary` documents each method."""

    saved_attribute = staticmethod(saved_attribute)
    screened = staticmethod(without_code)
    stripped = staticmethod(without_paths)

    def keyword_defaults(self, model: nn.Module) -> dict[str, list[Any]]:
        """transformers' own forward methods take these keywords from the config, when they are left out."""
        if not str(getattr(model.forward, "__module__", "")).startswith("transformers."):
            return {}
        values = {name: _setting(model, name) for name in _FROM_CONFIG}
        off = {name: [False, None] for name in ("output_attentions", "output_hidden_states") if values[name] is False}
        return {**{name: [value] for name, value in values.items() if isinstance(value, bool)}, **off}

    def holds_weight_transposed(self, module: nn.Module) -> bool:
        """GPT-2's linear layers do."""
        return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")

    def vocabulary_size(self, name: str, model: nn.Module) -> int | None:
        return _setting(model, "vocab_size") if name.endswith("input_ids") else None

    def end_token(self, name: str, model: nn.Module) -> int | None:
        """The classifiers of an encoder-decoder model look for the end of the text in each row."""
        token = _setting(model, "eos_token_id") if _setting(model, "is_encoder_decoder") else None
        return token if name == "input_ids" and isinstance(token, int) else None

    def config_as_json(self, config: Any) -> Any:
        if not any(cls.__module__ == "transformers.configuration_utils" for cls in type(config).__mro__):
            return None
        return json.loads(config.to_json_string(use_diff=False))

    def missing_program_error(self, artifact: Artifact, entry: str | None, error: InputError) -> InputError:
        if entry:
            error.help = "generate in this way before saving it"
        elif artifact.manifest.model.generation and not artifact.programs_of(None):
            help = "use generate() or `hal generate`; or call the model too before saving it"
            return InputError("the artifact only generates", code="signature", help=help, stage="inputs")
        return error

    def is_safe_class(self, cls: type) -> bool:
        """A cache holds the class of its layers."""
        return any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__)


def _setting(model: nn.Module, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, None)
