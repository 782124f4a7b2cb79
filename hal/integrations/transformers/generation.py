"""One call of a model's `generate`, in which each forward becomes compiled steps."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from functools import cached_property
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from hal.frontend.shadow import evaluating
from hal.integrations.transformers import pictures
from hal.integrations.transformers.arguments import SETTLED, Forward, given, read_forward
from hal.integrations.transformers.caches import CACHE_NAMES, cache_name, new_cache
from hal.integrations.transformers.carried_cache import CarriedCache
from hal.integrations.transformers.compiled import PRECOMPILING, CompiledSteps
from hal.integrations.transformers.long_rope import switch_of
from hal.jobs.generate.decoder import Decoder
from hal.jobs.generate.library import ENCODE, Memory, shape_of, unsupported_cache_error

_PRECOMPILED_TOKENS = 3
"""Enough for every kind of program to have run."""


class Generation:
    """One call of one of the model's methods. Inside `generate`, its forwards are steps."""

    def __init__(self, model: Any, steps: CompiledSteps) -> None:
        self.model, self.steps = model, steps
        self.active = self.fell_back = False
        self.hands_cache_on = True
        """Whether the caller may have the cache afterwards."""
        self.passed: list[CarriedCache] = []
        """The views of caches that the caller passed."""
        self.length_limits: list[Any] = []
        """The loop's stopping criteria that have a `max_length`."""
        self.given_processors: Sequence[Any] = ()
        """The logits processors that the caller passed."""
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._signature = inspect.signature(model.forward)
        self._rehearsed: list[Forward] | None = None

    @cached_property
    def switch(self) -> int | None:
        """See `long_rope.switch_of`."""
        return switch_of(self.model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the model's forward."""
        if not self.active:
            return self.steps.forward(*args, **kwargs)
        arguments = {**dict(zip(self._signature.parameters, args)), **kwargs}
        name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)
        if not self.fell_back:
            own = arguments[name] if name else new_cache(self.model, self._has_encoder)
            cache = own if isinstance(own, CarriedCache) else CarriedCache(own, self.steps)
            try:
                return self._step({key: value for key, value in arguments.items() if key != name}, cache)
            except Exception as error:
                if self._rehearsed is not None or not self.falls_back(error, cache):
                    raise
        if "logits_to_keep" not in self._signature.parameters:
            arguments.pop("logits_to_keep", None)
        if name and isinstance(arguments[name], CarriedCache):
            arguments[name] = arguments[name].leave_device()
        with evaluating(self.model):
            return self.model(**arguments)

    def falls_back(self, error: Exception, cache: CarriedCache) -> bool:
        """Whether PyTorch takes over after this error, which it can only before the first step."""
        self.fell_back = (cache.decoder is None or cache.decoder.latest is None) and self.steps.falls_back(error)
        return self.fell_back

    def rehearse(self, loop: Callable[..., Any], input_ids: Tensor, config: Any, arguments: Any) -> list[Forward]:
        """The first two forwards that transformers' `loop` would ask for. Nothing is run, and each token is 0."""
        from transformers import LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

        greedy, self._rehearsed = copy.copy(config), []
        greedy.do_sample, greedy.return_dict_in_generate = False, False
        criteria = StoppingCriteriaList([MaxLengthCriteria(input_ids.shape[1] + 2)])
        try:
            loop(input_ids, LogitsProcessorList(), criteria, greedy, **arguments)
            return self._rehearsed
        finally:
            for forward in self._rehearsed:
                forward.cache.rehearsed = 0
            self._rehearsed = None

    def encode(self, **arguments: Any) -> Any:
        """Takes the place of the model's encoder."""
        from transformers.modeling_outputs import BaseModelOutput

        inputs = {name: value for name, value in sorted(given(arguments).items()) if name not in SETTLED}
        if "input_ids" in inputs:  # One program for calls with a mask and without.
            inputs["attention_mask"] = inputs.pop("attention_mask", torch.ones_like(inputs["input_ids"]))
        inputs.update({name: inputs[name].long() for name in ("input_ids", "attention_mask") if name in inputs})
        in_pytorch = self.model.get_encoder()
        results = self.call_part("the encoder", ENCODE, inputs, lambda: in_pytorch(**arguments))
        return _output(BaseModelOutput, results)

    def call_part(self, part: str, entry: str, inputs: Mapping[str, Any], in_pytorch: Callable[[], Any]) -> Any:
        """The results of an entry; or, if the config falls back, of `in_pytorch`."""
        with self.steps.unwatched():
            try:
                return self.steps.call(entry, inputs)
            except Exception as error:
                if not self.steps.falls_back(error, part):
                    raise
            with evaluating(self.model):
                return in_pytorch()

    def decoder_for(self, forward: Forward) -> tuple[Decoder | None, Forward]:
        """The decoder that is to run a forward, and that forward with any pictures among its tokens' embeddings.

        There is no decoder for pictures that have to be read with the whole prompt at once.
        """
        memory = self._memory(dict(forward.rest)) if self._has_encoder else {}
        is_prompt = shape_of(forward.tokens)[1] > 1 or not forward.cache.get_seq_length()
        if forward.rest and is_prompt and not self._has_encoder and pictures.has_towers(self.model):
            tokens = pictures.embedded(self.steps, self.model, forward)
            if tokens is None:
                return None, forward
            forward = forward._replace(tokens=tokens)
        elif (forward.rest and not self._has_encoder) or not isinstance(forward.kept, int):
            raise self._unknown_arguments(forward.rest or ["a tensor as logits_to_keep"])
        decoder = forward.cache.decoder_for(forward.tokens, memory)
        while PRECOMPILING.get() and self.length_limits and "input_ids" in forward.tokens:
            limit = self.length_limits.pop()
            decoder.compile_up_to(limit.max_length, forward.tokens, forward.outputs)
            limit.max_length = min(limit.max_length, forward.mask.shape[1] + _PRECOMPILED_TOKENS)
        return decoder, forward

    def _step(self, arguments: dict[str, Any], cache: CarriedCache) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

        forward = read_forward(arguments, cache, "decoder_" * self._has_encoder, self.switch is not None)
        rows, count = shape_of(forward.tokens)
        if self._rehearsed is not None:
            self._rehearsed.append(forward)
            cache.rehearsed += count
            results = {"logits": torch.zeros(rows, 1, 1, device=forward.mask.device)}
        else:
            decoder, forward = self.decoder_for(forward)
            if decoder is None:
                results = pictures.read_whole(self.steps, self.model, forward)
            else:
                results = decoder.feed(forward.tokens, forward.mask, min(forward.kept or count, count), forward.outputs)
        kind = Seq2SeqLMOutput if self._has_encoder else CausalLMOutputWithPast
        return _output(
            kind, {**results, **dict.fromkeys(CACHE_NAMES if arguments.get("use_cache", True) else (), cache)}
        )

    def _memory(self, arguments: dict[str, Any]) -> Memory:
        """The encoder's states and mask, from the arguments that are not the decoder's."""
        encoded, mask = arguments.pop("encoder_outputs", None), arguments.pop("attention_mask", None)
        if encoded is None:
            encoded = self.encode(**arguments, attention_mask=mask)
        elif arguments:
            raise self._unknown_arguments(arguments)
        states = encoded[0]
        if mask is None and self.model.main_input_name == "input_ids":
            mask = torch.ones(states.shape[:2], device=states.device)
        return {"states": states, **({} if mask is None else {"mask": mask.long()})}

    def _unknown_arguments(self, names: Any) -> Exception:
        cache_name(self.model)  # If it has none, that is the cause.
        return unsupported_cache_error(f"each step would also take {', '.join(names)}")


def _output(kind: Any, values: Mapping[str, Any]) -> Any:
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values})
