"""Sorting the Python values that forward changes into effects to replay, caches to leave out, and state to refuse."""

from __future__ import annotations

import itertools
import queue
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import MODULE_TABLES
from hal.errors import InputError
from hal.frontend.calls import Call
from hal.frontend.eager import EagerRun
from hal.frontend.effects import (
    ASSIGN,
    CACHE,
    COLLECT,
    COLLECTIONS,
    INITIALIZE,
    Effect,
    Unreadable,
    names_of,
    python_state_error,
    replay,
)
from hal.frontend.flat import Outcome, invoke
from hal.frontend.frames import is_model_code
from hal.frontend.isolation import PrivateRng, reseed
from hal.frontend.paths import EVERY_MODULE, MISSING, Field, Path, Position, is_within, locate
from hal.frontend.shadow import slots
from hal.frontend.snapshots import Change, Snapshot
from hal.frontend.survey import STRUCTURE, Survey
from hal.frontend.tensors import agree, resized
from hal.frontend.tree import Builder, Flattener

_ROUNDING = 1e-4
_MANY_ITEMS = 100_000


def find_effects(model: nn.Module, snapshot: Snapshot, run: EagerRun, call: Call) -> tuple[Effect, ...]:
    """The call's known effects, and the new effects of `run` on the snapshot's copy. Raises for Python state."""
    if snapshot.removed_a_hook():
        raise python_state_error(["a hook that is removed during the call"])
    after = Survey(snapshot.scratch)
    changes = snapshot.changes(snapshot.before, after)
    if not changes and not call.spec.effects:
        snapshot.is_unchanged = True
        return ()
    return _Finder(model, snapshot, run, call).find(changes, after)


