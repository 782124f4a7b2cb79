"""Plain data in the place of classes that an artifact names, but that hal must not use or cannot find."""

from __future__ import annotations

import functools
from collections import OrderedDict, namedtuple
from typing import Any, ClassVar

from hal.pickles import rebuild


class Record(OrderedDict):  # type: ignore[type-arg]
    """A mapping with attribute access, and access by position."""

    _stands_for: ClassVar[str] = ""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{type(self).__name__} has no {name!r}: it stands in for a class, as plain data")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if by_position else super().__getitem__(key)

    def __reduce__(self) -> Any:
        return rebuild, ("record", {"name": self._stands_for}), vars(self), None, iter(self.items())


def empty_record(name: str) -> Any:
    """What unpickling a `Record` starts with."""
    return record_class(name)()


@functools.lru_cache(maxsize=1024)
def record_class(name: str) -> type:
    """A placeholder for the mutable class of this name."""
    return type(_short_name(name), (Record,), {"_stands_for": name})


def _short_name(name: str) -> str:
    return name.rpartition(":")[2].rpartition(".")[2]


@functools.lru_cache(maxsize=1024)
def tuple_class(name: str, fields: tuple[str, ...]) -> type:
    """A placeholder for the tuple class of this name."""
    base = namedtuple("Fields", fields, rename=True) if fields else tuple
    return type(_short_name(name), (base,), {"_stands_for": name, "__slots__": ()})
