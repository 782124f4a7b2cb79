"""Running transformers' models for generation. This module is a `Library`, where each function is explained."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal._torch.tracing import assume
from hal.integrations.transformers import tuple_caches
from hal.integrations.transformers.caches import (
    as_cache,
    cache_name,
    check_cache,
    layers_of,
    new_cache,
    own_part,
)
from hal.integrations.transformers.tuple_caches import TupleCache, uses_tuples
from hal.jobs.generate.library import Layers, Memory, Tokens, tensors_of, unsupported_cache_error

_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def encode(model: Any, **inputs: Any) -> dict[str, Any]:
    return dict(model.get_encoder()(**inputs, return_dict=True))


def project(model: Any, states: Tensor) -> Layers:
    """The keys and values come from a first decoder step, the rest of which a compiler removes as dead code."""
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
) -> tuple[dict[str, Any], Layers]:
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
    return {"logits": every["logits"], **more}, written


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


def plain_forward(
    model: Any, tokens: Tokens, mask: Tensor, memory: Memory, wanted: Tensor
) -> tuple[Tensor, Layers, Layers]:
    cache = new_cache(with_encoder=bool(memory))
    logits = _forward_at(wanted, model, tokens, mask, memory, cache)["logits"]
    return logits, layers_of(own_part(cache)), layers_of(cache.cross_attention_cache) if memory else {}


def own_layers(model: Any, tokens: Tokens, memory: Memory) -> Layers:
    cache = as_cache(_forward(model, tokens, None, memory, None).get(cache_name(model)))
    check_cache(cache)
    layers = layers_of(own_part(cache))
    if not layers or any(tensor.dim() != 4 or tensor.shape[2] != 1 for tensor in tensors_of(layers)):
        raise unsupported_cache_error("it does not hold one key and one value for each token")
    return layers


def max_positions(model: Any) -> int | None:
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
    """The model's outputs, with the logits of the `wanted` positions alone."""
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
