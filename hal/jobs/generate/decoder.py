"""Generation's call path: tokens go through prefill and decode, and each generation has a KV cache of its own."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Any, Callable, Hashable, Mapping, Sequence, TypeVar

import torch
from torch import Tensor

from hal._torch.eager import is_copy_on_write, storage_address
from hal.dispatch.dispatcher import Dispatcher
from hal.errors import HalError, IncompatibleConfigError, IndexRangeError
from hal.frontend.context import current_context
from hal.frontend.eager import eager_failure
from hal.frontend.entries import ENTRY
from hal.frontend.guards import Guards
from hal.frontend.isolation import PrivateRng, isolated
from hal.frontend.saved import SavedModel
from hal.frontend.snapshots import run_and_undo
from hal.frontend.source import Source
from hal.frontend.tensors import padded, resized, storage_of
from hal.jobs.generate import cache_edits
from hal.jobs.generate.cache import KeyValueCache
from hal.jobs.generate.jobs import HINTS
from hal.jobs.generate.library import (
    DECODE,
    PROJECT,
    Layers,
    Library,
    Memory,
    Tokens,
    map_layers,
    shape_of,
    unsupported_cache_error,
)
from hal.jobs.generate.sizes import BATCH_SIZES, MEMORY_LENGTHS, Planner, Sizes
from hal.runtime.variant import Retired, Variant
from hal.sizes.plan import SizePlan
from hal.stages import stage, uninterrupted

T = TypeVar("T")

_STEPS_PER_CHECK = 16
"""The guards take a twentieth of a step's time, so they run this seldom if no user's code comes between the steps."""


class Decoder:
    """One generation, whose tokens will be like `tokens`. `past` has the keys and values of `length` earlier tokens."""

    def __init__(
        self, dispatcher: Dispatcher, library: Library, tokens: Tokens, memory: Memory, past: Layers, length: int
    ) -> None:
        _refuse_unsuited(dispatcher)
        self._dispatcher, self._max_positions = dispatcher, library.max_positions(dispatcher.model)
        self._batch, self._memory_length = shape_of(tokens)[0], memory["states"].shape[1] if memory else 0
        self._watch, self._steps = _ModelWatch(dispatcher), itertools.count(1)
        self.has_callbacks = True
        """Whether code that may change the model runs between two steps. Otherwise only other threads can."""
        self._variants: dict[Hashable, Variant] = {}
        self._last_step: Variant | None = None
        table = dispatcher.variants.table
        layers = empty_layers(library, table.source, table.plans, tokens, memory, dispatcher.selection.precision)
        if past:
            if past.keys() != layers.keys() or any(len(keys) != self._batch for keys, _ in past.values()):
                raise unsupported_cache_error("the one that was passed has other layers or rows than this call needs")
            layers = {n: (past[n][0].to(keys), past[n][1].to(values)) for n, (keys, values) in layers.items()}
        self.cache = KeyValueCache(layers, self._batch, length, self._projected(memory) if memory else {})

    @property
    def length(self) -> int:
        """The number of tokens so far."""
        return self.cache.length

    def feed(self, tokens: Tokens, mask: Tensor, kept: int, outputs: Sequence[str]) -> dict[str, Any]:
        """Add tokens, and give the outputs of one forward on them. The logits are those of the last `kept` tokens."""
        cache, count, planner = self.cache, shape_of(tokens)[1], self.planner()
        first, end, parts = cache.length, cache.length + count, []
        try:
            if self._last_step is None and not self._memory_length:  # Compile both now, so that no later prompt waits.
                decode, prefill = planner.decode(end), planner.prefill(end)
                self._variant(DECODE, decode, tokens, outputs, upcoming=prefill if planner.has_prefill else None)
                self._variant(DECODE, prefill, tokens, outputs)
                planner = self.planner()
            for sizes, real in planner.runs(first, count, kept):
                chunk = {name: tensor[:, cache.length - first :][:, :real] for name, tensor in tokens.items()}
                advance = functools.partial(cache.advance, sizes=sizes, tokens=chunk, mask=mask)
                part = self.run(DECODE, sizes, chunk, outputs, advance)
                parts.append(_without_padding(part, self._batch, real, cache.length, self._memory_length))
                if end - cache.length >= kept:
                    del parts[-1]["logits"]
        except IndexRangeError as error:
            if self._max_positions is None or mask.shape[1] <= self._max_positions:
                raise
            message = (
                f"the prompt and the answer come to {mask.shape[1]} tokens, and the model takes {self._max_positions}"
            )
            raise IndexRangeError(message, help="shorten the prompt, or lower max_new_tokens", stage="run") from error
        return _joined(parts)

    def run(
        self, entry: str, sizes: Sizes, tokens: Tokens, outputs: Sequence[str], action: Callable[[Variant], T]
    ) -> T:
        """Give `action` a step's variant for the model as it is now, once the cache has that variant's sizes."""
        while True:
            if not self._watch.is_unchanged(self.has_callbacks or next(self._steps) % _STEPS_PER_CHECK == 0):
                self._watch, self._variants = _ModelWatch(self._dispatcher), {}
            step = self._variant(entry, sizes, tokens, outputs)
            try:
                with self._dispatcher.turn(), uninterrupted():  # The cache and its length must change together.
                    self.cache.resize(sizes, functools.partial(cache_edits.grow, self._dispatcher, step))
                    self._last_step = step
                    return action(step)
            except Retired:
                self._variants.clear()

    def planner(self) -> Planner:
        """Chooses this generation's sizes."""
        selection, token_bytes = self._dispatcher.selection, self.cache.token_bytes
        capacity, has_prefill = selection.config.cache_length, not selection.plugin.backend.switches_slowly
        return Planner(self._batch, self._is_symbolic(), token_bytes, self._max_positions, capacity, has_prefill)

    def reorder(self, rows: Tensor) -> None:
        """Give each row the past of another, as beam search does."""
        if self._last_step is not None:
            with self._dispatcher.turn():
                cache_edits.reorder(self._dispatcher, self._last_step, self.cache, rows)

    def truncate(self, length: int) -> None:
        """Forget the later tokens."""
        self.cache.length = min(length, self.cache.length)

    def layers(self) -> tuple[Layers, Layers]:
        """Copies of the keys and values of self-attention, and of cross-attention, in the model's own dtype."""
        with self._dispatcher.turn():
            own, cross = self.cache.read()
        dtype: Any = self._dispatcher.selection.precision and self._dispatcher.model.dtype
        return _cut(own, None, None, dtype), _cut(cross, None, self._memory_length, dtype)

    def _variant(
        self, entry: str, sizes: Sizes, tokens: Tokens, outputs: Sequence[str], upcoming: Sizes | None = None
    ) -> Variant:
        key = entry, sizes, self.cache.example_key(tokens), tuple(outputs), current_context()
        if key not in self._variants:

            def example(sizes: Sizes) -> Callable[[], dict[str, Any]]:
                return lambda: {ENTRY: entry, **self.cache.example(sizes, tokens, outputs)}

            self._variants[key] = self._dispatcher.variant(key, example(sizes), example(upcoming) if upcoming else None)
        return self._variants[key]

    def _is_symbolic(self) -> bool:
        modes = [plan.mode for plan in self._dispatcher.variants.table.plans if plan.example.spec.entry == DECODE]
        return modes[0] == "symbolic" if modes else self._dispatcher.selection.plugin.backend.symbolic_sizes

    def _projected(self, memory: Memory) -> Memory:
        """The encoder's memory, padded if a mask can hide that, with cross-attention's keys and values added."""
        is_symbolic, states = self._is_symbolic(), memory["states"]
        if not is_symbolic and "mask" in memory and memory["mask"].shape == states.shape[:2]:
            length = MEMORY_LENGTHS.round_up(states.shape[1])
            memory = {name: padded(t, (len(t), length, *t.shape[2:])) for name, t in memory.items()}
        states = resized(memory["states"], (self._batch if is_symbolic else BATCH_SIZES.round_up(self._batch),))
        return {**memory, "cache": self._dispatcher.call((), {ENTRY: PROJECT, "states": states})}


