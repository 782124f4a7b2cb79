"""The parts of generation that are compiled, each as a function of the model and of tensors."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from hal._torch.tracing import assume
from hal.integrations.transformers import tuple_caches
from hal.integrations.transformers.caches import (
    Layers,
    as_cache,
    cache_name,
    check_cache,
    layers_of,
    new_cache,
    own_part,
    tensors_of,
    unsupported_cache_error,
)
from hal.integrations.transformers.tuple_caches import TupleCache, uses_tuples

Tokens = Mapping[str, Tensor]
"""What the decoder takes for each token, as [rows, tokens, ...]: `input_ids`, `position_ids` and the like."""
Memory = Mapping[str, Any]
"""The encoder's "states", perhaps their "mask", and the "cache" of keys and values that cross-attention makes of them.

It is empty for a model that has no encoder.
"""
_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def encode(model: Any, **inputs: Any) -> dict[str, Any]:
    """The encoder's results."""
    return dict(model.get_encoder()(**inputs, return_dict=True))


def project(model: Any, states: Tensor) -> Layers:
    """Cross-attention's keys and values. They come from a first step, of which a compiler keeps no more."""
    cache = new_cache(with_encoder=True) if uses_tuples() else _for_first_token()
    tokens = {"input_ids": states.new_zeros((states.shape[0], 1), dtype=torch.long)}
    _forward(model, tokens, None, {"states": states}, cache)
    pairs = ((number, layer) for number, layer in enumerate(cache.cross_attention_cache.layers))
    return {number: (layer.keys.clone(), layer.values.clone()) for number, layer in pairs if layer.keys is not None}


def _for_first_token() -> Any:
    from transformers import EncoderDecoderCache

    from hal.integrations.transformers.fixed_cache import for_first_token

    return EncoderDecoderCache(for_first_token(), for_first_token())


def decode(
    model: Any,
    tokens: Tokens,
    mask: Tensor,
    start: Tensor,
    last: Tensor,
    cache: Layers,
    memory: Memory,
    outputs: Sequence[str],
) -> tuple[dict[str, Any], Layers, list[Tensor]]:
    """Write tokens into the cache from `start` on. Gives the `last` one's logits, and then the cache and the memory.

    The mask is as long as the cache. `outputs` names flags such as "output_attentions".
    """
    first, crossing = next(iter(tokens.values())), memory.get("cache", {})
    places = start + torch.arange(first.shape[1], device=start.device)

    def forward(mask: Tensor, cache: Any) -> dict[str, Any]:
        return _forward_at(last, model, tokens, mask, memory, cache, **dict.fromkeys(outputs, True))

    if not uses_tuples():
        every, written = _step(forward, tokens, places, start, mask, cache, memory)
    elif "output_attentions" in outputs:
        raise unsupported_cache_error("with this release of transformers, it cannot give attentions")
    else:
        every, written = tuple_caches.step(model, forward, places, mask, cache, crossing)
    asked = tuple(name[len("output_") :] for name in outputs)
    more = {name: value for name, value in every.items() if name.endswith(asked) and not name.startswith("encoder")}
    return {"logits": every["logits"], **more}, written, [tensor.clone() for tensor in memory_tensors(memory)]


def _step(
    forward: Callable[[Tensor, Any], dict[str, Any]],
    tokens: Tokens,
    places: Tensor,
    start: Tensor,
    mask: Tensor,
    cache: Layers,
    memory: Memory,
) -> tuple[dict[str, Any], Layers]:
    from transformers import EncoderDecoderCache

    from hal.integrations.transformers.fixed_cache import filled, writable

    _tie([mask, *tokens.values()], 0)
    _tie([*tokens.values()], 1)
    _tie([mask[:, None, :], *tensors_of(cache)], 0, 2)
    own = given = writable(cache, places, start, mask.shape[1])
    if memory:
        _tie([mask, memory["states"]], 0)
        _tie([memory["states"][:, None], *tensors_of(memory["cache"])], 0, 2)
        given = EncoderDecoderCache(own, filled(memory["cache"]))
    return forward(mask, given), {number: (own.layers[number].keys, own.layers[number].values) for number in cache}


def at_once(model: Any, tokens: Tokens, mask: Tensor, memory: Memory, wanted: Tensor) -> tuple[Tensor, Any]:
    """The reference for `decode`: the logits at the `wanted` places of one ordinary forward, and its cache."""
    cache = new_cache(with_encoder=bool(memory))
    return _forward_at(wanted, model, tokens, mask, memory, cache)["logits"], cache


def own_layers(model: Any, tokens: Tokens, memory: Memory) -> Layers:
    """The cache that the model makes for itself for one token; or raise, if hal cannot carry it."""
    cache = as_cache(_forward(model, tokens, None, memory, None).get(cache_name(model)))
    check_cache(cache)
    layers = layers_of(own_part(cache))
    if not layers or any(tensor.dim() != 4 or tensor.shape[2] != 1 for tensor in tensors_of(layers)):
        raise unsupported_cache_error("it does not hold one key and one value for each token")
    return layers


def memory_tensors(memory: Memory) -> list[Tensor]:
    """In the order of a flat call."""
    return [tensor for name, value in memory.items() for tensor in (tensors_of(value) if name == "cache" else [value])]


def max_positions(model: Any) -> int | None:
    """How many tokens the decoder was made for, if its config says."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    limits = (getattr(config, name, None) for name in _LIMITS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _forward(model: Any, tokens: Tokens, mask: Tensor | None, memory: Memory, cache: Any, **more: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    arguments: dict[str, Any] = {**tokens, "attention_mask": mask}
    if memory:
        arguments = {f"decoder_{name}": value for name, value in arguments.items()}
        arguments.update(encoder_outputs=BaseModelOutput(memory["states"]), attention_mask=memory.get("mask"))
    if cache is not None and _takes(model, "cache_position"):
        first = next(iter(tokens.values()))
        arguments["cache_position"] = cache.get_seq_length() + torch.arange(first.shape[1], device=first.device)
    name = cache_name(model)
    arguments[name] = cache.for_model(model) if isinstance(cache, TupleCache) else cache
    given = {key: value for key, value in arguments.items() if value is not None}
    results = model(**given, **more, use_cache=True, return_dict=True)
    if isinstance(cache, TupleCache):
        cache.take(results[name])
    return results


def _forward_at(wanted: Tensor, model: Any, *arguments: Any, **more: Any) -> dict[str, Any]:
    """With the logits of these places alone."""
    if _takes(model, "logits_to_keep"):
        return dict(_forward(model, *arguments, **more, logits_to_keep=wanted))
    result = _forward(model, *arguments, **more)
    return {**result, "logits": result.logits[:, wanted]}


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _tie(tensors: Sequence[Tensor], *dims: int) -> None:
    """Once the tracer knows that these sizes are equal, it can tell that the layers are alike."""
    for tensor in tensors[1:]:
        for dim in dims:
            assume(tensor.shape[dim] == tensors[0].shape[dim])
