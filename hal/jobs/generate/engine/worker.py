"""The engine's thread. In each turn it admits requests, reads a chunk of each new prompt, and decodes a token."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import Iterator, Sequence

import torch

from hal.errors import ExecutionError
from hal.frontend.context import current_context
from hal.frontend.guards import Guards
from hal.jobs.generate.engine.batch import Batch
from hal.jobs.generate.engine.request import Request
from hal.jobs.generate.engine.runner import Runner
from hal.jobs.generate.engine.scheduler import Scheduler, Slot
from hal.jobs.generate.loop import not_finite_error


class _StepFailed(Exception):
    """A run has failed, and the rest of the turn is skipped."""


def _closed_error() -> ExecutionError:
    return ExecutionError("the engine was closed", code="closed", help="make a new one in this process", stage="run")


class Worker:
    """Other threads call `submit` and `close`. The lock guards the queue; no step runs under it."""

    def __init__(self, runner: Runner, slots: int, max_queue: int) -> None:
        self._runner, self._max_queue = runner, max_queue
        self._scheduler = Scheduler(slots, runner.programs.layout)
        self._batches: dict[tuple[Slot, ...], Batch] = {}
        self._tainted: set[Slot] = set()
        """Slots that may hold a NaN."""
        self._guards, self._changes = self._new_guards(), runner.programs.changes
        self._context, self._closed, self._has_work = current_context(), False, threading.Condition()
        self._thread = threading.Thread(target=self._work, name="hal-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        """Add a request to the queue, or raise if that is full."""
        with self._has_work:
            if self._closed or not self._thread.is_alive():  # A forked process has no such thread.
                raise _closed_error()
            scheduler = self._scheduler
            scheduler.drop_ended()
            running = len(scheduler.in_use()) - len(scheduler.ended())
            if len(scheduler.waiting) + running >= self._max_queue + len(scheduler.slots):
                message = f"the engine's slots are all in use, and {self._max_queue} requests are waiting"
                help = "submit it again later, or raise max_queue or slots"
                raise ExecutionError(message, code="queue-full", help=help, stage="run")
            scheduler.waiting.append(request)
            self._has_work.notify()

    def close(self) -> None:
        """End every request with an error, and wait for the thread."""
        with self._has_work:
            self._closed = True
            self._has_work.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self) -> None:
        failure: BaseException = _closed_error()
        try:
            with torch.no_grad(), self._context.applied(False):
                while self._wait_for_work():
                    try:
                        self._turn()
                    except _StepFailed:
                        continue
        except BaseException as error:  # No caller may be left waiting.
            failure = error
        with self._has_work:
            self._closed = True
            for request in [*self._scheduler.waiting, *(slot.request for slot in self._scheduler.slots)]:
                if request is not None:
                    request.end(failure)
        self._batches = {}
        self._runner.cache.clear()

    def _wait_for_work(self) -> bool:
        with self._has_work:
            self._has_work.wait_for(lambda: self._closed or self._scheduler.waiting or self._scheduler.in_use())
            return not self._closed

    def _turn(self) -> None:
        scheduler = self._scheduler
        if scheduler.ended() or any(batch.steps_left <= 0 for batch in self._batches.values()):
            self._end_batches()
            self._release()
        if scheduler.can_admit():
            self._admit()
        for slot in scheduler.prefilling():
            with self._blaming([slot]):
                if not self._runner.prefill(slot):
                    self._deliver(slot, -1)
        groups = scheduler.batches()
        if groups != list(self._batches):
            self._end_batches()
            groups = scheduler.batches()
        for slots in groups:
            with self._blaming(slots):
                batch = self._batches[slots] = self._batches.get(slots) or Batch(self._runner, slots)
                batch.launch()
            self._read(slots, leaving=batch.ahead)

    def _end_batches(self) -> None:
        """Read every step that has been launched, after which the host knows all that the device does."""
        for slots in self._batches:
            self._read(slots, leaving=0)
        self._batches = {}

    def _read(self, slots: tuple[Slot, ...], leaving: int) -> None:
        while len(self._batches[slots].unread) > leaving:
            with self._blaming(slots):
                tokens = self._batches[slots].read()
            for slot, token in zip(slots, tokens):
                self._deliver(slot, token)

    def _deliver(self, slot: Slot, token: int) -> None:
        request = slot.request
        assert request is not None
        if token < 0:
            self._tainted.add(slot)
            request.end(not_finite_error())
        if request.ending:
            return
        request.runs_alone = False
        request.add(token)
        if request.is_past_switch() != slot.is_past_switch:
            slot.is_past_switch, slot.is_reusable = True, slot.is_reusable and request.rereads
            if request.rereads:
                request.start_over()
                slot.empty()

    def _release(self) -> None:
        for slot in self._scheduler.ended():
            if slot in self._tainted:
                with self._blaming([]):
                    self._runner.cache.wipe(slot.index)
                self._tainted.remove(slot)
                slot.empty()
            with self._has_work:
                self._scheduler.release(slot)

    def _admit(self) -> None:
        """A slot's tokens are of no use to a new request if the model has changed since they were read."""
        programs, scheduler = self._runner.programs, self._scheduler
        try:
            is_same = self._guards.hold()
            if not is_same:
                programs.dispatcher.update()
                self._guards = self._new_guards()
            programs.follow_model(in_full=True)
        except Exception as error:
            with self._has_work:
                while scheduler.waiting:
                    scheduler.waiting.popleft().end(error)
            return
        if not is_same or programs.changes != self._changes:
            self._changes = programs.changes
            for slot in scheduler.slots:
                slot.is_reusable = False
        with self._has_work:
            scheduler.drop_ended()
            while scheduler.can_admit():
                scheduler.admit()

    def _new_guards(self) -> Guards:
        """Unlike the table's own, these watch the weights' values on every backend."""
        table = self._runner.programs.dispatcher.variants.table
        return Guards(table.source.survey, table.reads)

    @contextmanager
    def _blaming(self, slots: Sequence[Slot]) -> Iterator[None]:
        """If a run fails, the cache is lost, and every request reads its tokens again.

        A request that ran alone ends with the error. Those of a batch each run alone next, to find the cause.
        """
        try:
            yield
        except Exception as error:
            for request in (slot.request for slot in slots if slot.request):
                if len(slots) == 1:
                    request.end(error)
                request.runs_alone = True
            self._batches, self._tainted = {}, set()
            self._runner.cache.clear()
            for slot in self._scheduler.slots:
                slot.empty()
            raise _StepFailed from None
