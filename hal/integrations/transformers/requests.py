"""From a prompt and the settings of `generate` to an engine's request."""

from __future__ import annotations

import math
import numbers
from dataclasses import replace
from typing import Any, Callable, Mapping, NamedTuple, NoReturn

import torch
from torch import Tensor

from hal.errors import HalError, IncompatibleConfigError, InputError, summarize
from hal.integrations.transformers.arguments import Forward
from hal.integrations.transformers.device_loop import LOOP_SETTINGS, Search, rereads_at
from hal.integrations.transformers.generating import INSTEAD_OF_SEARCH
from hal.integrations.transformers.generation import Generation
from hal.integrations.transformers.rules import is_library_code, rows_for
from hal.integrations.transformers.saved import own_generation_code
from hal.jobs.generate.engine.request import Request
from hal.jobs.generate.library import is_position, shape_of

_PENALTIES = ("presence_penalty", "frequency_penalty")
_USE_GENERATE = "leave that out, or use generate()"
_FOR_GENERATE = (
    *("assistant_model", "custom_generate", "attention_mask", "position_ids", "inputs_embeds"),
    *("cache", "past_key_values", *LOOP_SETTINGS),
)
_ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1, "guidance_scale": 1, "use_cache": True}
_OTHER_SEARCHES = (
    *("prompt_lookup_num_tokens", "penalty_alpha", "dola_layers", "constraints", "force_words_ids"),
    *("assistant_early_exit", "token_healing", "return_dict_in_generate", "output_hidden_states", "output_attentions"),
)


class Planned(NamedTuple):
    """What `generate` would do for one prompt."""

    generation: Generation
    search: Search
    first: Forward
    second: Forward


class _Found(Exception):
    """Takes the plan out of `generate`."""


def plan_for(compiled: Any, ids: Tensor, settings: Mapping[str, Any]) -> Planned:
    """Let `generate` check the settings and make its processors, and stop it before its first forward."""
    config = settings.get("generation_config") or compiled.generation_config
    _refuse_other_searches(config, settings)
    if settings.get("prefill_chunk_size") or getattr(config, "prefill_chunk_size", None):
        settings = {**settings, "prefill_chunk_size": None}  # An engine has chunks of its own.

    def stop(generation: Generation, loop: Callable[..., Any], search: Search) -> NoReturn:
        if own := own_generation_code(generation.model):
            message = f"an engine would skip the model's own {', '.join(own)}"
            raise IncompatibleConfigError(message, help="use generate()", stage="config")
        raise _Found(Planned(generation, search, *search.rehearse(generation, loop)))

    token = INSTEAD_OF_SEARCH.set(stop)
    try:
        compiled.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
    except _Found as found:
        planned: Planned = found.args[0]
    except HalError:
        raise
    except Exception as error:
        message = f"transformers refuses the request's settings: {summarize(error)}"
        raise InputError(message, help="pass the settings that generate() takes", stage="inputs") from error
    else:
        raise InputError("the settings ask for another search than greedy or sampling", help=_USE_GENERATE)
    finally:
        INSTEAD_OF_SEARCH.reset(token)
    if planned.first.rest:
        raise InputError(f"an engine takes no {', '.join(planned.first.rest)}", help=_USE_GENERATE, stage="inputs")
    if not _goes_on(planned.first, planned.second) and ids.shape[1] != rereads_at(planned.generation.model):
        message = "an engine adds one token in each step, and this model's generate() prepares its steps otherwise"
        raise IncompatibleConfigError(message, help="use generate()", stage="config")
    return planned


def request_for(compiled: Any, ids: Tensor, settings: Mapping[str, Any], max_length: int) -> Request:
    """`ids` are one prompt, as [1, tokens]. With its answer, it may have up to `max_length` tokens."""
    settings, length = dict(settings), ids.shape[1]
    seed = settings.pop("seed", None)
    penalties: dict[str, Any] = {name: settings.pop(name, None) or 0.0 for name in _PENALTIES}
    for name, value in penalties.items():
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise InputError(f"{name} is {value!r:.40}", help="give a finite number", stage="inputs")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise InputError(f"seed is {seed!r:.40}", help="give an integer", stage="inputs")
    generation, search, first, _ = plan_for(compiled, ids, settings)
    (row,), on_host = rows_for(
        search.logits_processor, ids, search.generation_config.do_sample, generation.given_processors
    )
    row.sampling = replace(row.sampling, **penalties)
    if row.prompt_length != length:
        raise InputError("an engine's repetition penalty counts the whole prompt", help=_USE_GENERATE, stage="inputs")

    longest, ends, others = search.stopping_criteria.max_length or max_length, set(), []
    for each in search.stopping_criteria:
        if is_library_code(each) and hasattr(each, "eos_token_id"):
            ends.update(each.eos_token_id.flatten().tolist())
        elif not (is_library_code(each) and getattr(each, "max_length", None) == longest):
            others.append(each)
    passed = {**getattr(settings.get("generation_config"), "__dict__", {}), **settings}
    if longest > max_length and (passed.get("max_new_tokens") or passed.get("max_length")):
        raise too_long_error(f"the prompt and the answer may come to {longest} tokens", max_length)
    if seed is None:
        seed = int(torch.randint(2**62, ())) if row.sampling.do_sample else 0

    def as_tensor(so_far: list[int], device: torch.device) -> Tensor:
        return torch.tensor([so_far], device=device)

    def should_stop(so_far: list[int]) -> bool:
        return any(bool(each(as_tensor(so_far, ids.device), None)) for each in others)

    def process(so_far: list[int], logits: Tensor) -> Tensor:
        for each in on_host:
            logits = each(as_tensor(so_far, ids.device), logits.to(ids.device))
        return logits

    reread = rereads_at(generation.model)
    return Request(
        row,
        first.tokens,
        max(math.ceil(min(max_length, longest)) - length, 1),
        ends,
        int(seed),
        should_stop if others else None,
        process if on_host else None,
        generation.switch,
        rereads=reread is not None and reread == generation.switch,
    )


def too_long_error(problem: str, max_length: int) -> InputError:
    """The error for a request that does not fit into a slot."""
    help = "shorten the prompt, lower max_new_tokens, or give the engine a greater max_length"
    return InputError(f"{problem}, and the engine takes {max_length}", code="too-long", help=help, stage="inputs")


def _refuse_other_searches(config: Any, settings: Mapping[str, Any]) -> None:
    """`config` has the values that the settings leave out."""
    for name in _FOR_GENERATE:
        if settings.get(name) is not None:
            raise InputError(f"an engine takes no {name}", help=_USE_GENERATE, stage="inputs")
    for name, usual in {**dict.fromkeys(_OTHER_SEARCHES, False), **_ONE_SEQUENCE}.items():
        value = settings.get(name, getattr(config, name, None))
        if value is not None and value != usual:
            message = f"an engine gives the tokens of one sequence, so it cannot honour {name}={value!r:.40}"
            raise InputError(message, help=f"pass {name}={usual or None}, or use generate()", stage="inputs")


def _goes_on(first: Forward, second: Forward) -> bool:
    """Whether the second forward takes just token 0, with inputs that follow from the first forward's last."""
    if second.rest or shape_of(second.tokens)[1] != 1 or list(first.tokens) != list(second.tokens):
        return False
    expected = {name: tensor[:, -1:] + is_position(name) for name, tensor in first.tokens.items()}
    expected["input_ids"] = torch.zeros_like(expected["input_ids"])
    return all(torch.equal(tensor, second.tokens[name]) for name, tensor in expected.items())
