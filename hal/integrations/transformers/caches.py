"""transformers' own caches: which of them hal can carry, and their tensors."""

from __future__ import annotations

import inspect
from typing import Any

from hal.integrations.transformers.tuple_caches import TupleCache, uses_tuples
from hal.jobs.generate.library import Layers, unsupported_cache_error

CACHE_NAMES = ("cache", "past_key_values")
"""transformers has renamed the argument."""
_CACHES = ("DynamicCache", "StaticCache")
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "DummyLayer")


def cache_name(model: Any) -> str:
    """What the model's forward calls its cache."""
    for forward in (model.forward, *(vars(cls)["forward"] for cls in type(model).__mro__ if "forward" in vars(cls))):
        parameters = inspect.signature(forward).parameters
        for name in CACHE_NAMES:
            if name in parameters:
                return name
        if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):  # Otherwise it may pass one on.
            break
    raise unsupported_cache_error("its forward takes no cache of keys and values")


def own_part(cache: Any) -> Any:
    """The self-attention part of a cache."""
    return getattr(cache, "self_attention_cache", cache)


def check_cache(cache: Any) -> None:
    """Raise unless the cache holds keys and values for each token, and nothing else."""
    cache = own_part(cache)
    if isinstance(cache, TupleCache):
        return
    if not _is_among(cache, _CACHES) or not hasattr(cache, "layers"):
        raise unsupported_cache_error("it returns none" if cache is None else f"it is a {type(cache).__name__}")
    for number, layer in enumerate(cache.layers):
        if not _is_among(layer, _LAYERS):
            raise unsupported_cache_error(
                f"layer {number} is a {type(layer).__name__}, which holds more than keys and values"
            )


def layers_of(cache: Any) -> Layers:
    """The layers that hold any tokens. A sliding window holds only the last tokens."""
    return {
        number: (layer.keys[:, :, :length], layer.values[:, :, :length])
        for number, layer in enumerate(cache.layers)
        if getattr(layer, "keys", None) is not None and (length := int(layer.get_seq_length()))
    }


def as_cache(given: Any) -> Any:
    """A cache from a model or a caller, as an object with layers."""
    has_tuples = uses_tuples() or isinstance(given, tuple)  # Some models of 4.54 and 4.55 still return tuples.
    if not has_tuples or given is None or isinstance(given, TupleCache):
        return given
    try:
        return TupleCache(given)
    except (TypeError, ValueError) as error:
        raise unsupported_cache_error(
            f"it is a {type(given).__name__} of something other than keys and values"
        ) from error


def new_cache(with_encoder: bool) -> Any:
    """An empty cache that keeps every token."""
    if uses_tuples():
        return TupleCache(with_encoder=with_encoder)
    from transformers import DynamicCache, EncoderDecoderCache

    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if with_encoder else DynamicCache()


def refill(cache: Any, layers: Layers) -> None:
    """Make the cache hold just these layers."""
    if isinstance(cache, TupleCache):
        cache.take([*layers.values()])
        return
    for layer in cache.layers:
        if hasattr(layer, "max_cache_len"):
            layer.reset()
        elif getattr(layer, "keys", None) is not None:  # Older releases reset a layer by zeroing it.
            layer.keys, layer.values, layer.is_initialized, layer.cumulative_length = None, None, False, 0
    for number, (keys, values) in layers.items():
        cache.update(keys, values, number)
        if getattr(cache.layers[number], "record_past", False):  # Such a sliding window is cut only when asked.
            cache.layers[number].crop(0)


def _is_among(value: Any, names: tuple[str, ...]) -> bool:
    return type(value).__name__ in names and type(value).__module__.startswith("transformers.")
