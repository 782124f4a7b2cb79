"""One call of `generate`: its tokens go through prefill and decode, into a cache of its own."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hal.dispatch.dispatcher import Dispatcher
from hal.errors import IndexRangeError
from hal.frontend.entries import ENTRY
from hal.frontend.tensors import padded, resized
from hal.jobs.generate import cache_edits
from hal.jobs.generate.cache import KeyValueCache
from hal.jobs.generate.layout import Layout
from hal.jobs.generate.library import (
    PROJECT,
    Layers,
    Library,
    Memory,
    Past,
    Tokens,
    map_layers,
    map_past,
    shape_of,
    unsupported_cache_error,
)
from hal.jobs.generate.probing import find_layout, with_working_layout
from hal.jobs.generate.programs import Programs, is_symbolic, refuse_unsuited
from hal.jobs.generate.sizes import BATCH_SIZES, CHUNK, MEMORY_LENGTHS, Planner, Sizes
from hal.jobs.generate.step import StepInputs
from hal.runtime.variant import Variant


class Decoder:
    """One generation, whose tokens will be like `tokens`. `past` is the cache of `length` earlier tokens."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        library: Library,
        tokens: Tokens,
        memory: Memory,
        past: Past,
        length: int,
        keeps_every_token: bool = False,
    ) -> None:
        """With `keeps_every_token`, layers with a sliding window do so too."""
        refuse_unsuited(dispatcher)
        self._dispatcher, self.max_positions = dispatcher, library.max_positions(dispatcher.model)
        self._batch, self._memory_length = shape_of(tokens)[0], memory["states"].shape[1] if memory else 0
        source = dispatcher.current().source
        layout = find_layout(library, source, dispatcher.selection, tokens, memory)
        layout = replace(layout, windows={}) if keeps_every_token and source.live else layout
        if length:
            rows: set[int] = set()
            map_past(past, lambda tensor: rows.add(len(tensor)))
            if [*past.layers, *past.states] != [*layout.likes.layers, *layout.likes.states] or rows != {self._batch}:
                raise unsupported_cache_error("the one that was passed has other layers or rows than this call needs")
        self.cache = KeyValueCache(layout, past, self._batch, length, self._projected(memory) if memory else {})
        self.programs = Programs(dispatcher, layout, self.cache.memory_likes)
        self.latest: tuple[Variant, StepInputs] | None = None
        """The program that ran last, and its arguments, which hold its logits."""

    @property
    def length(self) -> int:
        """The number of tokens so far."""
        return self.cache.length

    def feed(self, tokens: Tokens, mask: Tensor, kept: int, outputs: Sequence[str] = ()) -> dict[str, Any]:
        """Add tokens, and give the outputs of one forward on them. The logits are those of the last `kept` tokens.

        With `kept` as 0, the last token's logits stay on the device.
        """
        first, count = self.length, shape_of(tokens)[1]
        parts, has_ids = [], "input_ids" in tokens
        with self.explaining_length(mask.shape[1]):
            if self.latest is None and has_ids:  # So that no later prompt waits.
                self._compile_first(first + count, tokens, outputs)
            for sizes, real in self.planner().runs(first, count, max(kept, 1), *([] if has_ids else [0])):
                chunk = {name: tensor[:, self.length - first :][:, :real] for name, tensor in tokens.items()}
                inputs = self.inputs_for(sizes, chunk, mask)
                part = self.run(sizes, chunk, inputs, outputs)
                if first + count - self.length < kept:
                    part["logits"] = inputs.logits.read().to(mask.device)
                parts.append(_without_padding(part, self._batch, real, self.length, self._memory_length))
        return _joined(parts) if kept else {}

    def compile_for(self, length: int, tokens: Tokens, outputs: Sequence[str] = ()) -> None:
        """Compile decode and prefill for a cache that holds `length` tokens."""
        decode, prefill = self.planner().decode(length), self.planner().prefill(length)
        has_prefill = not self._memory_length and prefill != decode  # Beside an encoder, prompts are a few tokens.
        self.programs.variant(decode, tokens, outputs, upcoming=prefill if has_prefill else None)
        if has_prefill:
            self.programs.variant(self.planner().prefill(length), tokens, outputs)

    def compile_up_to(self, longest: int, tokens: Tokens, outputs: Sequence[str]) -> None:
        """Compile for each capacity that up to `longest` tokens need."""
        length, variants = 1, self._dispatcher.variants
        self._compile_first(1, tokens, outputs)
        while length <= longest and not self.programs.is_symbolic():
            self._dispatcher.change(lambda _: variants.make_room(len(variants.table.variants) + 2))
            self.compile_for(length, tokens, outputs)
            length = self.planner().capacity(length) + 1

    def inputs_for(self, sizes: Sizes, tokens: Tokens, mask: Tensor) -> StepInputs:
        """The arguments of a step that adds these tokens. The mask begins at the first token of all."""
        mask, earlier = mask[:, : self.length + shape_of(tokens)[1]], self.latest and self.latest[1]
        return StepInputs(self.cache.layout, sizes, tokens, mask, [self.length], earlier=earlier)

    def run(self, sizes: Sizes, tokens: Tokens, inputs: StepInputs, outputs: Sequence[str] = ()) -> dict[str, Any]:
        """Run one step, whose real tokens are like `tokens`. Gives its further outputs, with their padding."""

        def advance(variant: Variant) -> dict[str, Any]:
            self.cache.resize(sizes, functools.partial(cache_edits.grow, self._dispatcher, variant))
            self.latest = variant, inputs
            return self.cache.advance(variant, inputs, shape_of(tokens)[1])

        return self.programs.run(sizes, tokens, outputs, advance)

    @contextmanager
    def explaining_length(self, length: int) -> Iterator[None]:
        """If an index is out of range with more tokens than the model takes, say that this is why."""
        try:
            yield
        except IndexRangeError as error:
            if self.max_positions is None or length <= self.max_positions:
                raise
            message = f"the prompt and the answer come to {length} tokens, and the model takes {self.max_positions}"
            raise IndexRangeError(message, help="shorten the prompt, or lower max_new_tokens", stage="run") from error

    def planner(self) -> Planner:
        """Chooses this generation's sizes."""
        layout, programs = self.cache.layout, self.programs
        capacity = self._dispatcher.selection.config.cache_length
        return Planner(
            self._batch,
            programs.is_symbolic(),
            layout.token_bytes,
            self.max_positions,
            capacity,
            programs.chunk(),
            takes_short_chunks=not layout.is_recurrent,
        )

    def reorder(self, rows: Tensor) -> None:
        """Give each row the past of another, as beam search does."""
        if self.latest is not None:
            with self._dispatcher.turn():
                cache_edits.reorder(self._dispatcher, self.latest[0], self.cache, rows)

    def truncate(self, length: int) -> None:
        """Forget the later tokens."""
        if length < self.length and not self.cache.layout.can_rewind(self.cache.written, length):
            limit = "a recurrent state" if self.cache.layout.is_recurrent else f"a sliding window, past {CHUNK} tokens,"
            raise unsupported_cache_error(f"{limit} cannot be taken back, as assisted decoding needs")
        self.cache.length = min(length, self.length)

    def read(self) -> tuple[Past, Layers]:
        """Copies of the cache, and of cross-attention's keys and values, in the model's own dtype."""
        with self._dispatcher.turn():
            own, cross = self.cache.read()
        dtype: Any = self._dispatcher.selection.precision and self._dispatcher.model.dtype
        own = own._replace(layers=map_layers(own.layers, lambda tensor: tensor.to(dtype=dtype)))
        return own, map_layers(cross, lambda tensor: tensor[:, :, : self._memory_length].to(dtype=dtype))

    def _compile_first(self, length: int, tokens: Tokens, outputs: Sequence[str]) -> None:
        def compile(layout: Layout) -> None:
            if layout is not self.cache.layout:
                self.cache.layout = layout
                self.programs = Programs(self._dispatcher, layout, {}, self.programs.has_callbacks)
            self.compile_for(length, tokens, outputs)

        if self._memory_length:
            self.compile_for(length, tokens, outputs)
        else:
            with_working_layout(self._dispatcher, self.cache.layout, tokens, compile)

    def _projected(self, memory: Memory) -> Memory:
        """The encoder's memory, padded if a mask can hide that, with cross-attention's keys and values added."""
        any_size, states = is_symbolic(self._dispatcher), memory["states"]
        if not any_size and "mask" in memory and memory["mask"].shape == states.shape[:2]:
            length = MEMORY_LENGTHS.round_up(states.shape[1])
            memory = {name: padded(t, (len(t), length, *t.shape[2:])) for name, t in memory.items()}
        states = resized(memory["states"], (self._batch if any_size else BATCH_SIZES.round_up(self._batch),))
        return {**memory, "cache": self._dispatcher.call((), {ENTRY: PROJECT, "states": states})}


