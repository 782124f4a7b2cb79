"""Python side effects of forward: attributes that it sets, lists that it fills, and counters.

A compiled call runs no Python. So hal's own runs record each effect and undo it, the tensors in it become extra
results of the program, and each call replays it on the caller's objects. `finding_effects.py` finds the effects.
"""

from __future__ import annotations

import operator
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable, Collection, Iterator, NamedTuple, NoReturn, Sequence

from torch import nn

from hal.errors import OR_FALL_BACK, CompileError, InputError
from hal.frontend.locking import any_reserved, compile_lock, compile_lock_for, effects_lock, model_lock, reserving
from hal.frontend.paths import MISSING, Location, Path, describe, locate
from hal.frontend.shadow import slots
from hal.frontend.tree import Builder, Flattener, Node

ASSIGN, INITIALIZE, COLLECT, CACHE = "assign", "initialize", "collect", "cache"
COLLECTIONS = (list, deque, set)

_ADDITIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "radd": lambda total, term: term + total,
    "iadd": operator.iadd,
    "sub": operator.sub,
    "isub": operator.isub,
}


class Effect(NamedTuple):
    """A location that forward writes to. No result depends on the location's earlier value, except for a cache.

    - `ASSIGN`: forward replaces the value, adds to it or deletes it.
    - `INITIALIZE`: forward sets it if it is None or missing.
    - `COLLECT`: forward adds items to the list, deque or set there. It may clear it first, or create it.
    - `CACHE`: forward memoizes a value there. Calls do not replay the write, but hal's runs must undo it.
    """

    path: Path
    kind: str
    starts_missing: bool = False
    """For `INITIALIZE`: whether the location does not exist at first, rather than holding None."""
    container: tuple[Any, int | None] = (list, None)
    """For `COLLECT`: the container's type, and a deque's limit."""


class Write(NamedTuple):
    """What a call does to an effect's location: "set", "add", "delete", "extend" or "refill", with the `value`."""

    effect: Effect
    action: str
    value: Node


def _noting(addition: str) -> Callable[[Unreadable, Any], Unreadable]:
    return lambda total, term: Unreadable([*total.additions, (addition, term)])


class Unreadable:
    """Stands for an earlier value while forward runs. Forward may add to it, and any other use raises."""

    def __init__(self, additions: Sequence[tuple[str, Any]] = ()) -> None:
        self.additions = tuple(additions)

    def _refuse(self, *other: Any) -> NoReturn:
        raise TypeError("forward reads a value that an earlier call has left")

    __add__, __radd__, __iadd__, __sub__, __isub__ = map(_noting, ("add", "radd", "iadd", "sub", "isub"))
    __bool__ = __eq__ = __format__ = __str__ = _refuse
    __hash__ = object.__hash__


def python_state_error(names: Sequence[str]) -> CompileError:
    """The error for a model that remembers something outside its tensors."""
    return CompileError(
        "forward keeps state in Python attributes or variables, which a compiled model cannot follow:"
        f" {', '.join(names):.300}",
        code="python-state",
        help="keep the state in a tensor made in __init__ (register_buffer), or pass it in and return it;"
        f" {OR_FALL_BACK}",
    )


def names_of(paths: Collection[Path]) -> list[str]:
    """The paths' names, for `python_state_error`."""
    return sorted(set(map(describe, paths)))


def locations_of(model: nn.Module, effects: Collection[Effect]) -> list[Location]:
    """The locations that compiled calls write to, without any whose container is gone."""
    found = []
    for effect in effects:
        with suppress(LookupError):
            found += [locate(model, effect.path)] if effect.kind != CACHE else []
    return found


def recorded_slots(effects: Collection[Effect]) -> set[str]:
    """The names of the tensors that effects keep in modules' attributes. They are neither weights nor state."""
    paths = [effect.path[0] for effect in effects if len(effect.path) == 1]
    return {f"{owner}.{name}" if owner else name for owner, name in paths if isinstance(owner, str)}


def without_recorded(model: nn.Module, effects: Collection[Effect]) -> nn.Module:
    """Remove the `recorded_slots` from a shadow, so that no backend mistakes them for weights."""
    names = recorded_slots(effects)
    for name, (module, holder, key) in slots(model).items() if names else ():
        if name in names:
            del holder[key]
            vars(module)[key] = None
    return model


@contextmanager
def recording(model: nn.Module, effects: Collection[Effect]) -> Iterator[Callable[[Flattener], tuple[Write, ...]]]:
    """Surrounds a run of forward, and undoes its effects. Yields a function that describes them after the run."""
    if not effects:
        yield lambda flattener: ()
        return
    with compile_lock(), ExitStack() as undo:  # Copies of a model share its globals and some of its closures.
        readers = {}
        with reserving(undo) as reserved:
            for effect in effects:
                with suppress(LookupError):
                    reserved.update(map(id, _written_objects(model, effect)))
                    readers[effect] = _prepare(model, effect, undo)

        def writes(flattener: Flattener) -> tuple[Write, ...]:
            own = Flattener([*flattener.containers, *model.modules()])
            found = [(effect, read()) for effect, read in readers.items()]
            result = tuple(_flattened(effect, outcome, own) for effect, outcome in found if outcome)
            flattener.tensors += own.tensors
            return result

        yield writes


