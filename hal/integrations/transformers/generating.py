"""transformers' own `generate`, with compiled steps in the place of the model's forward and of its cache."""

from __future__ import annotations

import functools
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor

from hal._torch.eager import tree_flatten
from hal.errors import HalError
from hal.frontend.shadow import shadow
from hal.integrations.transformers import pictures
from hal.integrations.transformers.caches import CACHE_NAMES
from hal.integrations.transformers.carried_cache import CarriedCache
from hal.integrations.transformers.device_loop import Search, search_on_device
from hal.integrations.transformers.generation import Generation
from hal.integrations.transformers.releases import is_modern, note_old_release
from hal.integrations.transformers.saved import own_generation_code

INSTEAD_OF_SEARCH: ContextVar[Callable[..., Any] | None] = ContextVar("instead_of_search", default=None)
"""It gets the arguments of `search_on_device`, once `generate` has checked its settings and made its processors."""


def is_loop_helper(function: Any) -> bool:
    """Whether a method is one of the loop's own helpers, which pipelines and scoring call."""
    return str(getattr(function, "__module__", "")).startswith("transformers.generation.")


class Generating:
    """Overrides of transformers' generation methods, mixed into the `self` that those methods see."""

    __slots__ = ()
    _hal_generation: Generation

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """No KV cache stays on the device afterwards: a cache that the caller passes or gets is transformers' own."""
        generation = self._hal_generation
        was_active, generation.active = generation.active, True
        generation.steps.has_callbacks = was_active or _has_callbacks(generation.model, args, kwargs)
        generation.hands_cache_on = _hands_cache_on(generation.model, args, kwargs)
        generation.given_processors = (args[2] if len(args) > 2 else kwargs.get("logits_processor")) or ()
        try:
            output = super().generate(*args, **kwargs)  # type: ignore[misc]
        except BaseException as error:
            note_old_release(error)
            for cache in generation.passed:
                with suppress(HalError):  # A step that fails uses up the cache on the device.
                    cache.as_given()
            raise
        finally:
            generation.active = was_active
            passed, generation.passed = generation.passed, []
        for cache in passed:
            cache.as_given()
        for name in CACHE_NAMES if isinstance(output, dict) else ():
            if name in output and isinstance(output[name], CarriedCache):
                output[name] = output[name].as_given()
        return output

    def _sample(self, input_ids: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        generation, loop = self._hal_generation, super()._sample  # type: ignore[misc]
        if generation.active and not generation.fell_back and is_modern() and not args:
            rest = dict(kwargs)
            processors, criteria = rest.pop("logits_processor"), rest.pop("stopping_criteria")
            search = Search(input_ids, processors, criteria, rest.pop("generation_config"), rest)
            if (sequences := (INSTEAD_OF_SEARCH.get() or search_on_device)(generation, loop, search)) is not None:
                return sequences
        return loop(input_ids, *args, **kwargs)

    def _get_stopping_criteria(self, /, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)  # type: ignore[misc]
        self._hal_generation.length_limits = [each for each in criteria if getattr(each, "max_length", None)]
        return criteria

    def _prepare_position_ids_for_generation(self, /, *args: Any, **kwargs: Any) -> Any:
        """Qwen-VL and its kin store a tensor here for a later turn. To hal, that would be a change of the weights."""
        generation = self._hal_generation
        if generation.hands_cache_on or "rope_deltas" not in vars(generation.model.base_model):
            return super()._prepare_position_ids_for_generation(*args, **kwargs)  # type: ignore[misc]
        scratch: Any = shadow(generation.model)
        return scratch._prepare_position_ids_for_generation(*args, **kwargs)

    @property
    def base_model(self) -> Any:
        """The loop asks it for the features of pictures."""
        generation, base = self._hal_generation, super().base_model  # type: ignore[misc]
        return _Towers(base, generation) if generation.active and pictures.has_towers(generation.model) else base

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        generation, encoder = self._hal_generation, super().get_encoder(*args, **kwargs)  # type: ignore[misc]
        is_main = generation.active and generation.model.config.is_encoder_decoder and not (args or kwargs)
        return _Encoder(encoder, generation) if is_main else encoder

    def _reorder_cache(self, cache: Any, beams: Tensor) -> Any:
        if not isinstance(cache, CarriedCache) and hasattr(super(), "_reorder_cache"):
            return super()._reorder_cache(cache, beams)  # type: ignore[misc]
        cache.reorder_cache(beams)
        return cache

    def _supports_logits_to_keep(self) -> bool:
        return self._hal_generation.active or bool(super()._supports_logits_to_keep())  # type: ignore[misc]

    def _prepare_cache_for_generation(
        self, config: Any, arguments: dict[str, Any], /, *args: Any, **kwargs: Any
    ) -> None:
        generation, passed = self._hal_generation, any(arguments.get(name) is not None for name in CACHE_NAMES)
        super()._prepare_cache_for_generation(config, arguments, *args, **kwargs)  # type: ignore[misc]
        is_assisted = "assisted_generation" in args[:1] or getattr(config, "is_assistant", False)
        for name in CACHE_NAMES:
            if generation.active and arguments.get(name) is not None and not isinstance(arguments[name], CarriedCache):
                arguments[name] = CarriedCache(arguments[name], generation.steps, may_go_back=is_assisted)
                generation.passed += [arguments[name]] * passed


class _Encoder:
    """The encoder as the loop sees it: the loop reads the signature of its forward, and calls it."""

    def __init__(self, encoder: Any, generation: Generation) -> None:
        self._encoder, self._generation = encoder, generation

    def __call__(self, **arguments: Any) -> Any:
        return self._generation.encode(**arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)


class _Towers:
    """A vision-language model's base, with its `get_image_features` and the like compiled."""

    def __init__(self, base: Any, generation: Generation) -> None:
        self._base, self._generation = base, generation

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._base, name)
        if not (name.startswith("get_") and name.endswith("_features")):
            return member

        @functools.wraps(member)
        def compiled(**arguments: Any) -> Any:
            inputs = pictures.feature_inputs(name, arguments)
            return self._generation.call_part(f"{name}()", pictures.FEATURES, inputs, lambda: member(**arguments))

        return compiled


def _hands_cache_on(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the caller may have the cache afterwards."""
    configs = (model.generation_config, *args[1:2], kwargs.get("generation_config"))
    is_returned = any(getattr(config, "return_dict_in_generate", False) for config in configs)
    return is_returned or any(
        kwargs.get(name) not in (None, False) for name in ("return_dict_in_generate", *CACHE_NAMES)
    )


def _has_callbacks(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the loop may run any code but its own: that of an argument, such as a streamer, or of the model."""
    values = tree_flatten([args, dict(kwargs)])[0]
    is_data = all(value is None or type(value) in (Tensor, bool, int, float, str) for value in values)
    return not is_data or bool(kwargs.get("custom_generate") or own_generation_code(model, "transformers.generation."))
