"""transformers' own caches: which of them hal can carry, and their tensors."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from hal.integrations.transformers.tuple_caches import TupleCache, uses_tuples
from hal.jobs.generate.library import Layers, Past, unsupported_cache_error

CACHE_NAMES = ("cache", "past_key_values")
"""transformers has renamed the argument."""
_CACHES = ("DynamicCache", "StaticCache")
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "DummyLayer")
_STATE_LAYERS = (
    "LinearAttentionLayer",
    *(f"LinearAttentionAnd{kind}AttentionLayer" for kind in ("Full", "SlidingWindow")),
)
_COMPRESSED_LAYERS = ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
COMPRESSED, TAILS = "compressed_states", "compression_tails"
"""Sparse attention keeps an entry for each group of tokens, and the tokens of the group that is not yet full."""
_STATE_KINDS = ("conv_states", "recurrent_states", TAILS)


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
    """Raise unless the cache holds keys and values for each token, or recurrent states, and nothing else."""
    cache = own_part(cache)
    if isinstance(cache, TupleCache):
        return
    if not _is_among(cache, _CACHES) or not hasattr(cache, "layers"):
        raise unsupported_cache_error("it returns none" if cache is None else f"it is a {type(cache).__name__}")
    for number, layer in enumerate(cache.layers):
        if not _is_among(layer, _LAYERS + _STATE_LAYERS + _COMPRESSED_LAYERS):
            raise unsupported_cache_error(
                f"layer {number} is a {type(layer).__name__}, which holds more than keys, values and states"
            )


def layers_of(cache: Any) -> Layers:
    """The layers that hold any tokens. A sliding window holds only the last tokens."""
    layers: Layers = {}
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None and (length := int(layer.get_seq_length())):
            layers[number] = layer.keys[:, :, :length], layer.values[:, :, :length]
        for key, entries in getattr(layer, COMPRESSED, {}).items():  # No group has less than one token.
            room = int(cache.get_seq_length()) - entries.shape[1]
            layers[f"{COMPRESSED}.{number}.{key}"] = (torch.nn.functional.pad(entries, (0, 0, 0, room))[:, None],)
    return layers


def past_of(cache: Any) -> Past:
    """The layers that hold any tokens, and the states."""
    states = {
        f"{kind}.{number}.{key}": state
        for number, layer in enumerate(cache.layers)
        for kind in _STATE_KINDS
        for key, state in getattr(layer, kind, {}).items()
        if state is not None
    }
    return Past(layers_of(cache), states)


def place_of(name: str) -> tuple[str, int, Any]:
    """From the name of a tensor in a `Past`: the layer's dict that has it, the layer's number, and its key there."""
    kind, number, key = name.split(".")
    return kind, int(number), int(key) if key.isdigit() else key


def windows_of(cache: Any) -> dict[int, int]:
    """By layer, the sliding window that it keeps."""
    return {
        number: layer.sliding_window for number, layer in enumerate(cache.layers) if hasattr(layer, "sliding_window")
    }


def keeps_every_token(cache: Any) -> bool:
    """Whether no layer of the cache is a sliding window."""
    return not any(getattr(layer, "is_sliding", False) for layer in cache.layers)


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


def new_cache(model: Any, with_encoder: bool = False) -> Any:
    """An empty cache that keeps every token."""
    if uses_tuples():
        return TupleCache(with_encoder=with_encoder)
    from transformers import DynamicCache, EncoderDecoderCache

    if with_encoder:
        return EncoderDecoderCache(DynamicCache(), DynamicCache())
    if not hasattr(DynamicCache, "update_conv_state"):
        return DynamicCache()
    from transformers import cache_utils

    own = DynamicCache(config=model.config)
    if not any(hasattr(layer, "conv_states") or hasattr(layer, COMPRESSED) for layer in own.layers):
        return DynamicCache()
    for number in windows_of(own):
        kind = getattr(
            cache_utils,
            type(own.layers[number]).__name__.replace("SlidingWindowAtt", "FullAtt").replace("SlidingWindow", ""),
        )
        own.layers[number] = kind(number_of_states=getattr(own.layers[number], "number_of_states", 1))
    return own


def refill(cache: Any, past: Past, length: int) -> None:
    """Make the cache hold just this, which comes from `length` tokens."""
    layers = {number: pair for number, pair in past.layers.items() if isinstance(number, int)}
    if isinstance(cache, TupleCache):
        cache.take([*layers.values()])
        return
    for layer in cache.layers:
        if hasattr(layer, "max_cache_len") or hasattr(layer, "conv_states"):
            layer.reset()
        elif getattr(layer, "keys", None) is not None:  # Older releases reset a layer by zeroing it.
            layer.keys, layer.values, layer.is_initialized, layer.cumulative_length = None, None, False, 0
    for number, (keys, values) in layers.items():
        cache.update(keys, values, number)
        if getattr(cache.layers[number], "record_past", False):  # Such a sliding window is cut only when asked.
            cache.layers[number].crop(0)
    entries = {name: tensors[0][:, 0] for name, tensors in past.layers.items() if name not in layers}
    for name, tensor in {**entries, **past.states}.items():
        kind, number, key = place_of(name)
        if kind in (COMPRESSED, TAILS):
            getattr(cache.layers[number], kind)[key] = tensor
        else:
            update = cache.update_conv_state if kind == "conv_states" else cache.update_recurrent_state
            update(tensor, number, key, conv_kernel_size=tensor.shape[-1])
            cache.layers[number].cumulative_length_linear.fill_(length)


def _is_among(value: Any, names: tuple[str, ...]) -> bool:
    return type(value).__name__ in names and type(value).__module__.startswith("transformers.")
