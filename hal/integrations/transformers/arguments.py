"""The arguments that transformers' loop passes to a model's forward, in the terms of hal's steps."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor

from hal.errors import InputError
from hal.integrations.transformers.carried_cache import CarriedCache
from hal.jobs.generate.library import LAST_POSITION, Tokens, unsupported_cache_error

SETTLED = ("use_cache", "return_dict", "cache_position", "tokenizer", "assistant_tokenizer")
"""hal sets the first three itself. The loop passes the tokenizers on, though they are not for the model."""
_PER_TOKEN = (
    *("input_ids", "inputs_embeds", "position_ids"),
    *("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"),
)
_OUTPUTS = ("output_hidden_states", "output_attentions")


class Forward(NamedTuple):
    """One forward that the loop asks for."""

    tokens: Tokens
    mask: Tensor
    cache: CarriedCache
    kept: Any
    """How many of the last tokens' logits it wants; 0 for all."""
    outputs: list[str]
    rest: dict[str, Any]
    """The other arguments: an encoder's, or pictures."""


def read_forward(arguments: Mapping[str, Any], cache: CarriedCache, prefix: str, has_long_rope: bool) -> Forward:
    """`prefix` begins the names of the decoder's arguments."""
    rest = {name: value for name, value in given(arguments).items() if name not in SETTLED}
    tokens = {name: rest.pop(prefix + name) for name in _PER_TOKEN if prefix + name in rest}
    mask = rest.pop(f"{prefix}attention_mask", None)
    kept = rest.pop("logits_to_keep", rest.pop("num_logits_to_keep", 0))  # The library has renamed it.
    outputs = [name for name in _OUTPUTS if rest.pop(name, False)]
    tokens, mask = _checked(tokens, mask, cache.get_seq_length())
    if has_long_rope and "position_ids" in tokens:
        tokens[LAST_POSITION] = tokens["position_ids"].max().expand(tokens["position_ids"].shape[:2])
    return Forward(tokens, mask, cache, kept, outputs, rest)


def given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that ask for anything."""
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and value is not False and not (isinstance(value, dict) and not value)
    }


def _checked(tokens: dict[str, Tensor], mask: Tensor | None, length: int) -> tuple[dict[str, Tensor], Tensor]:
    """The tokens and the mask in one form for every call: int64, and all with the same batch size."""
    first = next(iter(tokens.values()), None)
    if first is None or first.dim() < 2 or not first.numel():
        raise InputError("there are no tokens to generate from", help="give a prompt of at least one token")
    rows, count = first.shape[:2]
    for name, tensor in {**tokens, "attention_mask": mask}.items():
        if name == "position_ids" and tokens[name].dim() == 3:  # It has axes for time, height and width.
            tokens[name] = tokens[name].permute(1, 2, 0)
        elif tensor is not None and tensor.dim() != (3 if name == "inputs_embeds" else 2):
            raise unsupported_cache_error(f"its {name} has {tensor.dim()} dimensions")
    if mask is not None and mask.shape != (rows, length + count):
        message = f"the attention mask is {list(mask.shape)}, and there are {rows} rows of {length + count} tokens"
        raise InputError(message, help="give it a place for each token, those in a cache too")
    own = {name: (t if t.is_floating_point() else t.long()).expand(rows, *t.shape[1:]) for name, t in tokens.items()}
    return own, torch.ones(rows, length + count, dtype=torch.long, device=first.device) if mask is None else mask.long()
