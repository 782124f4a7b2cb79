"""Guards: the check, before each call, that the model is still the one that was compiled."""

from __future__ import annotations

from collections import defaultdict, deque
from functools import partial
from operator import getitem, is_
from typing import Any, Callable, NamedTuple

from torch import Tensor

from hal._torch.eager import MODULE_TABLES
from hal.frontend.paths import EVERY_MODULE, Field, Path, Root
from hal.frontend.survey import STRUCTURE, Entry, Survey, classes_of, structure_of
from hal.stages import reraise_if_from_signal
from hal.threads import followed_threads

EVERY, WATCHED = "__dict__", ""
"""Special attribute names in `Reads`: all of an object's attributes were read; a class's instances were watched."""


class Reads(NamedTuple):
    """The attributes that eager runs read or wrote."""

    read: frozenset[Root] | None = frozenset()
    """Pairs of a module's name or an object's class, and an attribute's name. None if any attribute may matter."""

    def merged(self, other: Reads) -> Reads:
        return Reads(None if self.read is None or other.read is None else self.read | other.read)

    def covers(self, key: Any) -> bool:
        """False for an object's field that was watched, and not read."""
        if not isinstance(key, Field) or self.read is None or (key.cls, WATCHED) not in self.read:
            return True
        return (key.cls, key.name) in self.read or (key.cls, EVERY) in self.read


class Guards:
    """Checks the part of a survey that eager runs read. Compiled code is valid for models with equal `facts`."""

    def __init__(self, survey: Survey, reads: Reads, follows_threads: bool = False, copies: bool = True) -> None:
        """`copies` is False if every program reads the weights in place, so that writes to them need no watching."""
        self.threads = followed_threads() if follows_threads else None
        entries = guarded(survey, reads)
        self.facts = {path: entry.fact for path, entry in entries.items()}, survey.classes
        weights_hold: Callable[[], bool] = survey.weights.hold if copies else partial(survey.weights.hold, False)
        self._tensors_hold = [weights_hold, *(mark.hold for path, mark in survey.constants.items() if path in entries)]
        self.gradient_leaves = survey.gradient_leaves(entries)
        if survey.state:  # The caller may reset a state to None.
            self._tensors_hold.append(lambda: all(isinstance(slot.tensor, Tensor) for slot in survey.state))
        # Parallel lists, so that `hold` runs no Python for each value. The modules' own tables are compared whole.
        self._modules, self._classes = list(survey.modules.values()), survey.classes
        self._attributes = [vars(survey.modules[name]) for name in survey.structure]
        # Most tables are empty. Such a table is compared with itself, which is instant, and has to stay empty.
        self._structure: list[tuple[Any, ...]] = []
        self._empty: list[Any] = []
        for attributes, saved in zip(self._attributes, survey.structure.values()):
            self._structure.append(tuple(copy or table for table, copy in zip(structure_of(attributes), saved)))
            self._empty += [table for table, copy in zip(structure_of(attributes), saved) if not copy]
        self._places: dict[Any, tuple[list[Any], list[Any], list[Any]]] = {}
        self._sized, self._sizes = list(survey.namespaces), list(survey.sizes)
        self._keyed: list[Any] = []
        self._keys: list[Any] = []
        self._compared: list[Any] = []
        self._copies: list[Any] = []
        for path, (_, value, place, items, outline) in entries.items():
            whole = len(path) <= 2 and path[0][0] in survey.structure and path[0][1] in STRUCTURE
            if place is not None and not whole:
                get = getitem if type(place.holder) is dict else place.get  # Fewer getters make fewer loops in `hold`.
                for column, item in zip(self._places.setdefault(get, ([], [], [])), (*place[1:3], value)):
                    column.append(item)
            if isinstance(outline, int):
                self._sized.append(items)
                self._sizes.append(outline)
            elif path[0][0] is EVERY_MODULE and len(path) == 1 and not outline:
                self._empty.append(items)
            elif isinstance(outline, (dict, list, set, deque)):
                self._compared.append(items)
                self._copies.append(outline)
            elif outline is not None and not (whole and (len(outline) < 2 or path[0][1] in MODULE_TABLES[:2])):
                self._keyed.append(items)
                self._keys.append(outline)

    def hold(self) -> bool:
        """Whether nothing was replaced, added or written since the survey. It is on every call's path."""
        try:
            for get, (holders, keys, values) in self._places.items():
                if not all(map(is_, map(get, holders, keys), values)):
                    return False
            for tensors_hold in self._tensors_hold:
                if not tensors_hold():
                    return False
            return (
                [*map(structure_of, self._attributes)] == self._structure
                and not any(self._empty)
                and [*map(type, self._modules)] == self._classes
                and [*map(len, self._sized)] == self._sizes
                and [*map(tuple, self._keyed)] == self._keys
                and self._compared == self._copies
                and (self.threads is None or self.threads == followed_threads())
            )
        except Exception as error:  # Something is gone, or `==` met a tensor that has been replaced.
            reraise_if_from_signal(error)
            return False


def guarded(survey: Survey, reads: Reads) -> dict[Path, Entry]:
    """The survey's entries that can be reached from the attributes that were read, following its `links`."""
    below: dict[Path, list[Path]] = defaultdict(list)
    for path in survey.entries:
        below[path[:-1]].append(path)
    read = reads.read
    # One module's mode depends on those of the modules around it.
    always = (*STRUCTURE, "training") if any(key == "training" for _, key in read or ()) else STRUCTURE
    pending = [
        (root,)
        for (root,) in below[()]
        if read is None or root in read or root[1] in always or (root[0], EVERY) in read or root[0] is EVERY_MODULE
    ]
    kinds = {(type(survey.modules[name]), key) for name, key in read or () if name in survey.modules}
    pending += [((cls, key),) for kind, key in kinds for cls in classes_of(kind)]
    found: dict[Path, Entry] = {}
    while pending:
        path = pending.pop()
        if path in survey.entries and path not in found and reads.covers(path[-1]):
            found[path] = survey.entries[path]
            pending += [*below.get(path, ()), *([survey.links[path]] if path in survey.links else [])]
    return found
