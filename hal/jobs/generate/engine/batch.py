"""The decode steps of one group of requests, for as long as the group stays the same."""

from __future__ import annotations

from collections import deque
from typing import Sequence

import torch

from hal.jobs.generate.engine.runner import Runner
from hal.jobs.generate.engine.scheduler import Slot
from hal.runtime.buffer import Buffer


class Batch:
    """Each step takes its arguments from the one before, on the device. The host only reads the picked tokens."""

    def __init__(self, runner: Runner, slots: Sequence[Slot]) -> None:
        self._runner, self._slots = runner, slots
        self._requests = requests = [slot.request for slot in slots if slot.request]
        longest = max(slot.length for slot in slots)
        self._sizes = runner.decode_sizes(len(slots), longest + 1)
        rows = [request.tokens(slot.length, slot.length + 1) for slot, request in zip(slots, requests)]
        self._tokens = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        self._inputs = runner.inputs(slots, self._sizes, self._tokens)
        self._picker = runner.picker([request.row for request in requests], self._sizes.batch)
        self._processes = any(request.process for request in requests)
        self.steps_left = min(self._sizes.capacity - longest, *(request.steps_alike() for request in requests))
        """After so many steps, a new batch must take over."""
        self.ahead = int(runner.runs_ahead and not self._processes)
        """How many steps may be unread when the next is launched."""
        self.unread: deque[Buffer] = deque()

    def launch(self) -> None:
        """Start a step. It does not wait for the device."""
        step = self._runner.run(self._slots, self._sizes, self._tokens, self._inputs)
        if self._processes:
            self._process_logits()
        if self._picker.is_needed or self._processes:
            noise = None
            if self._picker.samples or self._picker.is_compiled(step):  # The engine compiles only pickers that sample.
                numbers = [[each.uniform(each.row.generated + len(self.unread))] for each in self._requests]
                noise = torch.tensor(numbers, dtype=torch.float32)
            self._picker.pick(step, self._inputs, noise)
        self.unread.append(self._inputs.picked)
        self.steps_left -= 1

    def read(self) -> list[int]:
        """The tokens of the earliest unread step, as `flagged` gives them. It waits for that step alone."""
        tokens: list[int] = self.unread.popleft().read()[: len(self._slots), 0].tolist()
        return tokens

    def _process_logits(self) -> None:
        logits = self._inputs.logits.read().clone()
        for row, request in zip(logits, self._requests):
            try:
                if request.process and not request.ending:
                    row.copy_(request.process(request.ids, row.clone()))
            except BaseException as error:  # The caller's own code has raised it.
                request.end(error)
        self._inputs.logits = Buffer(logits)
