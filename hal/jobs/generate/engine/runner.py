"""Running the steps that the scheduler asks for, at a few sizes."""

from __future__ import annotations

from typing import Callable, Sequence

import torch

from hal.jobs.generate.engine.caches import CacheForEachBatch, OneCache, SlotCache
from hal.jobs.generate.engine.scheduler import Slot
from hal.jobs.generate.library import Tokens
from hal.jobs.generate.picker import Picker, Row
from hal.jobs.generate.programs import Programs, runs_ahead
from hal.jobs.generate.sampling import Sampling
from hal.jobs.generate.sizes import Planner, Sizes
from hal.jobs.generate.step import StepInputs
from hal.runtime.variant import Variant
from hal.stages import task


class Runner:
    """The programs and the cache of one engine. Each request's tokens are like `tokens`."""

    def __init__(self, programs: Programs, tokens: Tokens, slots: int, max_length: int) -> None:
        self.programs, self._tokens, self._max_length = programs, tokens, max_length
        layout, self._device = programs.layout, tokens["input_ids"].device
        self.runs_ahead = runs_ahead(programs.dispatcher)
        has_one_cache = layout.has_slots and programs.dispatcher.selection.plugin.backend.in_place_cache
        self.cache: SlotCache = (
            OneCache(layout, slots, max_length) if has_one_cache else CacheForEachBatch(layout, max_length)
        )
        self._large_chunks = has_one_cache and self.runs_ahead  # On an accelerator they take hardly any longer.
        most = slots if layout.own_positions else 1
        self._batch_sizes = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
        self._is_symbolic = programs.is_symbolic()

    def warm_up(self, progress: Callable[[int, int], object] | None) -> None:
        """Compile every program that any request can need."""
        programs, variants = self.programs, self.programs.dispatcher.variants
        step = programs.variant(self.decode_sizes(1, 1), self._tokens, ())
        self._is_symbolic = programs.is_symbolic()  # The capture may have shown that each size needs a program.
        lengths = [1, self._max_length] if self._is_symbolic else self.cache.capacities
        every = [self.decode_sizes(batch, length) for length in lengths for batch in self._batch_sizes]
        every = list(dict.fromkeys(every + [self._planner(length).prefill(length) for length in lengths]))
        programs.dispatcher.change(lambda _: variants.make_room(len(variants.table.variants) + len(every) - 1))
        for done, (sizes, upcoming) in enumerate(zip(every, [*every[1:], None])):
            with task("program", done, len(every)):
                step = programs.variant(sizes, self._tokens, (), upcoming)
            if progress is not None:
                progress(done + 1, len(every))
        for batch in range(1, self._batch_sizes[-1] + 1) if self._is_symbolic else self._batch_sizes:
            for sampling in (Sampling(do_sample=True), Sampling(do_sample=True, repetition_penalty=2.0)):
                self.picker([Row(sampling, [], 0)], batch).program(step, torch.zeros(batch, 1))

    def decode_sizes(self, rows: int, length: int) -> Sizes:
        """The sizes for a step of so many rows, the longest of which then has `length` tokens."""
        batch = rows if self._is_symbolic else next(size for size in self._batch_sizes if size >= rows)
        return self._planner(length).decode(length)._replace(batch=batch)

    def prefill(self, slot: Slot) -> bool:
        """Add the next chunk of its request's tokens to a slot. Says whether the logits are finite."""
        assert slot.request is not None
        chunk = self.programs.chunk(self._large_chunks)
        planner, last_start = self._planner(slot.length + chunk), max(self._max_length - chunk, 0)
        if (
            slot.length > last_start
            and not self._is_symbolic
            and self.programs.layout.can_rewind(slot.written, last_start)
        ):
            slot.length = last_start  # A later chunk's padding would not fit, so this one repeats some tokens.
        count = min(len(slot.ids) - 1 - slot.length, chunk)
        sizes, count = next(planner.runs(slot.length, count, kept=1, few=0))
        tokens = slot.request.tokens(slot.length, slot.length + count)
        inputs = self.inputs([slot], sizes, tokens)
        self.run([slot], sizes, tokens, inputs)
        return int(inputs.picked.read()) >= 0

    def inputs(self, slots: Sequence[Slot], sizes: Sizes, tokens: Tokens) -> StepInputs:
        """The arguments of a step that adds these tokens to the slots."""
        starts = [slot.length for slot in slots]
        ends = torch.tensor(starts, device=self._device)[:, None] + tokens["input_ids"].shape[1]
        mask = (torch.arange(max(starts) + tokens["input_ids"].shape[1], device=self._device) < ends).long()
        rows = [slot.index for slot in slots] if self.cache.rows else None
        return StepInputs(self.programs.layout, sizes, tokens, mask, starts, rows)

    def run(self, slots: Sequence[Slot], sizes: Sizes, tokens: Tokens, inputs: StepInputs) -> Variant:
        """Launch one step, and give the variant that ran."""

        def launch(variant: Variant) -> Variant:
            inputs.run(variant, self.cache.buffers([slot.index for slot in slots], sizes))
            for slot in slots:
                slot.advance(tokens["input_ids"].shape[1], sizes.tokens)
            return variant

        return self.programs.run(sizes, tokens, (), launch)

    def picker(self, rows: Sequence[Row], batch: int) -> Picker:
        """For a batch of this size."""
        return Picker(self.programs.dispatcher, rows, batch, self.programs.layout.vocabulary)

    def _planner(self, length: int) -> Planner:
        """Chooses one slot's sizes, in the least capacity that holds `length` tokens, or else in the greatest."""
        capacity = next((each for each in self.cache.capacities if each >= length), self._max_length)
        layout, chunk = self.programs.layout, self.programs.chunk(self._large_chunks)
        return Planner(
            real_batch=1,
            symbolic=self._is_symbolic,
            token_bytes=layout.token_bytes,
            max_positions=self._max_length,
            first_capacity=capacity,
            chunk=chunk,
            takes_short_chunks=not layout.is_recurrent,
            slots=self.cache.rows,
        )
