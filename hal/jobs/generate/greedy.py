"""Greedy decoding with the token picked on the device, so that each step can be launched before the last is read."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor

from hal.compiler.example_trials import example_trials
from hal.compiler.job import Job, Role
from hal.compiler.reference import Reference
from hal.frontend.calls import Call
from hal.frontend.examples import index_bound
from hal.frontend.isolation import private_rng
from hal.jobs.generate.cache import KeyValueCache
from hal.jobs.generate.decoder import Decoder
from hal.jobs.generate.jobs import decode_job, roles_by_argument
from hal.jobs.generate.library import Layers, Library, Tokens
from hal.jobs.generate.sizes import Sizes
from hal.jobs.generate.trials import DECODE_STEPS, RandomText, sizes_of
from hal.runtime.buffer import Buffer
from hal.runtime.variant import Variant
from hal.verify.trials import Trial, Verdict

GREEDY = "greedy"
_ROLES = {
    **dict.fromkeys(["tokens", "last", "memory"], Role.RESIDENT),
    **dict.fromkeys(["mask", "start", "cache"], Role.DONATED),
}


def decode_and_pick(
    library: Library, model: Any, tokens: Tokens, mask: Tensor, start: Tensor, **rest: Any
) -> tuple[Tokens, Tensor, Tensor, Layers]:
    """One decode step, which gives the next step's tokens, mask, start and cache."""
    outputs, cache = library.decode(model, tokens, mask, start, **rest)
    following = {name: tensor[:, -1:] + (name == "position_ids") for name, tensor in tokens.items()}
    following["input_ids"] = outputs["logits"].argmax(-1)
    is_next = torch.arange(mask.shape[1], device=mask.device) == start + 1
    return following, mask.masked_fill(is_next, 1), start + 1, cache


def greedy_job(library: Library, call: Call) -> Job:
    """The decode job, with every argument and result as a buffer. The tokens are not donated, so they can be read."""
    return replace(
        decode_job(library, call),
        trials=functools.partial(_trials, library),
        roles=roles_by_argument(call, _ROLES),
        resident_results=range(len(call.arguments()[1]["tokens"])),
        typical_results=lambda reference: (),  # The prefill job has measured the quantization.
    )


def greedy_tokens(decoder: Decoder, tokens: Tokens, mask: Tensor, count: int) -> Iterator[Buffer]:
    """Feed one token for each row, and then each token that is picked. Gives `count` buffers of token ids.

    The mask covers the tokens so far and the new one. A buffer may have further rows, which are padding.
    """
    sizes = decoder.planner().decode(decoder.length + count)
    chain = _Chain(decoder.cache, sizes, tokens, mask)
    for _ in range(count):
        yield decoder.run(GREEDY, sizes, tokens, (), chain.step)


class _Chain:
    """Passes each step's results on to the next step."""

    def __init__(self, cache: KeyValueCache, sizes: Sizes, tokens: Tokens, mask: Tensor) -> None:
        self._cache, self._names = cache, list(tokens)
        self._inputs = [Buffer(tensor) for tensor in cache.data_for(sizes, tokens, mask)]

    def step(self, variant: Variant) -> Buffer:
        cache, count = self._cache, len(self._names)
        self._inputs[:count] = variant.run([*self._inputs, *cache.buffers, *cache.memory])[:count]
        cache.length += 1
        return self._inputs[self._names.index("input_ids")]


def _trials(library: Library, reference: Reference, variant: Variant) -> Iterable[Trial]:
    """In one ordinary forward over the picked tokens, each must have the largest logit, within the tolerance."""
    if not reference.source.live:  # An artifact has no forward that gives logits, so its graph is the reference.
        return example_trials(reference, variant)
    sizes, vocabulary = sizes_of(reference), index_bound("input_ids", reference.source.model)
    text = RandomText(library, reference, sizes, [1] * DECODE_STEPS, vocabulary)

    def largest(precision: torch.dtype | None) -> list[Tensor]:
        return [logits.amax(-1) for logits in text.eager_logits(precision)]

    def compare(seed: int) -> Verdict:
        text.draw(seed)
        cache, first = text.new_cache(), {name: each[:, text.past :][:, :1] for name, each in text.tokens.items()}
        cache.resize(sizes)
        chain = _Chain(cache, sizes, first, text.mask)
        with private_rng(enabled=reference.run.uses_rng):
            picked = [chain.step(variant).read().to(text.mask.device) for _ in text.ends[1:]]
        text.tokens["input_ids"][:, text.past + 1 :] = torch.cat(picked, 1)[:, :-1]
        logits = text.eager_logits(None)
        of_picked = [each.gather(-1, ids[..., None])[..., 0] for each, ids in zip(logits, picked)]
        return text.judge(lambda: of_picked, [each.amax(-1) for each in logits], largest)

    return [Trial(compare)]
