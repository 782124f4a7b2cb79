"""transformers' own `generate`, with compiled steps in the place of the model's forward and of its cache."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from contextlib import suppress
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal._torch.eager import tree_flatten
from hal.errors import HalError, InputError
from hal.integrations.transformers.caches import (
    CACHE_NAMES,
    as_cache,
    cache_name,
    check_cache,
    layers_of,
    new_cache,
    own_part,
    refill,
)
from hal.integrations.transformers.engine import GenerationEngine
from hal.integrations.transformers.releases import check_release, note_old_release
from hal.integrations.transformers.saved import own_generation_code
from hal.integrations.transformers.tuple_caches import TupleCache
from hal.jobs.generate.decoder import Decoder
from hal.jobs.generate.library import Memory, Tokens, unsupported_cache_error

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_OUTPUTS = ("output_hidden_states", "output_attentions")
_SETTLED = ("use_cache", "return_dict", "cache_position")
_CACHE_SETTINGS = (
    "_is_user_defined",
    "activate_past_recording",
    "get_max_cache_shape",
    "get_max_length",
    "get_recurrent_states_to_keep",
    "is_recording_past",
)
"""Members of the library's cache that do not depend on its keys and values. The loop may use them for each token."""


def generates(model: Any) -> bool:
    """Whether the model has transformers' generation loop."""
    names = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__)
    return ("transformers", "GenerationMixin") in names and bool(model.can_generate())


def is_loop_helper(function: Any) -> bool:
    """Whether a method is one of the loop's own helpers, which pipelines and scoring call."""
    return str(getattr(function, "__module__", "")).startswith("transformers.generation.")


