"""Which request has which slot, and which of them share a step. It holds no tensors."""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Sequence

from hal.jobs.generate.engine.request import Request
from hal.jobs.generate.layout import Layout
from hal.jobs.generate.sizes import CHUNK


@dataclass(eq=False)
class Slot:
    """One row of the cache. It holds the first `length` of `ids`, and keeps them once its request has ended."""

    index: int
    request: Request | None = None
    ids: list[int] = field(default_factory=list)
    length: int = 0
    written: int = 0
    """One more than the latest position that a token, or padding, was written to."""
    is_past_switch: bool = False
    """See `Request.switch`."""
    is_reusable: bool = True
    """False if a later request would compute other keys for the same tokens."""
    last_used: int = 0

    def advance(self, tokens: int, with_padding: int) -> None:
        """Note a run that has added tokens."""
        self.length, self.written = self.length + tokens, max(self.written, self.length + with_padding)

    def empty(self) -> None:
        """Forget what it holds."""
        self.length = self.written = 0


class Scheduler:
    """Requests are admitted in the order of their arrival."""

    def __init__(self, slots: int, layout: Layout) -> None:
        self.slots, self._layout = [Slot(index) for index in range(slots)], layout
        self.waiting: deque[Request] = deque()
        self._clock = itertools.count(1)

    def in_use(self) -> list[Slot]:
        """The slots that have a request."""
        return [slot for slot in self.slots if slot.request]

    def ended(self) -> list[Slot]:
        """The slots whose request has ended."""
        return [slot for slot in self.slots if slot.request and slot.request.ending]

    def release(self, slot: Slot) -> None:
        """Free a slot for the next request."""
        slot.request, slot.last_used = None, next(self._clock)

    def drop_ended(self) -> None:
        """Forget the requests that were cancelled while they were waiting."""
        self.waiting = deque(request for request in self.waiting if not request.ending)

    def can_admit(self) -> bool:
        """Whether a request is waiting while a slot is free."""
        return bool(self.waiting) and len(self.in_use()) < len(self.slots)

    def admit(self) -> None:
        """Give the first waiting request the free slot that holds most of its prompt; or else the oldest."""
        request, free = self.waiting.popleft(), [slot for slot in self.slots if not slot.request]
        shared = {slot: self._reusable(slot, request) for slot in free}
        # A few shared tokens, such as a chat template's first, are not worth the loss of another conversation.
        worthy = [slot for slot in free if shared[slot] and shared[slot] >= min(slot.length / 2, CHUNK)]
        slot = max(worthy, key=shared.__getitem__) if worthy else min(free, key=lambda s: (s.length > 0, s.last_used))
        if not shared[slot]:
            slot.empty()
        slot.request, slot.ids, slot.length, slot.is_reusable = request, request.ids, shared[slot], True
        slot.is_past_switch = request.is_past_switch()

    def prefilling(self) -> list[Slot]:
        """The slots that lack more than their request's last token, which a decode step adds."""
        return [slot for slot in self._running() if slot.length < len(slot.ids) - 1]

    def batches(self) -> list[tuple[Slot, ...]]:
        """The slots that are ready to decode, grouped into steps."""
        ready = [slot for slot in self._running() if slot.length >= len(slot.ids) - 1]
        alone = [slot for slot in ready if not self._layout.own_positions or (slot.request and slot.request.runs_alone)]
        together = tuple(slot for slot in ready if slot not in alone)
        return [(slot,) for slot in alone] + ([together] if together else [])

    def _running(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.request and not slot.request.ending]

    def _reusable(self, slot: Slot, request: Request) -> int:
        """How many of the prompt's tokens the slot can keep. The last one is always run, for its logits."""
        if not slot.is_reusable or slot.is_past_switch != request.is_past_switch():
            return 0
        shared = _shared_prefix(slot.ids[: slot.length], request.ids[:-1])
        return shared if self._layout.can_rewind(slot.written, shared) else 0


def _shared_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (ours, theirs) in enumerate(zip(first, second)) if ours != theirs)
    return next(differences, min(len(first), len(second)))
