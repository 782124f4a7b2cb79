"""The call path that all jobs share: bind the arguments, find their variant, and compile it if there is none."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Callable, Hashable, Iterator, Mapping, Sequence, TypeVar

from torch import Tensor

from hal.compiler.pipeline import Derive
from hal.compiler.selection import Selection
from hal.dispatch.variants import Variants
from hal.errors import HalError, closed_error
from hal.frontend.calls import Call
from hal.frontend.context import without_autocast
from hal.frontend.locking import compile_lock_for
from hal.frontend.source import Source
from hal.report import Report
from hal.runtime import forks
from hal.runtime.table import Table
from hal.runtime.variant import Retired, Variant
from hal.sizes.by_value import Padding
from hal.stages import interruptible

T = TypeVar("T")
Keywords = Callable[[], Mapping[str, Any]]
"""Makes a call's arguments."""


class _NotReady(Exception):
    """The table has no variant for the call."""


class Dispatcher(ABC):
    """Sends one model's calls to its variants. A subclass runs the variant, in `_run`."""

    always_takes_turns = False
    """Whether calls hold the model's lock even on a thread-safe backend."""

    def __init__(self, selection: Selection, source: Source, derive: Derive | None = None) -> None:
        self.model, self.selection = source.model, selection
        self.variants = Variants(selection, source, derive)
        self.helpers: dict[Hashable, Variant | None] = {}
        """Programs of hal's own that work on this model's buffers, and that close with it."""
        self._backend = selection.plugin.backend

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the variant for these arguments. It is compiled first if it is missing, or if the model has changed."""
        forks.refuse_after_fork(self._backend)
        prepared = None
        while True:
            in_turn = self._takes_turns(self.variants.table)
            with self.variants.lock if in_turn else nullcontext(), suppress(_NotReady, Retired):
                table = self.variants.table
                # A table that was prepared for this very call is not checked, since a model may change without end.
                if self._takes_turns(table) == in_turn and (table is prepared or table.guards.hold()):
                    return self._run(table, args, kwargs)
            prepared = self.prepare(args, kwargs)

    @abstractmethod
    def _run(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The model's result, by way of `_bind` and `_find`. It must change nothing before it has its variant."""

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], upcoming: Keywords | None = None) -> Table:
        """A current table that has a variant for these arguments, and for the `upcoming` arguments too."""

        def provide(variants: Variants) -> Table:
            variants.update()
            call = self._bind(variants.table, args, kwargs)
            variants.provide(call, self._bind(variants.table, (), upcoming()) if upcoming else None)
            return variants.table

        return self.change(provide)

    def current(self) -> Table:
        """The table, for the model as it is now."""
        forks.refuse_after_fork(self._backend)
        if self.variants.closed or not self.variants.table.guards.hold():
            self.change(Variants.update)
        return self.variants.table

    def variant(self, key: Hashable, keywords: Keywords, upcoming: Keywords | None = None) -> Variant:
        """The variant for these arguments, remembered under `key`, for a job that runs it on its own buffers."""
        table = self.current()
        variant: Variant | None = table.memo.get(key)
        if variant is None:
            variant = table.find(self._bind(table, (), kwargs := keywords()))[1]
        while variant is None:
            table = self.prepare((), kwargs, upcoming)
            variant = table.find(self._bind(table, (), kwargs))[1]
        table.remember(key, variant)
        variant.last_used = next(self.variants.clock)
        return variant

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Surrounds a direct run of a variant: it takes the lock if the backend needs that, and stops autocast."""
        with nullcontext() if self._backend.thread_safe else self.variants.lock, without_autocast():
            yield

    def change(self, action: Callable[[Variants], T]) -> T:
        """Act on the variants, while nothing else does."""
        forks.claim(self._backend)
        try:
            with compile_lock_for(self.model, self.variants.lock), interruptible():
                if self.variants.closed:
                    raise closed_error()
                return action(self.variants)
        except HalError as error:
            self.selection.annotate(error)
            raise

    @property
    def report(self) -> Report:
        """The report of the latest compilation."""
        return self.variants.report

    def update(self, **how: bool) -> None:
        """Take in a change to the model. See `Variants.update`."""
        self.change(lambda variants: variants.update(**how))

    def close(self) -> None:
        """Calls that are running go on to their end, and the last of them releases the device."""
        if forks.would_hang(self._backend):  # The device is the parent's to release, and calls here already raise.
            return
        with self.variants.lock if self._takes_turns(self.variants.table) else nullcontext():
            self._release()

    def _release(self) -> None:
        self.helpers.clear()
        self.variants.close()

    def _takes_turns(self, table: Table) -> bool:
        return self.always_takes_turns or not self._backend.thread_safe or bool(table.source.state)

    def _bind(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        try:
            call, buckets = table.source.binder.bind(args, kwargs), self.selection.config.buckets
            if buckets and self.variants.pads_by_value(table, call):
                return Padding(buckets, table.source.binder).bind(args, kwargs)
            return call
        except HalError as error:
            error.backend, error.stage = self._backend.name, "inputs"
            raise

    def _finish(self, table: Table, call: Call, variant: Variant, results: Sequence[Tensor]) -> Any:
        """The model's own result, from the flat ones. It applies the call's side effects."""
        moved = [result.to(device) for result, device in zip(results, variant.results.devices)]
        return variant.results.unflatten(call, moved, table.source.state, self.model)

    def _find(self, table: Table, given: Call) -> tuple[Call, Variant]:
        call, variant = table.find(given)
        if variant is None:
            raise _NotReady
        variant.results.check(call)
        variant.last_used = next(self.variants.clock)
        return call, variant