class _Finder:
    """Guesses an effect for each change, and tests it: with the earlier value hidden, forward must act as before."""

    def __init__(self, model: nn.Module, snapshot: Snapshot, run: EagerRun, call: Call) -> None:
        self._model, self._snapshot, self._scratch, self._call = model, snapshot, snapshot.scratch, call
        own, originals = slots(snapshot.scratch), slots(model)
        self._written = [(own[name].tensor, originals[name].tensor) for name in run.written]
        self._results = [tensor.detach().clone() for tensor in run.leaves]

    def find(self, changes: list[Change], after: Survey) -> tuple[Effect, ...]:
        known = [effect for effect in self._call.spec.effects if effect.kind != CACHE]
        changes = self._unknown(changes)
        paths = [*(change.path for change in changes), *(effect.path for effect in known)]
        values = {path: self._value_at(path) for path in paths}
        refusal = python_state_error(names_of(paths))
        if any(_is_out_of_reach(change) for change in changes) or self._run([]) is None:
            raise refusal
        # A change that a second run repeats is an effect. Any other is an initialization or a cache.
        again = self._unknown(self._snapshot.changes(after, Survey(self._scratch)))
        effects = _outermost([*known, *map(_guess, again)])
        if not all(map(_can_replay, effects)):
            raise refusal

        once = [change for change in changes if not any(is_within(change.path, each.path) for each in effects)]
        caches = []
        for group in _alike(once):
            found = self._as_effects(group, effects)
            effects = _outermost([*effects, *found])
            caches += [change for change in group if not any(each.path == change.path for each in found)]
        self._snapshot.undo()
        if not self._replays_to(effects, values):
            raise python_state_error(names_of([effect.path for effect in effects]))
        self._check_caches(caches, values)
        shared = [Effect(change.path, CACHE) for change in caches if self._snapshot.is_shared(change, self._model)]
        return tuple(dict.fromkeys([*effects, *(e for e in self._call.spec.effects if e.kind == CACHE), *shared]))

    def _unknown(self, changes: list[Change]) -> list[Change]:
        """The changes, without any to a tensor that is already known to be a cache."""
        cached = {effect.path for effect in self._call.spec.effects if effect.kind == CACHE}
        return [change for change in changes if not (change.path in cached and isinstance(change.old, Tensor))]

    def _as_effects(self, group: list[Change], others: list[Effect]) -> list[Effect]:
        """The effects for changes that a second run did not repeat. There are none if forward reads the values."""
        guesses = list(map(_guess, group))
        outcome = self._run([*others, *guesses]) if all(map(_can_replay, guesses)) else None
        if outcome is None:
            return []
        written = {write.effect for write in outcome.writes}
        found = []
        for (path, old, _), guess in zip(group, guesses):
            if guess in written:
                found.append(guess)
            elif old is None or old is MISSING:  # Forward only asks whether there is a value.
                found.append(Effect(path, INITIALIZE, starts_missing=old is MISSING))
        return found

    def _replays_to(self, effects: list[Effect], values: dict[Path, Any]) -> bool:
        """Whether the effects are the same in each run, and replaying them gives the first run's `values`."""
        if not effects:
            return True
        outcome = self._run(effects)
        self._snapshot.undo()
        later = self._run(effects)
        self._snapshot.undo()
        if outcome is None or later is None or outcome.writes != later.writes:
            return False
        if not agree(outcome.written_tensors, later.written_tensors):
            return False
        if self._asks_for_a_length(effects) or self._asks_for_none(outcome):
            return False
        try:
            replay(self._scratch, outcome.writes, Builder(outcome.written_tensors, outcome.containers))
            paths = [path for path in values if any(is_within(path, effect.path) for effect in effects)]
            return all(_same(values[path], self._value_at(path)) for path in paths)
        except Exception:  # For example, the replay adds to a value that is missing.
            return False
        finally:
            self._snapshot.undo()

    def _asks_for_a_length(self, effects: list[Effect]) -> bool:
        """Whether forward takes or limits the length of a list that it adds to, which a marker cannot show."""
        lists = [locate(self._scratch, effect.path).read() for effect in effects if effect.kind == COLLECT]
        watched = {id(each): _LongList() for each in lists if type(each) is list}
        if not watched:
            return False
        for path, entry in self._snapshot.before.entries.items():
            if id(entry.value) in watched and entry.place is not None:
                locate(self._scratch, path).write(watched[id(entry.value)])
        self._run([])
        was_asked = any(each.was_measured() for each in watched.values())
        self._snapshot.undo()
        return was_asked

    def _asks_for_none(self, outcome: Outcome) -> bool:
        """Whether the results change if a value that forward replaces is None, which `Unreadable` cannot show."""
        replaced = [effect.path for effect, action, _ in outcome.writes if effect.kind == ASSIGN and action == "set"]
        if not replaced:
            return False
        for path in replaced:
            locate(self._scratch, path).write(None)
        differs = self._run([]) is None
        self._snapshot.undo()
        return differs

    def _check_caches(self, caches: list[Change], values: dict[Path, Any]) -> None:
        """Raise if a cache depends on an earlier call's inputs or random numbers. A program would recompute it."""
        paths = [path for path, _, _ in caches]
        for inputs in _other_inputs(self._call.tensors) if caches else ():
            same_shapes = all(new.shape == old.shape for new, old in zip(inputs, self._call.tensors))
            reseed(1)
            differing = []
            with suppress(Exception), PrivateRng():  # The model may refuse these inputs.
                spec = self._call.spec._replace(effects=())
                invoke(self._scratch, spec, spec.with_strides(inputs))
                with_tensors = [path for path in paths if same_shapes and values[path] and values[path][1]]
                differing = [path for path in with_tensors if not agree(values[path][1], self._value_at(path)[1])]
                reseed(0)
                leaves = invoke(self._scratch, spec, self._inputs()).leaves
                differing = differing or ([] if _are_near(self._results, leaves) else paths)
            self._snapshot.undo()
            if differing:
                raise python_state_error(names_of(differing))

    def _run(self, effects: Collection[Effect]) -> Outcome | None:
        """Run forward and record these effects. None if the run fails, or gives other results than the first."""
        reseed(0)
        spec = self._call.spec._replace(effects=tuple(effects))
        self._restore_buffers()
        try:
            with PrivateRng():
                outcome = invoke(self._scratch, spec, self._inputs())
        except Exception:
            return None
        finally:
            self._restore_buffers()
        return outcome if agree(self._results, outcome.own_leaves) else None

    def _restore_buffers(self) -> None:
        """Reset the buffers that a run updates but that are not passed as state: the backend updates those itself."""
        for tensor, original in self._written:
            tensor.data.copy_(original)

    def _inputs(self) -> list[Tensor]:
        return self._call.spec.with_strides([tensor.clone() for tensor in self._call.tensors])

    def _value_at(self, path: Path) -> Any:
        """The value's structure and copies of its tensors; or None, if the value cannot be flattened."""
        flattener = Flattener(list(self._scratch.modules()))
        try:
            node = flattener.visit(locate(self._scratch, path).read())
        except (InputError, LookupError):
            return None
        return node, [tensor.detach().clone() for tensor in flattener.tensors]


