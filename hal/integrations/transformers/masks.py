"""The attention mask that a model gets in one step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal.jobs.generate.library import StepCache

_FULL, _SLIDING = "full_attention", "sliding_attention"


def has_ring_masks(config: Any, windows: dict[int, int]) -> bool:
    """Whether `step_mask` can stand in for the model's own masks: its layers are plain, and have one window."""
    kinds = getattr(config, "layer_types", None) or [_SLIDING]
    is_sliding = set(windows.values()) == {getattr(config, "sliding_window", None)}
    return is_sliding and {*kinds} <= {_FULL, _SLIDING} and config._attn_implementation in ("sdpa", "eager")


def wrapped(positions: Tensor, size: int) -> Tensor:
    """Where positions, none of them negative, fall in a ring buffer. More backends have `fmod` than `remainder`."""
    return torch.fmod(positions, size)


def step_mask(config: Any, dtype: torch.dtype, mask: Tensor, cache: StepCache, positions: Tensor, own: Any) -> Any:
    """`mask` covers the cache's capacity. `positions` are those of the step's tokens, and `own()` gives their mask."""
    if cache.past.states:  # Recurrent layers take their mask from the last columns.
        return torch.cat([mask, own()], 1) if cache.past.layers else own()
    if not cache.windows:
        return mask
    number, window = next(iter(cache.windows.items()))
    size = cache.past.layers[number][0].shape[2]
    queries, last = positions[:, :, None], positions[:, -1:]
    entries = torch.arange(size, device=mask.device)
    in_ring = last - wrapped(last + size - entries, size)  # The position that each entry holds.
    is_token = (in_ring >= 0) & (mask.gather(1, wrapped(in_ring.clamp(min=0), mask.shape[1])) != 0)
    keys = in_ring[:, None]
    shown = {_SLIDING: is_token[:, None] & (keys <= queries) & (keys > queries - window)}
    shown[_FULL] = (mask[:, None] != 0) & (torch.arange(mask.shape[1], device=mask.device) <= queries)
    masks = {kind: each[:, None] for kind, each in shown.items()}
    if config._attn_implementation == "eager":
        zero = torch.zeros((), dtype=dtype, device=mask.device)
        masks = {kind: torch.where(each, zero, torch.finfo(dtype).min) for kind, each in masks.items()}
    return masks if getattr(config, "layer_types", None) else masks[_SLIDING]