class _ModelWatch:
    """Notices between two tokens that the model has changed.

    It is the table's guards without their checksums of weights whose writes leave no mark, since those would read
    each such weight a second time for every token.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._variants, self._table = dispatcher.variants, (table := dispatcher.current())
        self._guards: Guards = table.memo.get(_ModelWatch) or Guards(table.source.survey, table.reads, copies=False)
        table.remember(_ModelWatch, self._guards)
        self._weights = [tensor for tensor in table.source.survey.weights.tensors if storage_of(tensor)]
        self._marks = self._read_marks()

    def is_unchanged(self, in_full: bool) -> bool:
        """Unless the check is `in_full`, it sees only a new table, and weights whose memory was moved or marked."""
        is_current = self._variants.table is self._table and (not in_full or self._guards.hold())
        return is_current and self._read_marks() == self._marks

    def _read_marks(self) -> list[Any]:
        return [*map(storage_address, self._weights), *map(is_copy_on_write, self._weights)]


def empty_layers(
    library: Library, source: Source, plans: Sequence[SizePlan], tokens: Tokens, memory: Memory, precision: Any
) -> Layers:
    """An empty KV cache: like that of an earlier capture, or else like the one that the model makes for one token."""
    if isinstance(source.model, SavedModel):
        plans = [saved.plan for saved in source.model.artifact.plans if saved.plan]
    for example in (plan.example for plan in plans if plan.example.spec.entry == DECODE):
        if example.spec.context == current_context() or not source.live:
            return _cut(example.arguments()[1]["cache"], 0, 0, None)
    first = {name: tensor[:1, :1] * (name != "position_ids") for name, tensor in tokens.items()}
    row, context = {name: tensor[:1] for name, tensor in memory.items()}, current_context()
    try:
        with isolated(), stage("eager"), PrivateRng(), context.applied(True):
            layers = run_and_undo(source.reference, lambda model: library.own_layers(model, first, row))
    except HalError:
        raise
    except Exception as error:
        raise eager_failure(error, source.binder.bind((), {ENTRY: DECODE, **first})) from error
    return _cut(layers, 0, 0, precision)


def _refuse_unsuited(dispatcher: Dispatcher) -> None:
    """Raise for a config that cannot generate."""
    selection, source = replace(dispatcher.selection, hints=HINTS), dispatcher.variants.table.source
    batching = selection.plugin.implements("hal_batching") and selection.plugin.batching(selection.request(source))
    if selection.config.training or (batching and batching.factor > 1):
        purpose = "training" if selection.config.training else "a device that splits each batch"
        message = f"a model that is compiled for {purpose} cannot generate"
        raise IncompatibleConfigError(message, help="compile it again for plain inference", stage="config")


def _cut(layers: Layers, batch: int | None, length: int | None, dtype: torch.dtype | None) -> Layers:
    part = slice(batch), slice(None), slice(length)
    return map_layers(layers, lambda tensor: tensor[part].to(dtype=dtype))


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
