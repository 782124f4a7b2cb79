"""Generation's call path: tokens go through a program's steps, and each generation has a cache of its own."""

from __future__ import annotations

import functools
from typing import Any, Hashable, Sequence

import torch
from torch import Tensor

from hal.dispatch.dispatcher import Dispatcher
from hal.errors import HalError, IncompatibleConfigError, IndexRangeError
from hal.frontend.context import current_context
from hal.frontend.eager import eager_failure
from hal.frontend.entries import DECODE, ENTRY, PROJECT
from hal.frontend.isolation import PrivateRng, isolated
from hal.frontend.saved import SavedModel
from hal.frontend.source import Source
from hal.frontend.tensors import padded, resized
from hal.frontend.trials import on_trial_copy
from hal.integrations.transformers.caches import Layers, unsupported_cache_error
from hal.integrations.transformers.steps import Memory, Tokens, max_positions, own_layers
from hal.jobs.generate.cache import KeyValueCache
from hal.jobs.generate.cache_edits import lengthened, reorder
from hal.jobs.generate.model_watch import ModelWatch
from hal.jobs.generate.outputs import joined, without_padding
from hal.jobs.generate.sizes import Planner, Sizes, memory_length, rows_for
from hal.runtime.variant import Retired, Variant
from hal.sizes.plan import SizePlan
from hal.stages import stage, uninterrupted


class Decoder:
    """One generation. `past` has the keys and values of `length` tokens that came before."""

    def __init__(self, program: Dispatcher, tokens: Tokens, memory: Memory, past: Layers, length: int) -> None:
        _refuse_unsuited(program)
        self._program, self._max_positions = program, max_positions(program.model)
        self._rows, self._memory_length = len(next(iter(tokens.values()))), memory["states"].shape[1] if memory else 0
        self._variants: dict[Hashable, Variant] = {}
        self._watch = ModelWatch(program)
        table = program.variants.table
        layers = cache_layout(table.source, table.plans, tokens, memory, program.selection.precision)
        if past:
            if past.keys() != layers.keys() or any(len(past[n][0]) != self._rows for n in past):
                raise unsupported_cache_error("the one that was passed has other layers or rows than this call needs")
            layers = {n: (past[n][0].to(keys), past[n][1].to(values)) for n, (keys, values) in layers.items()}
        self._cache = KeyValueCache(layers, self._rows, length, self._projected(memory) if memory else {})

    @property
    def length(self) -> int:
        """The tokens so far."""
        return self._cache.length

    def feed(self, tokens: Tokens, mask: Tensor, kept: int, outputs: Sequence[str]) -> dict[str, Any]:
        """Add tokens. The logits are those of the last `kept`."""
        try:
            return self._feed(tokens, mask, kept, outputs)
        except IndexRangeError as error:
            if mask.shape[1] <= (self._max_positions or mask.shape[1]):
                raise
            message = (
                f"the prompt and the answer come to {mask.shape[1]} tokens, and the model takes {self._max_positions}"
            )
            raise IndexRangeError(message, help="shorten the prompt, or lower max_new_tokens", stage="run") from error

    def _feed(self, tokens: Tokens, mask: Tensor, kept: int, outputs: Sequence[str]) -> dict[str, Any]:
        cache, count, planner = self._cache, next(iter(tokens.values())).shape[1], self._planner()
        if cache.step is None and not self._memory_length:  # Both now, so that no later prompt waits for either.
            step, chunk = planner.step(cache.length + count), planner.chunk(cache.length + count)
            self._variant(step, tokens, outputs, upcoming=chunk if planner.has_chunks else None)
            self._variant(chunk, tokens, outputs)
            planner = self._planner()
        first, parts = cache.length, []
        for sizes, real in planner.runs(first, count, kept):
            own = {name: tensor[:, cache.length - first :][:, :real] for name, tensor in tokens.items()}
            part = self._advance(sizes, own, mask, outputs)
            parts.append(without_padding(part, self._rows, real, cache.length, self._memory_length))
            if first + count - cache.length >= kept:
                del parts[-1]["logits"]
        return joined(parts)

    def reorder(self, rows: Tensor) -> None:
        """Give each row the past of another, as beams take each other's."""
        with self._program.turn():
            reorder(self._program, self._cache, rows)

    def truncate(self, length: int) -> None:
        """Forget the later tokens."""
        self._cache.length = min(length, self._cache.length)

    def layers(self) -> tuple[Layers, Layers]:
        """Copies of the keys and values of self-attention, and of cross-attention, in the model's own dtype."""
        with self._program.turn():
            own, crossing = self._cache.layers()
        dtype: Any = self._program.selection.precision and self._program.model.dtype
        return _part(own, None, None, dtype), _part(crossing, None, self._memory_length, dtype)

    def _advance(self, sizes: Sizes, tokens: Tokens, mask: Tensor, outputs: Sequence[str]) -> dict[str, Any]:
        while True:
            if not self._watch.is_unchanged():
                self._watch, self._variants = ModelWatch(self._program), {}
            step = self._variant(sizes, tokens, outputs)
            try:
                with self._program.turn(), uninterrupted():  # A step uses up the cache, and returns the next.
                    return self._cache.advance(step, sizes, tokens, mask, functools.partial(lengthened, self._program))
            except Retired:
                self._variants.clear()

    def _variant(self, sizes: Sizes, tokens: Tokens, outputs: Sequence[str], upcoming: Sizes | None = None) -> Variant:
        """The step for these sizes. It is remembered until the model changes."""
        key = DECODE, sizes, self._cache.describe(tokens), tuple(outputs), current_context()
        if key not in self._variants:
            arguments = functools.partial(self._cache.arguments, tokens=tokens, outputs=outputs)
            following = functools.partial(arguments, upcoming) if upcoming else None
            self._variants[key] = self._program.variant(key, functools.partial(arguments, sizes), following)
        return self._variants[key]

    def _planner(self) -> Planner:
        selection = self._program.selection
        wishes = selection.config.cache_length, not selection.plugin.backend.switches_slowly
        return Planner(self._rows, self._is_symbolic(), self._cache.token_bytes, self._max_positions, *wishes)

    def _is_symbolic(self) -> bool:
        modes = [plan.mode for plan in self._program.variants.table.plans if plan.example.spec.entry == DECODE]
        return modes[0] == "symbolic" if modes else self._program.selection.plugin.backend.symbolic_sizes

    def _projected(self, memory: Memory) -> Memory:
        """The encoder's memory, padded if a mask can hide that, with cross-attention's keys and values added."""
        symbolic, states = self._is_symbolic(), memory["states"]
        if "mask" in memory and memory["mask"].shape == states.shape[:2]:
            length = memory_length(states.shape[1], symbolic)
            memory = {name: padded(t, (len(t), length, *t.shape[2:])) for name, t in memory.items()}
        states = resized(memory["states"], (rows_for(self._rows, symbolic),))
        return {**memory, "cache": self._program.call((), {ENTRY: PROJECT, "states": states})}


