"""Vision-language models: the programs that turn a prompt's pictures into what the decoder takes."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any, Mapping

import torch
from torch import Tensor

from hal._torch.eager import tree_flatten
from hal._torch.patches import patched_attributes
from hal.compiler.example_trials import example_trials
from hal.compiler.job import Job, define_job
from hal.frontend.entries import Entry
from hal.frontend.known_values import known_values
from hal.frontend.tensors import padded
from hal.integrations.transformers.arguments import Forward
from hal.integrations.transformers.caches import cache_name, past_of, refill
from hal.integrations.transformers.compiled import CompiledSteps
from hal.integrations.transformers.steps import model_arguments
from hal.integrations.transformers.wrappers import unwrapped
from hal.jobs.generate.jobs import ONCE_PER_PROMPT
from hal.jobs.generate.library import Tokens, map_layers, shape_of
from hal.jobs.generate.sizes import ENCODER_LENGTHS

FEATURES, EMBED = "features", "embed"
"""The names of the entries, as artifacts store them."""
_MOST_SIZES = 256
"""A tensor of up to this many integers holds pictures' sizes, on which the model's Python code depends."""

_lock = threading.RLock()
"""A backend that runs the model's own Python may do so in several threads."""


def has_towers(model: Any) -> bool:
    """Whether the model has more than its decoder, such as a vision encoder."""
    return model.config.get_text_config(decoder=True) is not model.config


def feature_inputs(method: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The call of `FEATURES` that stands for the model's `get_image_features`, or another such method."""

    def holds_sizes(value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) and value.numel() <= _MOST_SIZES

    sizes = {name: value.tolist() for name, value in arguments.items() if holds_sizes(value)}
    return {"method": method, "sizes": sizes, **{name: each for name, each in arguments.items() if name not in sizes}}


def embedded(steps: CompiledSteps, model: Any, forward: Forward) -> Tokens | None:
    """The prompt's tokens as embeddings, with the pictures' in their places.

    None if the decoder gets more than that from the pictures, as when their tokens attend to later ones.
    """
    if "input_ids" not in forward.tokens:
        return None
    rows, count = shape_of(forward.tokens)
    length = ENCODER_LENGTHS.round_up(count)
    tokens = {name: padded(each, (rows, length, *each.shape[2:])) for name, each in forward.tokens.items()}
    tokens["input_ids"][:, count:] = _text_token(model)
    embeddings = steps.call(EMBED, {"tokens": tokens, "rest": forward.rest})["embeddings"]
    others = {name: each for name, each in forward.tokens.items() if name != "input_ids"}
    return {"inputs_embeds": embeddings[:, :count], **others} if embeddings.dim() == 3 else None


def read_whole(steps: CompiledSteps, model: Any, forward: Forward) -> dict[str, Any]:
    """Run the prompt as one compiled forward, and fill the cache. A first prompt is padded, on the left."""
    count, cache, name = shape_of(forward.tokens)[1], forward.cache.leave_device(), cache_name(model)
    is_padded = not (forward.cache.get_seq_length() or forward.outputs) and "position_ids" in forward.tokens
    padding = ENCODER_LENGTHS.round_up(count) - count if is_padded else 0

    def left_padded(tensor: Tensor, value: int = 0) -> Tensor:
        return torch.cat([tensor.new_full((len(tensor), padding, *tensor.shape[2:]), value), tensor], 1)

    tokens = {name: left_padded(t, _text_token(model) * (name == "input_ids")) for name, t in forward.tokens.items()}
    arguments = {**model_arguments(tokens), "attention_mask": left_padded(forward.mask), **forward.rest}
    arguments.update(dict.fromkeys(forward.outputs, True), use_cache=True, logits_to_keep=forward.kept or count)
    results = steps.forward(**arguments, **({} if is_padded else {name: cache}))
    if is_padded:

        def real(tensor: Tensor) -> Tensor:  # A sliding window has kept only the last tokens.
            return torch.nn.functional.pad(tensor, (0, 0, count - tensor.shape[2], 0))

        past = past_of(results[name])
        refill(cache, past._replace(layers=map_layers(past.layers, real)), count)
    return {key: value for key, value in results.items() if key != name}


def _features(model: Any, method: str, sizes: Mapping[str, Any], **arguments: Any) -> Any:
    model = unwrapped(model)
    device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
    with known_values(sizes, device) as tensors:
        return getattr(model.base_model, method)(**arguments, **tensors)


def _decoder_arguments(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What the model passes to its decoder, which is not run. Empty unless that is one call, with keywords alone."""
    from transformers.modeling_outputs import BaseModelOutputWithPast

    seen: list[dict[str, Any]] = []

    def record(*args: Any, **kwargs: Any) -> Any:
        seen.append({} if args else kwargs)
        return BaseModelOutputWithPast(kwargs.get("inputs_embeds"))

    # The model may fail on that result. What it computes from it is dead code.
    with _lock, patched_attributes(model.get_decoder(), {"forward": record}), suppress(AttributeError, TypeError):
        model(**arguments, use_cache=False, logits_to_keep=1)
    return seen[0] if len(seen) == 1 else {}


def _embed(model: Any, tokens: Tokens, rest: Mapping[str, Any]) -> dict[str, Tensor]:
    """The embeddings; or a tensor of one dimension, unless they stand for the pictures wholly."""
    model, arguments = unwrapped(model), model_arguments(tokens)
    arguments["attention_mask"] = torch.ones_like(tokens["input_ids"])
    seen = _decoder_arguments(model, {**arguments, **rest})
    embeddings, own = seen.pop("inputs_embeds", None), {id(each) for each in arguments.values()}
    if embeddings is not None and all(id(each) in own for each in tree_flatten(seen)[0] if isinstance(each, Tensor)):
        again = _decoder_arguments(model, {**arguments, "input_ids": None, "inputs_embeds": embeddings})
        if again.get("inputs_embeds") is embeddings:
            return {"embeddings": again["inputs_embeds"]}
    return {"embeddings": tokens["input_ids"][0, :1].clone()}


def _text_token(model: Any) -> int:
    """A token that stands for no picture."""
    special = {value for name, value in vars(model.config).items() if "token" in name and isinstance(value, int)}
    return min(set(range(len(special) + 1)) - special)


for _name, _function in ((FEATURES, _features), (EMBED, _embed)):
    define_job(_name, lambda call: Job(example_trials, hints=ONCE_PER_PROMPT), Entry(_function))