def replay(model: nn.Module, writes: Sequence[Write], builder: Builder) -> None:
    """Do to the model what forward would have done. The builder has the tensors, and the result's containers."""
    modules = [*model.modules()]
    own = Builder(builder.tensors, [*builder.containers, *modules])
    with model_lock(modules), effects_lock():
        if not any_reserved(each for write in writes for each in _written_objects(model, write.effect)):
            _apply(model, writes, own)
            return
    with compile_lock_for(model), effects_lock():  # A run of another model's copy can reach the same global or closure.
        _apply(model, writes, own)


def _apply(model: nn.Module, writes: Sequence[Write], builder: Builder) -> None:
    for effect, action, node in writes:
        location, value = locate(model, effect.path), builder.build(node)
        old = location.read()
        is_blank = old is MISSING or old is None
        if action == "delete":
            location.write(MISSING)
        elif action == "set" and (effect.kind == ASSIGN or is_blank):
            location.write(value)
        elif action == "add":
            total = getattr(location.owner, str(location.key), 0) if old is MISSING else old
            for name, term in value:
                total = _ADDITIONS[name](total, term)
            location.write(total)
        elif effect.kind == COLLECT:
            if is_blank:
                kind, limit = effect.container
                location.write(old := deque(maxlen=limit) if kind is deque else kind())
            fill(old, value, keep=action == "extend")


def _written_objects(model: nn.Module, effect: Effect) -> list[object]:
    """The holder of the effect's location, and any collection there. Nothing, if the location is gone."""
    with suppress(LookupError):
        location = locate(model, effect.path)
        return [location.holder, value] if isinstance(value := location.read(), COLLECTIONS) else [location.holder]
    return []


def fill(container: Any, items: Any, keep: bool = False) -> None:
    """Put items into a list, a deque, a set or a dict: in the place of its items, or with `keep` after them."""
    if not keep:
        container.clear()
    container.update(items) if isinstance(container, (set, dict)) else container.extend(items)


def _prepare(model: nn.Module, effect: Effect, undo: ExitStack) -> Callable[[], Any]:
    """Hide the location's value from forward. Returns a function that gives the run's action and value, or None."""
    location = locate(model, effect.path)
    old = location.read()
    undo.callback(location.write, old)
    if isinstance(old, COLLECTIONS) and effect.kind in (COLLECT, CACHE):
        undo.callback(fill, old, list(old))
    if effect.kind == CACHE:
        return lambda: None
    if effect.kind == COLLECT:
        return _prepare_collection(location, effect)
    blank = Unreadable() if effect.kind == ASSIGN else MISSING if effect.starts_missing else None
    location.write(blank)

    def read() -> Any:
        new = locate(model, effect.path).read()
        if new is blank:
            return None
        if isinstance(new, Unreadable):
            return "add", new.additions
        return ("delete", None) if new is MISSING else ("set", new)

    return read


def _prepare_collection(location: Location, effect: Effect) -> Callable[[], Any]:
    """Append a marker to the earlier items. It shows which items are new, and raises if forward reads it."""
    old, marker = location.read(), Unreadable()
    if isinstance(old, COLLECTIONS):
        fill(old, [marker], keep=not isinstance(old, set))
    before = list(old) if isinstance(old, COLLECTIONS) else []

    def read() -> Any:
        new = location.read()
        if not isinstance(new, COLLECTIONS):
            if new is old:
                return None
            raise python_state_error([describe(effect.path)])
        items = sorted(new, key=lambda item: (item is not marker, repr(item))) if isinstance(new, set) else list(new)
        kept = max((index + 1 for index, item in enumerate(items) if item is marker), default=0)
        is_full = len(items) == getattr(new, "maxlen", None)
        if isinstance(old, COLLECTIONS) and not kept:
            return "extend" if is_full else "refill", items
        if not is_full and (kept != len(before) or any(map(operator.is_not, items, before))):
            raise python_state_error([describe(effect.path)])  # Forward has removed or replaced earlier items.
        return ("extend", items[kept:]) if items[kept:] else None

    return read


def _flattened(effect: Effect, outcome: tuple[str, Any], flattener: Flattener) -> Write:
    action, value = outcome
    try:
        node = flattener.visit(value)
    except InputError as error:
        raise python_state_error([describe(effect.path)]) from error
    if any(isinstance(container, Unreadable) for container in flattener.containers):
        raise python_state_error([describe(effect.path)])
    return Write(effect, action, node)