def _without_padding(outputs: Mapping[str, Any], batch: int, tokens: int, length: int, memory: int) -> dict[str, Any]:
    """Cut a run's outputs to their real sizes: the logits, and any hidden states and attentions of each layer."""

    def cut(name: str, tensor: Tensor) -> Tensor:
        if not name.endswith("attentions"):
            return tensor[:batch, :tokens]
        return tensor[:batch, :, :tokens, : memory if name.startswith("cross") else length]

    return {
        name: value[:batch] if name == "logits" else tuple(each if each is None else cut(name, each) for each in value)
        for name, value in outputs.items()
    }


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The outputs of several runs, joined along the tokens. Only the later runs have logits."""

    def join(name: str, tensors: Sequence[Tensor]) -> Tensor | None:
        if tensors[0] is None or not name.endswith("attentions"):
            return None if tensors[0] is None else torch.cat(list(tensors), 1)
        return torch.cat([padded(each, (*each.shape[:3], tensors[-1].shape[3])) for each in tensors], 2)

    if len(parts) == 1:
        return dict(parts[0])
    others = {name: zip(*(part[name] for part in parts)) for name in parts[-1] if name != "logits"}
    logits = join("logits", [part["logits"] for part in parts if "logits" in part])
    return {"logits": logits, **{name: tuple(join(name, each) for each in layers) for name, layers in others.items()}}
