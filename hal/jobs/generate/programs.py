"""Finding the prefill and decode programs of a model, which may change between two tokens."""

from __future__ import annotations

import functools
import itertools
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Callable, Hashable, Iterator, Sequence, TypeVar

from hal._torch.eager import is_copy_on_write, storage_address
from hal.dispatch.dispatcher import Dispatcher
from hal.errors import CompileError, IncompatibleConfigError
from hal.frontend.context import current_context
from hal.frontend.guards import Guards
from hal.frontend.tensors import storage_of
from hal.jobs.generate.jobs import HINTS
from hal.jobs.generate.layout import Layout
from hal.jobs.generate.library import DECODE, STEP, Memory, Tokens
from hal.jobs.generate.sizes import CHUNK, LARGE_CHUNK, Sizes
from hal.runtime.variant import Retired, Variant
from hal.stages import uninterrupted

T = TypeVar("T")

_STEPS_PER_CHECK = 16
"""The guards take a twentieth of a step's time, so they run this seldom if no user's code comes between the steps."""
_MOST_REMEMBERED = 256
"""One symbolic program may serve any number of sizes."""


class Programs:
    """The steps for a cache of one layout, and for an encoder's memory that is like `memory`."""

    def __init__(self, dispatcher: Dispatcher, layout: Layout, memory: Memory, has_callbacks: bool = True) -> None:
        self.dispatcher, self.layout, self._memory = dispatcher, layout, memory
        self.has_callbacks = has_callbacks
        """Whether code that may change the model runs between two steps. Otherwise only other threads can."""
        self.changes = 0
        """How often the model may have changed."""
        self._watch, self._steps = _ModelWatch(dispatcher), itertools.count(1)
        self._variants: dict[Hashable, Variant] = {}
        likes = {name: like for name, like in memory.items() if name != "cache"}
        self._key = (
            bool(layout.windows),
            layout.right_aligned,
            *((name, t.dtype, t.device, t.shape[1:]) for name, t in likes.items()),
        )

    def is_symbolic(self) -> bool:
        """Whether one program takes any sizes."""
        return is_symbolic(self.dispatcher)

    def chunk(self, prefers_large: bool = False) -> int:
        """The most tokens in a run of prefill."""
        layout = self.layout
        if self.dispatcher.selection.plugin.backend.switches_slowly or not layout.takes_chunks:
            return 1
        is_large = (prefers_large or self.is_symbolic()) and not (layout.windows or layout.is_recurrent)
        return LARGE_CHUNK if is_large else CHUNK

    def run(self, sizes: Sizes, tokens: Tokens, outputs: Sequence[str], action: Callable[[Variant], T]) -> T:
        """Give `action` the variant for these sizes, and for the model as it is now. No signal interrupts it."""
        while True:
            self.follow_model(self.has_callbacks or next(self._steps) % _STEPS_PER_CHECK == 0)
            variant = self.variant(sizes, tokens, outputs)
            variant.last_used = next(self.dispatcher.variants.clock)
            try:
                with self.dispatcher.turn(), uninterrupted():
                    return action(variant)
            except Retired:
                self._variants.clear()

    def follow_model(self, in_full: bool) -> None:
        """Look the programs up again if the model has changed. See `_ModelWatch.is_unchanged`."""
        if not self._watch.is_unchanged(in_full):
            self.check_changed_model()
            self._watch, self._variants, self.changes = _ModelWatch(self.dispatcher), {}, self.changes + 1

    def check_changed_model(self) -> None:
        """A subclass may raise here, if it cannot follow the change."""

    def variant(self, sizes: Sizes, tokens: Tokens, outputs: Sequence[str], upcoming: Sizes | None = None) -> Variant:
        """If it has to be compiled, so is the variant for the `upcoming` sizes, at the same time."""
        kinds = tuple((name, t.dtype, t.device, t.shape[2:]) for name, t in tokens.items())
        key = STEP, sizes, kinds, self._key, tuple(outputs), current_context()
        if key not in self._variants:
            if len(self._variants) >= _MOST_REMEMBERED:
                self._variants.clear()

            def example(sizes: Sizes) -> Callable[[], dict[str, Any]]:
                return functools.partial(self.layout.example, sizes, tokens, self._memory, outputs)

            with remembering_refusal(self.dispatcher, key):
                self._variants[key] = self.dispatcher.variant(key, example(sizes), upcoming and example(upcoming))
        return self._variants[key]


@contextmanager
def remembering_refusal(dispatcher: Dispatcher, key: Hashable) -> Iterator[None]:
    """With `fallback`, each call of `generate` goes on after a refusal. The next call is not to wait for it again."""
    refusal = dispatcher.variants.table.memo.get((CompileError, key))
    if refusal is not None:
        raise refusal.with_traceback(None)
    try:
        yield
    except CompileError as error:
        if dispatcher.selection.config.fallback:
            dispatcher.variants.table.remember((CompileError, key), error)
        raise


def is_symbolic(dispatcher: Dispatcher) -> bool:
    """Whether one program takes any sizes. Before a step is compiled, whether one would."""
    modes = [plan.mode for plan in dispatcher.variants.table.plans if plan.example.spec.entry in (STEP, DECODE)]
    return modes[0] == "symbolic" if modes else dispatcher.selection.plugin.backend.symbolic_sizes


def runs_ahead(dispatcher: Dispatcher) -> bool:
    """Whether to launch a step before the last one is read. On a CPU, that would only delay each token."""
    return dispatcher.selection.device_name != "cpu"


def refuse_unsuited(dispatcher: Dispatcher) -> None:
    """Raise for a config that cannot generate."""
    selection, source = replace(dispatcher.selection, hints=HINTS), dispatcher.variants.table.source
    batching = selection.plugin.implements("hal_batching") and selection.plugin.batching(selection.request(source))
    if selection.config.training or (batching and batching.factor > 1):
        purpose = "training" if selection.config.training else "a device that splits each batch"
        message = f"a model that is compiled for {purpose} cannot generate"
        raise IncompatibleConfigError(message, help="compile it again for plain inference", stage="config")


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
