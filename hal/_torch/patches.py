"""Replacing attributes for the length of a `with` block."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

from torch import nn


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute for a while."""
    original = vars(owner).get(name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if original is not None:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)


@contextmanager
def patched_attributes(module: nn.Module, values: dict[str, Any]) -> Iterator[None]:
    """Replace a module's attributes for a while, bypassing its `__setattr__`."""
    attributes = vars(module)
    originals = {name: attributes[name] for name in values if name in attributes}
    try:
        attributes.update(values)
        yield
    finally:
        for name in values.keys() - originals.keys():
            attributes.pop(name, None)
        attributes.update(originals)
