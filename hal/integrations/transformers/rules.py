"""transformers' logits processors, as the rules by which hal picks a token on the device."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Sequence

import torch
from torch import Tensor

from hal.jobs.generate.picker import Row
from hal.jobs.generate.sampling import Sampling

_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
"""In the order in which hal applies them, each with its setting."""


def is_library_code(value: Any) -> bool:
    """Whether an object's class is transformers' own or hal's, and so runs none of the caller's code."""
    return type(value).__module__.startswith(("transformers.", "hal."))


def rows_for(
    processors: Sequence[Any], input_ids: Tensor, do_sample: bool, given: Sequence[Any] = ()
) -> tuple[list[Row], list[Any]]:
    """Each prompt with its rules; and the processors that must run on the host before those rules apply.

    The processors that the caller has `given` are among those, since the caller may change them at any token.
    """
    left, sampling = list(processors), Sampling(do_sample=bool(do_sample))
    for name, setting in reversed(_WARPERS.items()):
        if left and _name(left[-1]) == name and _is_ordinary(left[-1]) and left[-1] not in given:
            sampling = replace(sampling, **{setting: getattr(left.pop(), setting)})
    prompts, length = input_ids.tolist(), input_ids.shape[1]
    is_penalty = left and _name(left[0]) == "RepetitionPenaltyLogitsProcessor"
    ignored = getattr(left[0], "prompt_ignore_length", None) if is_penalty else None
    skipped = torch.as_tensor(0 if ignored is None else ignored).expand(len(prompts)).tolist()
    penalized = None if given or max(skipped) > length else _with_penalties(sampling, left, length)
    if penalized is None:
        return [Row(sampling, ids, length) for ids in prompts], left
    return [Row(penalized, ids[count:], length - count) for ids, count in zip(prompts, skipped)], []


def _with_penalties(sampling: Sampling, processors: Sequence[Any], length: int) -> Sampling | None:
    """The rules with these processors too, for a prompt of this length; None if one of them is not among hal's."""
    for index, each in enumerate(processors):
        name = _name(each)
        if name == "RepetitionPenaltyLogitsProcessor" and not index:
            sampling = replace(sampling, repetition_penalty=each.penalty)
        elif name == "SuppressTokensLogitsProcessor":
            sampling = replace(sampling, suppressed=(*sampling.suppressed, *each.suppress_tokens.tolist()))
        elif name in ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"):
            least = each.min_length if hasattr(each, "min_length") else each.prompt_length_to_skip + each.min_new_tokens
            ends = tuple(each.eos_token_id.flatten().tolist())
            if sampling.end_tokens not in ((), ends):
                return None
            sampling = replace(sampling, min_new_tokens=max(least - length, sampling.min_new_tokens), end_tokens=ends)
        else:
            return None
    return sampling


def _name(processor: Any) -> str | None:
    return type(processor).__name__ if is_library_code(processor) else None


def _is_ordinary(warper: Any) -> bool:
    return getattr(warper, "filter_value", -math.inf) == -math.inf and getattr(warper, "min_tokens_to_keep", 1) == 1