class _LongList(list):  # type: ignore[type-arg]
    """Stands in for a list after many calls, and notices if forward depends on its length."""

    def __init__(self) -> None:
        self._marker, self._length_was_taken = Unreadable(), False
        super().__init__([self._marker] * _MANY_ITEMS)

    def __len__(self) -> int:
        self._length_was_taken |= is_model_code(sys._getframe(1)) and self._earlier_items() > 0
        return super().__len__()

    def was_measured(self) -> bool:
        """Whether its length was taken before it was cleared, or some of its earlier items were dropped."""
        return self._length_was_taken or 0 < self._earlier_items() < _MANY_ITEMS

    def _earlier_items(self) -> int:
        return sum(item is self._marker for item in self)


def _guess(change: Change) -> Effect:
    path, old, new = change
    if old is new and isinstance(new, COLLECTIONS):
        return Effect(path, COLLECT, container=(type(new), getattr(new, "maxlen", None)))
    return Effect(path, ASSIGN)


def _is_out_of_reach(change: Change) -> bool:
    """Whether no replay could make the change: a global hook made it, or it may have woken another thread."""
    in_queue = any(isinstance(step, Field) and issubclass(step.cls, queue.Queue) for step in change.path)
    in_queue = in_queue or isinstance(change.new, queue.SimpleQueue)
    return in_queue or change.path[0][0] is EVERY_MODULE


def _can_replay(effect: Effect) -> bool:
    """False for an entry of a module's own tables, and for a dict's key that has no meaning in a copy."""
    path = effect.path
    in_table = path[0][1] in (*STRUCTURE, *MODULE_TABLES) and len(path) <= 2
    return not in_table and not any(isinstance(step, Position) for step in path)


def _outermost(effects: Sequence[Effect]) -> list[Effect]:
    """One effect for each path, without any that lies inside another effect's location."""
    by_path = {effect.path: effect for effect in reversed(effects)}
    inner = {path for path in by_path if any(path[:length] in by_path for length in range(1, len(path)))}
    return [by_path[path] for path in dict.fromkeys(effect.path for effect in effects) if path not in inner]


def _alike(changes: list[Change]) -> list[list[Change]]:
    """Group changes by their attribute's or variable's name, so that all layers of a model are tried in one run."""
    groups: dict[Any, list[Change]] = defaultdict(list)
    for change in changes:
        (name,) = names_of([change.path])
        groups[name.rpartition(".")[2], type(change.new), getattr(change.path[-1], "name", None)].append(change)
    return list(groups.values())


def _other_inputs(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Inputs like these with other values; and then with a first or a second dimension that is longer, or shorter."""
    for shift in (1, -1):
        yield [_with_other_values(tensor, shift) for tensor in tensors]
    for dim, step in itertools.product((0, 1), (1, -1)):
        size = next((tensor.shape[dim] for tensor in tensors if tensor.dim() > dim), 0)
        shapes = [[n + step if (at, n) == (dim, size) else n for at, n in enumerate(t.shape)] for t in tensors]
        if min(size, size + step) > 0:
            yield [resized(tensor, shape).clone() for tensor, shape in zip(tensors, shapes)]


def _with_other_values(tensor: Tensor, shift: int) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor * 0.5 + shift / 8
    if tensor.dtype == torch.bool or not tensor.is_cpu:  # An index out of range would stop a GPU.
        return tensor.flatten().roll(shift).view(tensor.shape)
    return (tensor + shift).clamp(min=0)


def _are_near(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Nearly equal results. A cached table of another length may round differently."""

    def is_near(a: Tensor, b: Tensor) -> bool:
        scale = float(a.abs().nan_to_num(0, 0, 0).max()) if a.numel() and a.is_floating_point() else 0.0
        return agree([a], [b]) or (a.shape == b.shape and torch.allclose(a, b, 0, _ROUNDING * scale, equal_nan=True))

    return len(first) == len(second) and all(map(is_near, first, second))


def _same(first: Any, second: Any) -> bool:
    return bool(first and second and first[0] == second[0] and agree(first[1], second[1]))
