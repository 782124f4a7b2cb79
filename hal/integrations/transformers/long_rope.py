"""LongRoPE, whose frequencies switch once a forward's highest position is past the length of pretraining.

transformers takes that position from the whole batch, and keeps its choice in a buffer. A step is only a chunk of a
forward, and its rows may be unrelated. So each token brings its own `LAST_POSITION`, and both choices are computed.
"""

from __future__ import annotations

import functools
import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from hal._torch.eager import buffers_of
from hal._torch.patches import patched_attributes

_lock = threading.RLock()
"""A backend that runs the model's own Python may do so in several threads."""


def switch_of(model: nn.Module) -> int | None:
    """The most tokens for which the model uses its short frequencies; None if it has no LongRoPE."""
    return next((_switch(rotary) for rotary in _rotaries(model)), None)


@contextmanager
def switched_by_token(model: nn.Module, last_position: Tensor) -> Iterator[None]:
    """Within the block, each token gets the frequencies for its own last position."""
    with _lock, ExitStack() as stack:
        for rotary in _rotaries(model):
            forward = functools.partial(_forward, rotary, rotary.forward, last_position)
            stack.enter_context(patched_attributes(rotary, {"forward": forward}))
        yield


def _forward(rotary: Any, own: Callable[..., Any], last_position: Tensor, x: Tensor, position_ids: Tensor) -> Any:
    switch, buffers = _switch(rotary), buffers_of(rotary)
    kept = dict(buffers)
    try:
        buffers["inv_freq"] = kept["inv_freq"].clone()
        with patched_attributes(rotary, {"long_inv_freq": getattr(rotary, "long_inv_freq", None)}):
            short = own(x, position_ids.clamp(max=switch - 1))
            long = own(x, torch.cat([position_ids, torch.full_like(position_ids[:, :1], switch)], 1))
    finally:
        buffers.update(kept)
    is_long = (last_position >= switch)[..., None]
    return tuple(torch.where(is_long, one[:, :-1], other) for one, other in zip(long, short))


def _rotaries(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if vars(module).get("rope_type") == "longrope"]


def _switch(rotary: Any) -> int:
    settings = getattr(rotary.config, "rope_parameters", None) or vars(rotary.config)
    return int(settings.get("original_max_position_embeddings", rotary.config.max_position_embeddings))