class CarriedCache:
    """The loop's view of a KV cache on the device. `given` is transformers' own cache, filled only when it is read.

    This object passes for `given`, and has all of its members. The methods defined here need no copy from the device.
    """

    is_compileable, is_croppable = False, True

    def __init__(self, given: Any, engine: GenerationEngine) -> None:
        self.given, self._engine = as_cache(given), engine
        self.decoder: Decoder | None = None
        self._is_written = True

    def feed(self, tokens: Tokens, mask: Tensor, memory: Memory, kept: int, outputs: Sequence[str]) -> dict[str, Any]:
        """See `Decoder.feed`."""
        decoder = self.decoder
        if decoder is None:
            check_release()
            check_cache(self.given)
            decoder = self._engine.start(tokens, memory, layers_of(own_part(self.given)), self.get_seq_length())
        result = decoder.feed(tokens, mask, kept, outputs)
        self.decoder, self._is_written = decoder, False
        return result

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The number of tokens so far."""
        return int(self.given.get_seq_length()) if self.decoder is None else self.decoder.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beams stay with their own prompt, so cross-attention's part need not move."""
        if self.decoder is None:
            self.given.reorder_cache(beam_idx)
            return
        with self._engine.unwatched():
            self.decoder.reorder(beam_idx)
        self._is_written = False

    def crop(self, tokens: int) -> None:
        """Drop so many tokens, if the number is negative; or else keep so many."""
        if self.decoder is None:
            self.given.crop(tokens)
            return
        self.decoder.truncate(tokens if tokens > 0 else self.decoder.length + tokens)
        self._is_written = False

    def written(self) -> Any:
        """`given`, brought up to date from the device."""
        if self.decoder is not None and not self._is_written:
            own, crossing = self.decoder.layers()
            refill(own_part(self.given), own)
            if crossing:
                refill(self.given.cross_attention_cache, crossing)
                self.given.is_updated = dict.fromkeys(crossing, True)
            self._is_written = True
        return self.given

    def as_given(self) -> Any:
        """`written()`, in the form that the installed release of transformers uses."""
        return self.written().as_given() if isinstance(self.given, TupleCache) else self.written()

    def __getitem__(self, layer: int) -> tuple[Tensor]:
        """Older releases read the number of tokens from the shape of the first keys."""
        if layer:
            raise IndexError(layer)
        return (torch.empty(1, 1, self.get_seq_length(), 1, device="meta"),)

    def __getattr__(self, name: str) -> Any:
        if name == "given" or name.startswith("__"):  # As while it is copied.
            raise AttributeError(name)
        if name in _CACHE_SETTINGS:
            return getattr(self.given, name)
        if inspect.isfunction(getattr(type(self.given), name, None)):
            return functools.partial(self._call_on_host, name)
        if not hasattr(type(self.given), name) and name not in vars(self.given):
            raise AttributeError(f"a {type(self.given).__name__} has no {name}")
        return getattr(self.written(), name)

    def _call_on_host(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """The method may change the cache, so the next step starts from `given` again."""
        given, self.decoder = self.written(), None
        return getattr(given, method)(*args, **kwargs)

    def __len__(self) -> int:
        return len(self.written().layers) if isinstance(self.given, TupleCache) else len(self.written())

    def __bool__(self) -> bool:
        return True  # Otherwise Python would ask `__len__`, which copies the cache.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The loop finds the parts of an encoder-decoder's cache by `isinstance`."""
        return CarriedCache if isinstance(self.given, TupleCache) else type(self.given)


class Generation:
    """One call of one of the model's methods. Inside `generate`, its forwards are steps."""

    def __init__(self, model: Any, engine: GenerationEngine) -> None:
        self.model, self.engine = model, engine
        self.active = False
        self.passed: list[CarriedCache] = []
        """The views of caches that the caller passed."""
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._signature = inspect.signature(model.forward)
        self._fell_back = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the model's forward."""
        if not self.active:
            return self.engine.forward(*args, **kwargs)
        arguments = {**dict(zip(self._signature.parameters, args)), **kwargs}
        name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)
        given = arguments[name] if name else new_cache(self._has_encoder)
        cache = given if isinstance(given, CarriedCache) else CarriedCache(given, self.engine)
        if not self._fell_back:
            try:
                return self._step({key: value for key, value in arguments.items() if key != name}, cache)
            except Exception as error:
                if cache.decoder is not None or not self.engine.falls_back(error):
                    raise
                self._fell_back = True
        if "logits_to_keep" not in self._signature.parameters:
            arguments.pop("logits_to_keep", None)
        return self.engine.forward(**{**arguments, **({name: cache.as_given()} if name else {})})

    def encode(self, **arguments: Any) -> Any:
        """Takes the place of the model's encoder."""
        from transformers.modeling_outputs import BaseModelOutput

        inputs = {name: value for name, value in sorted(_given(arguments).items()) if name not in _SETTLED}
        if "input_ids" in inputs:  # One program for calls with a mask and without.
            inputs["attention_mask"] = inputs.pop("attention_mask", torch.ones_like(inputs["input_ids"]))
        inputs.update({name: inputs[name].long() for name in ("input_ids", "attention_mask") if name in inputs})
        try:
            with self.engine.unwatched():
                results = self.engine.encode(inputs)
        except Exception as error:
            if not self.engine.falls_back(error):
                raise
            return self.model.get_encoder()(**arguments)
        return _output(BaseModelOutput, results)

    def _step(self, arguments: dict[str, Any], cache: CarriedCache) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

        prefix = "decoder_" if self._has_encoder else ""
        rest = {name: value for name, value in _given(arguments).items() if name not in _SETTLED}
        tokens = {name: rest.pop(prefix + name) for name in _PER_TOKEN if prefix + name in rest}
        mask = rest.pop(f"{prefix}attention_mask", None)
        kept = rest.pop("logits_to_keep", rest.pop("num_logits_to_keep", 0))  # The library has renamed it.
        outputs = [name for name in _OUTPUTS if rest.pop(name, False)]
        memory = self._memory(rest) if self._has_encoder else {}
        tokens, mask = _checked(tokens, mask, cache.get_seq_length())
        if rest or not isinstance(kept, int):
            cache_name(self.model)  # If it has none, that is the cause.
            raise unsupported_cache_error(
                f"each step would also take {', '.join(rest) or 'a tensor as logits_to_keep'}"
            )
        count = next(iter(tokens.values())).shape[1]
        results = cache.feed(tokens, mask, memory, min(kept or count, count), outputs)
        kind = Seq2SeqLMOutput if self._has_encoder else CausalLMOutputWithPast
        return _output(
            kind, {**results, **dict.fromkeys(CACHE_NAMES if arguments.get("use_cache", True) else (), cache)}
        )

    def _memory(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        """The encoder's states and mask. It removes the encoder's arguments from `arguments`."""
        encoded, mask = arguments.pop("encoder_outputs", None), arguments.pop("attention_mask", None)
        if encoded is None:
            encoded = self.encode(**arguments, attention_mask=mask)
            arguments.clear()
        states = encoded[0]
        if mask is None and self.model.main_input_name == "input_ids":
            mask = torch.ones(states.shape[:2], device=states.device)
        return {"states": states, **({} if mask is None else {"mask": mask.long()})}


class Generating:
    """Overrides of transformers' generation methods, mixed into the `self` that those methods see."""

    __slots__ = ()
    _hal_generation: Generation

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """No KV cache stays on the device afterwards: a cache that the caller passes or gets is transformers' own."""
        generation = self._hal_generation
        was_active, generation.active = generation.active, True
        generation.engine.has_callbacks = was_active or _has_callbacks(generation.model, args, kwargs)
        try:
            output = super().generate(*args, **kwargs)  # type: ignore[misc]
        except BaseException as error:
            note_old_release(error)
            for cache in generation.passed:
                with suppress(HalError):  # A step that fails uses up the cache on the device.
                    cache.as_given()
            raise
        finally:
            generation.active = was_active
            passed, generation.passed = generation.passed, []
        for cache in passed:
            cache.as_given()
        for name in CACHE_NAMES if isinstance(output, dict) else ():
            if name in output and isinstance(output[name], CarriedCache):
                output[name] = output[name].as_given()
        return output

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        generation, encoder = self._hal_generation, super().get_encoder(*args, **kwargs)  # type: ignore[misc]
        is_main = generation.active and generation.model.config.is_encoder_decoder and not (args or kwargs)
        return _Encoder(encoder, generation) if is_main else encoder

    def _reorder_cache(self, cache: Any, beams: Tensor) -> Any:
        if not isinstance(cache, CarriedCache) and hasattr(super(), "_reorder_cache"):
            return super()._reorder_cache(cache, beams)  # type: ignore[misc]
        cache.reorder_cache(beams)
        return cache

    def _supports_logits_to_keep(self) -> bool:
        return self._hal_generation.active or bool(super()._supports_logits_to_keep())  # type: ignore[misc]

    def _prepare_cache_for_generation(
        self, config: Any, arguments: dict[str, Any], /, *args: Any, **kwargs: Any
    ) -> None:
        generation, passed = self._hal_generation, any(arguments.get(name) is not None for name in CACHE_NAMES)
        super()._prepare_cache_for_generation(config, arguments, *args, **kwargs)  # type: ignore[misc]
        for name in CACHE_NAMES:
            if generation.active and arguments.get(name) is not None and not isinstance(arguments[name], CarriedCache):
                arguments[name] = CarriedCache(arguments[name], generation.engine)
                generation.passed += [arguments[name]] * passed


class _Encoder:
    """The encoder as the loop sees it: the loop reads the signature of its forward, and calls it."""

    def __init__(self, encoder: Any, generation: Generation) -> None:
        self._encoder, self._generation = encoder, generation

    def __call__(self, **arguments: Any) -> Any:
        return self._generation.encode(**arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)


def _has_callbacks(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the loop may run any code but its own: that of an argument, such as a streamer, or of the model."""
    values = tree_flatten([args, dict(kwargs)])[0]
    is_data = all(value is None or type(value) in (Tensor, bool, int, float, str) for value in values)
    return not is_data or bool(kwargs.get("custom_generate") or own_generation_code(model, "transformers.generation."))


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None and value is not False}


def _checked(tokens: Tokens, mask: Tensor | None, length: int) -> tuple[dict[str, Tensor], Tensor]:
    """The tokens and the mask in one form for every call: int64, and all with the same batch size."""
    first = next(iter(tokens.values()), None)
    if first is None or first.dim() < 2 or not first.numel():
        raise InputError("there are no tokens to generate from", help="give a prompt of at least one token")
    rows, count = first.shape[:2]
    for name, tensor in {**tokens, "attention_mask": mask}.items():
        if tensor is not None and tensor.dim() != (3 if name == "inputs_embeds" else 2):
            raise unsupported_cache_error(f"its {name} has {tensor.dim()} dimensions")
    if mask is not None and mask.shape != (rows, length + count):
        message = f"the attention mask is {list(mask.shape)}, and there are {rows} rows of {length + count} tokens"
        raise InputError(message, help="give it a place for each token, those in a cache too")
    own = {name: (t if t.is_floating_point() else t.long()).expand(rows, *t.shape[1:]) for name, t in tokens.items()}
    return own, torch.ones(rows, length + count, dtype=torch.long, device=first.device) if mask is None else mask.long()


def _output(kind: Any, values: Mapping[str, Any]) -> Any:
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values})
