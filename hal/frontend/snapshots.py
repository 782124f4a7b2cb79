"""Seeing which Python values a run of a copy of a model has changed, and changing them back.

A copy of a model still shares globals, class attributes and most closures with the caller.
"""

from __future__ import annotations

import copy
import queue
from collections import deque
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hal._torch.eager import tables_of_handle
from hal.frontend.effects import fill
from hal.frontend.guards import Reads, guarded
from hal.frontend.isolation import GLOBAL_GENERATORS, global_generator_states
from hal.frontend.locking import reserving
from hal.frontend.paths import MISSING, PLAIN, Path, is_within, locate
from hal.frontend.shadow import on_scratch, restore_attributes
from hal.frontend.survey import Entry, Survey, generator_state

T = TypeVar("T")


class Change(NamedTuple):
    """A value that a run changed. `old` is `new` if it was changed in place. Either may be `MISSING`."""

    path: Path
    old: Any
    new: Any


class Snapshot:
    """The values that `scratch`, a copy of a model, can reach before a run. Only those behind `reads` count."""

    def __init__(self, scratch: nn.Module) -> None:
        with reserving(self) as reserved:
            self.scratch, self.before, self.reads = scratch, Survey(scratch), Reads(None)
            for _, value, place, items, _ in self.before.entries.values():
                reserved.update(map(id, (value, items, place and (place.cls or place.holder))))
        # A hook's handle may act on the caller's model, even from a copy.
        handles = [entry.value for entry in self.before.entries.values() if isinstance(entry.value, RemovableHandle)]
        tables = [table for handle in handles for table in tables_of_handle(handle)]
        self._hook_tables = [(table, dict(table)) for table in tables]
        self.is_unchanged = False
        """Set it if the last run is known to have changed nothing. `undo` then needs no further survey."""
        self._draws = global_generator_states()
        self._contents = {
            id(entry.value): contents
            for path, entry in self.before.entries.items()
            if (contents := self._contents_of(path, entry)) is not None
        }

    def changes(self, earlier: Survey, later: Survey) -> list[Change]:
        """Each location that holds another value in the later survey, and each value that was changed in place."""
        paths = (path for path in {**earlier.entries, **later.entries} if path[0][1] != "training")
        differing = [path for path in paths if _fact(earlier, path) != _fact(later, path)]
        reached = {*guarded(earlier, self.reads), *guarded(later, self.reads)} if differing else set()
        found: dict[Any, Change] = {}
        for path in filter(reached.__contains__, differing):
            change = _outermost_change(path, earlier, later)
            if change and not any(is_within(change.path, each.path) for each in found.values()):
                # Several paths may lead to one container, or to one variable.
                found.setdefault(id(change.old) if change.old is change.new else self._identity(change.path), change)
        return list(found.values())

    def undo(self, only_shared_with: nn.Module | None = None) -> list[Change]:
        """Restore every changed value, or only the values that are shared with another model. Returns all changes."""
        changes = [] if self.is_unchanged else self.changes(self.before, Survey(self.scratch))
        for table, hooks in self._hook_tables:
            if hooks.keys() - table.keys():
                fill(table, {**hooks, **table})
        for path, old, new in [c for c in changes if only_shared_with is None or self.is_shared(c, only_shared_with)]:
            if old is not new:
                with suppress(LookupError):
                    locate(self.scratch, path).write(old)
            if (contents := self._contents.get(id(old))) is not None:
                _restore(old, contents)
        return changes

    def is_shared(self, change: Change, model: nn.Module) -> bool:
        """Whether the changed value or location belongs to `model` as well as to the scratch copy."""
        try:
            own, original = (locate(each, change.path) for each in (self.scratch, model))
        except LookupError:
            return False
        return own.read() is original.read() if change.old is change.new else own.holder is original.holder

    def removed_a_hook(self) -> bool:
        """Whether the run called `remove()` on a hook's handle."""
        return any(hooks.keys() - table.keys() for table, hooks in self._hook_tables)

    def drew_past_hal(self) -> bool:
        """Whether the run drew from a global generator through a name from `from random import ...`."""
        entries = guarded(self.before, self.reads).values() if global_generator_states() != self._draws else ()
        return any(entry.value is generator for entry in entries for generator in GLOBAL_GENERATORS)

    def _identity(self, path: Path) -> Any:
        try:
            location = locate(self.scratch, path)
        except LookupError:
            return path
        return id(location.holder), location.key

    def _contents_of(self, path: Path, entry: Entry) -> Any:
        """A copy of the value's contents, if they can change in place without any surveyed part changing."""
        value = entry.value
        if path in self.before.constants and isinstance(value, Tensor):
            return None if isinstance(value, nn.Parameter) else value.detach().clone()  # Another model owns it.
        if isinstance(value, queue.SimpleQueue):
            return value.qsize()
        if path in self.before.constants:
            return value.copy() if isinstance(value, (numpy.ndarray, bytearray)) else None
        if isinstance(value, (list, deque, set)) or (isinstance(value, dict) and isinstance(entry.outline, dict)):
            return copy.copy(value)
        return None if any(value is each for each in GLOBAL_GENERATORS) else generator_state(value)


