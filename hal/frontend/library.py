"""The core's questions about the library that a model comes from. An integration, above the core, answers them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from hal.errors import InputError
    from hal.frontend.saved import SavedModel
    from hal.store.artifact import Artifact
    from hal.store.manifest import Bundle


class ModelLibrary:
    """The answers for plain PyTorch. A subclass gives these too, for any model that is not from its library."""

    def keyword_defaults(self, model: nn.Module) -> dict[str, list[Any]]:
        """By keyword of forward, the values that mean the same as leaving it out, beyond the declared default."""
        return {}

    def holds_weight_transposed(self, module: nn.Module) -> bool:
        """Whether the module is a linear layer whose weight has the shape [in, out]."""
        return False

    def vocabulary_size(self, name: str, model: nn.Module) -> int | None:
        """If the input of this name holds token ids, the number of different tokens."""
        return None

    def end_token(self, name: str, model: nn.Module) -> int | None:
        """The token id that each row of the input of this name must hold, if there is one."""
        return None

    def config_as_json(self, config: Any) -> Any:
        """A model's `config` attribute as JSON data, if its class is one of the library's; or else None."""
        return None

    def saved_attribute(self, model: SavedModel, name: str) -> Any:
        """An attribute that the library builds from a loaded model's artifact, or None."""
        return None

    def missing_program_error(self, artifact: Artifact, entry: str | None, error: InputError) -> InputError:
        """The error for a call that an artifact has no program for. `error` is the core's wording."""
        return error

    def is_safe_class(self, cls: type) -> bool:
        """Whether the results of an untrusted artifact may hold this class, so that the library can call it."""
        return False

    def screened(self, bundle: Bundle) -> Bundle:
        """An untrusted bundle, without the settings that would make the library load code or open files."""
        return bundle

    def stripped(self, bundle: Bundle) -> Bundle:
        """A bundle that is about to be saved, without the local paths and source code that the library put there."""
        return bundle


_library = ModelLibrary()


def model_library() -> ModelLibrary:
    return _library


def set_model_library(library: ModelLibrary) -> None:
    """`hal.api` calls this as it is imported."""
    global _library
    _library = library
