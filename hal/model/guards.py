"""Guards: the one answer to whether a model is still the one that was compiled."""

from __future__ import annotations

from operator import is_
from typing import Any, NamedTuple

from hal.model.survey import STRUCTURE, Path, Root, Survey, classes_of, structure_of
from hal.torch_internals import GLOBAL_HOOKS


class Reads(NamedTuple):
    """What eager runs did with a model's attributes."""

    read: frozenset[Root] | None = frozenset()
    """None if that is not known, and any of them may matter."""
    written: frozenset[Path] = frozenset()
    """Caches and logs that forward itself keeps. Guarding them would make every run in eager a change."""

    def merged(self, other: Reads) -> Reads:
        """Those of both."""
        read = None if self.read is None or other.read is None else self.read | other.read
        return Reads(read, self.written | other.written)


class Guards:
    """The part of a survey that captures have read. Compiled code holds for models with equal `facts`."""

    def __init__(self, survey: Survey, reads: Reads) -> None:
        roots = _roots(survey, reads)
        entries = {
            path: entry
            for path, entry in survey.entries.items()
            if path[0] in roots and not any(path[: end + 1] in reads.written for end in range(len(path)))
        }
        self._global_hooks = tuple(map(dict, GLOBAL_HOOKS))
        self.facts = {path: entry.fact for path, entry in entries.items()}, survey.classes, self._global_hooks
        self._written = [survey.weights, *(marks for path, marks in survey.constants.items() if path in entries)]
        # Parallel lists, so that `hold` runs no Python for each value. The modules' own tables are compared whole.
        self._modules, self._classes = list(survey.modules.values()), survey.classes
        self._attributes = [vars(survey.modules[name]) for name in survey.structure]
        self._structure = list(survey.structure.values())
        whole = {(name, table) for name in survey.structure for table in STRUCTURE}
        rest = [entry for path, entry in entries.items() if len(path) > 2 or path[0] not in whole]
        self._places: dict[Any, tuple[list[Any], list[Any], list[Any]]] = {}
        for _, value, place, _ in rest:
            if place is not None:
                for column, item in zip(self._places.setdefault(place.get, ([], [], [])), (*place[1:], value)):
                    column.append(item)
        self._sized = [*map(vars, self._modules), *(entry.value for entry in rest if entry.size is not None)]
        self._sizes = [*survey.sizes, *(entry.size for entry in rest if entry.size is not None)]
        self._sets = [entry.value for entry in rest if isinstance(entry.value, set)]
        self._members = [entry.fact for entry in rest if isinstance(entry.value, set)]

    def hold(self) -> bool:
        """Whether nothing was replaced, added or written since the survey. It is on every call's path."""
        try:
            for get, (holders, keys, values) in self._places.items():
                if not all(map(is_, map(get, holders, keys), values)):
                    return False
            for tensors in self._written:
                if tensors.read() != tensors.marks:
                    return False
            return (
                [*map(structure_of, self._attributes)] == self._structure
                and [*map(type, self._modules)] == self._classes
                and [*map(len, self._sized)] == self._sizes
                and (self._sets, GLOBAL_HOOKS) == (self._members, self._global_hooks)
            )
        except Exception:  # Something is gone, or a tensor was compared with the one that it replaced.
            return False


def _roots(survey: Survey, reads: Reads) -> set[Root]:
    if reads.read is None:
        return {path[0] for path in survey.entries}
    always = [(name, key) for name in survey.modules for key in ("training", *STRUCTURE)]
    read = [(name, key) for name, key in reads.read if name in survey.modules]
    pending = [*always, *read, *((cls, key) for name, key in read for cls in classes_of(survey.modules[name]))]
    roots: set[Root] = set()
    while pending:
        root = pending.pop()
        if root not in roots:
            roots.add(root)
            pending += survey.shares.get(root, ())
    return roots