@contextmanager
def undoing_changes(scratch: nn.Module) -> Iterator[Snapshot]:
    """Inside the block, a shadow can run as the caller would run the model. Its changes are undone afterwards."""
    restore_attributes(scratch)
    snapshot = Snapshot(scratch)
    try:
        yield snapshot
    finally:
        snapshot.undo()


def run_and_undo(model: nn.Module, action: Callable[[nn.Module], T]) -> T:
    """Run `action` on a copy of the model, and undo what it does to values that the copy shares."""

    def run(scratch: nn.Module) -> T:
        with undoing_changes(scratch):
            return action(scratch)

    return on_scratch(model, run)


def _fact(survey: Survey, path: Path) -> Any:
    """The fact at a path, with a tensor's identity added: a weight's fact has only its name and type."""
    entry = survey.entries.get(path)
    return entry and (entry.fact, id(entry.value) if isinstance(entry.value, Tensor) else None)


def _outermost_change(path: Path, earlier: Survey, later: Survey) -> Change | None:
    """The change that makes the facts at this path differ. None for a dict or an object: its parts show the change."""
    for length in range(1, len(path) + 1):
        then, now = (survey.entries.get(path[:length]) for survey in (earlier, later))
        if then is None or now is None:
            if not all(_would_list(each, path[:length]) for each in (earlier, later)):
                return None
            return Change(path[:length], then.value if then else MISSING, now.value if now else MISSING)
        if then.value is not now.value and (now.place or isinstance(now.value, PLAIN)):
            return Change(path[:length], then.value, now.value)
        is_resized = isinstance(now.value, list) and isinstance(now.outline, int) and then.outline != now.outline
        if is_resized or isinstance(now.value, deque):  # A full deque keeps its length.
            return Change(path[:length], now.value, now.value)
    assert now is not None
    has_parts = isinstance(now.items, dict) and not isinstance(now.outline, dict)
    has_parts = has_parts and generator_state(now.value) is None
    is_alias = path in earlier.links or path in later.links
    return None if has_parts or is_alias else Change(path, now.value, now.value)


def _would_list(survey: Survey, path: Path) -> bool:
    """Whether the survey would have an entry at this path, if there were a value."""
    if len(path) > 1:
        return path[:-1] not in survey.links and path[:-1] not in survey.unlisted
    owner = path[0][0]
    is_class = isinstance(owner, type)
    return any(issubclass(cls, owner) for cls in survey.classes) if is_class else owner in survey.modules


def _restore(value: Any, contents: Any) -> None:
    if isinstance(value, Tensor):
        if not torch.equal(value, contents):
            value.detach().copy_(contents)
    elif isinstance(value, numpy.ndarray):
        if value.flags.writeable:
            value[...] = contents
    elif isinstance(value, queue.SimpleQueue):
        for item in [value.get_nowait() for _ in range(value.qsize())][:contents]:
            value.put(item)
    elif isinstance(value, (list, deque, set, dict, bytearray)):
        fill(value, contents)
    elif isinstance(value, numpy.random.Generator):
        value.bit_generator.state = contents
    else:
        (getattr(value, "set_state", None) or value.setstate)(contents)
