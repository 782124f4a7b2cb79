"""Running transformers' models for generation. This module is a `Library`, where each function is explained."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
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
    past_of,
    windows_of,
)
from hal.integrations.transformers.long_rope import switched_by_token
from hal.integrations.transformers.masks import has_ring_masks, step_mask
from hal.integrations.transformers.tuple_caches import TupleCache, uses_tuples
from hal.integrations.transformers.wrappers import unwrapped
from hal.jobs.generate.library import (
    LAST_POSITION,
    Layers,
    Memory,
    Past,
    StepCache,
    Tokens,
    shape_of,
    tensors_of,
    unsupported_cache_error,
)

_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def encode(model: Any, **inputs: Any) -> dict[str, Any]:
    return dict(unwrapped(model).get_encoder()(**inputs, return_dict=True))


def project(model: Any, states: Tensor) -> Layers:
    """The keys and values come from a first decoder step, the rest of which a compiler removes as dead code."""
    model = unwrapped(model)
    cache = new_cache(model, with_encoder=True) if uses_tuples() else _for_first_token()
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
    cache: StepCache,
    memory: Memory,
    outputs: Sequence[str],
) -> tuple[dict[str, Any], Past]:
    model = unwrapped(model)

    def forward(mask: Any, cache: Any) -> dict[str, Any]:
        with switched_by_token(model, tokens[LAST_POSITION]) if LAST_POSITION in tokens else nullcontext():
            return _forward_at(last, model, tokens, mask, memory, cache, **dict.fromkeys(outputs, True))

    if not (uses_tuples() or cache.right_aligned):
        every, past = _step(model, forward, tokens, start, mask, cache, memory)
    elif "output_attentions" in outputs:
        raise unsupported_cache_error("with this model and this release of transformers, it cannot give attentions")
    else:
        places = (start.amax(0) if start.dim() else start) + torch.arange(shape_of(tokens)[1], device=start.device)
        every, layers = tuple_caches.step(model, forward, places, mask, cache.past.layers, memory.get("cache", {}))
        past = Past(layers, {})
    asked = tuple(name[len("output_") :] for name in outputs)
    more = {name: value for name, value in every.items() if name.endswith(asked) and not name.startswith("encoder")}
    return {"logits": every["logits"], **more}, past


def _step(
    model: Any,
    forward: Callable[[Any, Any], dict[str, Any]],
    tokens: Tokens,
    start: Tensor,
    mask: Tensor,
    cache: StepCache,
    memory: Memory,
) -> tuple[dict[str, Any], Past]:
    from transformers import EncoderDecoderCache

    from hal.integrations.transformers.fixed_cache import Writable, filled

    layers, states = cache.past
    _tie([mask, *tokens.values(), *([] if cache.slots is None else [cache.slots])], 0)
    _tie([*tokens.values()], 1)
    _tie([*([mask] if cache.slots is None else []), *tensors_of(layers), *states.values()], 0)
    _tie([mask[:, None, :], *tensors_of({n: pair for n, pair in layers.items() if n not in cache.windows})], 2)
    _tie(tensors_of({number: layers[number] for number in cache.windows}), 2)
    own = Writable(cache, mask, start, shape_of(tokens)[1])
    given = own.cache
    if memory:
        _tie([mask, memory["states"]], 0)
        _tie([memory["states"][:, None], *tensors_of(memory["cache"])], 0, 2)
        given = EncoderDecoderCache(given, filled(memory["cache"]))
    dtype = model.dtype if cache.windows else torch.float32
    return forward(step_mask(_text_config(model), dtype, mask, cache, own.positions, own.own_mask), given), own.past()


def plain_forward(
    model: Any, tokens: Tokens, mask: Tensor, memory: Memory, wanted: Tensor
) -> tuple[Tensor, Layers, Layers]:
    model = unwrapped(model)
    cache = new_cache(model, with_encoder=bool(memory))
    logits = _forward_at(wanted, model, tokens, mask, memory, cache)["logits"]
    return logits, layers_of(own_part(cache)), layers_of(cache.cross_attention_cache) if memory else {}


def first_forward(model: Any, tokens: Tokens, memory: Memory) -> tuple[Tensor, Past, dict[int, int]]:
    model = unwrapped(model)
    results = _forward(model, tokens, None, memory, None)
    cache = as_cache(results.get(cache_name(model)))
    check_cache(cache)
    past, windows = past_of(own_part(cache)), windows_of(own_part(cache))
    is_ordinary = all(tensor.dim() == 4 and tensor.shape[2] == 1 for tensor in tensors_of(past.layers))
    if not any(past) or not is_ordinary:
        raise unsupported_cache_error("it does not hold one key and one value for each token")
    windows = {number: size for number, size in windows.items() if number in past.layers}
    return results["logits"], past, windows if has_ring_masks(_text_config(model), windows) else {}


def has_fused_attention(model: Any) -> bool:
    return not uses_tuples() and _text_config(model)._attn_implementation == "sdpa"


def max_positions(model: Any) -> int | None:
    limits = (getattr(_text_config(model), name, None) for name in _LIMITS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def model_arguments(tokens: Tokens) -> dict[str, Any]:
    """The tokens as a model's forward takes them."""
    arguments = {name: tensor for name, tensor in tokens.items() if name != LAST_POSITION}
    if "position_ids" in tokens and tokens["position_ids"].dim() == 3:  # Its axes of time, height and width go first.
        arguments["position_ids"] = tokens["position_ids"].permute(2, 0, 1)
    return arguments


def _text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config


def _forward(model: Any, tokens: Tokens, mask: Any, memory: Memory, cache: Any, **more: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    arguments: dict[str, Any] = {**model_arguments(tokens), "attention_mask": mask}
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