def _refuse_unsuited(program: Dispatcher) -> None:
    """Raise for a config that cannot generate."""
    selection, source = program.selection.for_generation(), program.variants.table.source
    batching = selection.plugin.implements("hal_batching") and selection.plugin.batching(selection.request(source))
    if selection.config.training or (batching and batching.factor > 1):
        purpose = "training" if selection.config.training else "a device that splits each batch"
        message = f"a model that is compiled for {purpose} cannot generate"
        raise IncompatibleConfigError(message, help="compile it again for plain inference", stage="config")


def cache_layout(
    source: Source, plans: Sequence[SizePlan], tokens: Tokens, memory: Memory, precision: torch.dtype | None
) -> Layers:
    """An empty cache: like that of an earlier capture, or else like the one that the model makes for one token."""
    if isinstance(source.model, SavedModel):
        plans = [saved.plan for saved in source.model.artifact.plans if saved.plan]
    for example in (plan.example for plan in plans if plan.example.spec.entry == DECODE):
        if example.spec.context == current_context() or not source.live:
            return _part(example.arguments()[1]["cache"], 0, 0, None)
    first = {name: tensor[:1, :1] * (name != "position_ids") for name, tensor in tokens.items()}
    row, context = {name: tensor[:1] for name, tensor in memory.items()}, current_context()
    try:
        with isolated(), stage("eager"), PrivateRng(), context.applied(True):
            layers = on_trial_copy(source.reference, lambda model: own_layers(model, first, row))
    except HalError:
        raise
    except Exception as error:
        raise eager_failure(error, source.binder.bind((), {ENTRY: DECODE, **first})) from error
    return _part(layers, 0, 0, precision)


def _part(layers: Layers, rows: int | None, length: int | None, dtype: torch.dtype | None) -> Layers:
    part = slice(rows), slice(None), slice(length)
    return {n: (keys[part].to(dtype=dtype), values[part].to(dtype=dtype)) for n, (keys, values) in layers.items()}
