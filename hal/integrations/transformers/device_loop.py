"""Greedy search and sampling with the token picked on the device, in the place of transformers' loop."""

from __future__ import annotations

from contextlib import closing
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hal.integrations.transformers.arguments import Forward
from hal.integrations.transformers.generation import Generation
from hal.integrations.transformers.rules import is_library_code, rows_for
from hal.integrations.transformers.saved import own_generation_code
from hal.jobs.generate.library import shape_of
from hal.jobs.generate.loop import DecodingLoop
from hal.jobs.generate.programs import runs_ahead

LOOP_SETTINGS = ("synced_gpus", "streamer")
"""The arguments of transformers' loop that are neither in `Search` nor for the model."""


class Search(NamedTuple):
    """The arguments of transformers' `_sample`."""

    input_ids: Tensor
    logits_processor: Any
    stopping_criteria: Any
    generation_config: Any
    arguments: dict[str, Any]

    def rehearse(self, generation: Generation, loop: Callable[..., Any]) -> list[Forward]:
        """See `Generation.rehearse`."""
        arguments = {name: value for name, value in self.arguments.items() if name not in LOOP_SETTINGS}
        return generation.rehearse(loop, self.input_ids, self.generation_config, arguments)


def rereads_at(model: Any) -> int | None:
    """Past so many tokens, Phi-3 and its kin drop their cache, and read all of their tokens again."""
    is_own = "prepare_inputs_for_generation" in own_generation_code(model, "transformers.generation.")
    return getattr(model.config, "original_max_position_embeddings", None) if is_own else None


def search_on_device(generation: Generation, loop: Callable[..., Any], search: Search) -> Tensor | None:
    """The sequences that transformers' `loop` would give; or None, with nothing changed, if it has to run itself."""
    config, criteria, length = search.generation_config, search.stopping_criteria, search.input_ids.shape[1]
    rows, on_host = rows_for(search.logits_processor, search.input_ids, config.do_sample, generation.given_processors)
    if on_host or not _is_plain_search(generation, search):
        return None
    try:
        first, second = search.rehearse(generation, loop)
    except Exception:  # The loop itself will meet the same error, and knows what to do then.
        return None
    takes_one_token = shape_of(second.tokens)[1] == 1 and second.cache is first.cache
    if not takes_one_token or (second.rest and not generation.model.config.is_encoder_decoder):
        return None
    with generation.steps.unwatched():
        try:
            decoder, first = generation.decoder_for(first)
            if decoder is None or not decoder.cache.layout.vocabulary:
                return None
            decoder.feed(first.tokens, first.mask, kept=0)
        except Exception as error:
            if generation.falls_back(error, first.cache):
                return None
            raise
        streamer = search.arguments.get("streamer")
        callbacks = not all(map(is_library_code, [*criteria, *filter(None, [streamer])]))
        # The caller's code may change the model or draw numbers, and a step on a recurrent state cannot be taken back.
        may_wait = callbacks or (generation.passed and decoder.cache.layout.is_recurrent)
        ahead = runs_ahead(decoder.programs.dispatcher) and not may_wait
        tokens = DecodingLoop(decoder, rows, second.tokens, second.mask, ahead).tokens(criteria.max_length - length)
        with closing(tokens):
            ids = _until_stopped(search, tokens, search.input_ids if callbacks else search.input_ids.cpu())
    if streamer is not None:
        streamer.end()
    return ids.to(search.input_ids.device)


def _is_plain_search(generation: Generation, search: Search) -> bool:
    """Whether the loop would do nothing but add tokens to one cache, up to a known length, and return them."""
    model, (rows, length), limit = generation.model, search.input_ids.shape, search.stopping_criteria.max_length
    if (
        search.generation_config.return_dict_in_generate
        or search.arguments.get("synced_gpus")
        or type(limit) is not int
    ):
        return False
    has_own_loop = own_generation_code(model) or "_sample" in own_generation_code(model, "transformers.generation.")
    drops_its_cache = length <= (rereads_at(model) or -1) < limit
    pads_a_passed_cache = generation.passed and rows > 1  # The loop goes on feeding a row that has ended.
    return not (has_own_loop or drops_its_cache or pads_a_passed_cache)


def _until_stopped(search: Search, steps: Any, ids: Tensor) -> Tensor:
    """Add each step's tokens to the ids. A row that has stopped gets padding, if there are end tokens."""
    criteria, streamer = search.stopping_criteria, search.arguments.get("streamer")
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    padding, stopped = int(search.generation_config._pad_token_tensor) if pads else 0, [False] * len(ids)
    for step in steps:
        tokens = torch.tensor([padding if pads and is_over else token for token, is_over in zip(step, stopped)])
        ids = torch.cat([ids, tokens.to(ids.device)[:, None]], 1)
        stopped = [was or now for was, now in zip(stopped, criteria(ids, None).tolist())]
        if streamer is not None:
            streamer.put(tokens)
        if all(stopped):
            break
    return ids
