"""Python constants as JSON. Reading one imports nothing and calls nothing that the data names."""

from __future__ import annotations

import enum
import sys
import types
from typing import Any, Callable

import numpy
import torch

from hal.errors import ArtifactError

_TORCH_KINDS = (torch.dtype, torch.layout, torch.memory_format)


def encode(value: Any) -> Any:
    """A constant as JSON: the value itself, or an object whose only key names the value's kind."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is list:
        return list(map(encode, value))
    if kind is tuple:
        return {"tuple": list(map(encode, value))}
    if kind in (set, frozenset):
        return {kind.__name__: sorted(map(encode, value), key=repr)}
    if kind in (float, complex):
        return {kind.__name__: repr(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind in (slice, range):
        return {kind.__name__: encode([value.start, value.stop, value.step])}
    if value is ...:
        return {"ellipsis": None}
    if kind is torch.device:
        return {"device": str(value)}
    if kind in _TORCH_KINDS:
        return {"torch": str(value).replace("torch.", "")}
    if isinstance(value, enum.Enum):
        return {"enum": [name_of(kind), value.name]}
    if isinstance(value, (type, types.FunctionType)):
        return {"name": name_of(value)}
    if isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufc":
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"numpy": [value.dtype.str, shape, value.tobytes().hex()]}
    raise ArtifactError(
        f"a {kind.__name__} cannot be saved without pickle",
        help="pass and return tensors, numbers and strings, in containers or plain objects",
    )


def decode(data: Any, find: Callable[[str], type | None] = lambda name: None) -> Any:
    """The inverse of `encode`. A class or an enum that `find` does not give comes back as its name."""
    if isinstance(data, list):
        return [decode(item, find) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag == "name":
        return find(content) or content
    if tag == "enum":
        cls, name = find(content[0]), content[1]
        return cls.__members__.get(name, name) if cls is not None and issubclass(cls, enum.Enum) else name
    # Only a list is unpacked, so that a short range cannot stand for a huge tuple.
    return _DECODERS[tag](decode(content, find) if isinstance(content, list) else content)


def name_of(named: Any) -> str:
    """A class's or a function's module and name."""
    return str(getattr(named, "_stands_for", None) or f"{named.__module__}:{named.__qualname__}")


def imported(name: str) -> type | None:
    """The class of this name, if its module is already imported. Reading `__dict__` triggers no lazy import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    if module == "torch.return_types":
        found = torch.return_types
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def torch_constant(name: str) -> Any:
    """The dtype, layout or memory format of this name."""
    value = vars(torch).get(name)
    if not isinstance(value, _TORCH_KINDS):
        raise ValueError(f"torch {torch.__version__} has no dtype or layout {name!r}")
    return value


def _array(dtype: str, shape: list[int] | None, data: str) -> Any:
    array = numpy.frombuffer(bytearray.fromhex(data), numpy.dtype(dtype))
    return array[0] if shape is None else array.reshape(shape)


_DECODERS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "ellipsis": lambda _: ...,
    "device": torch.device,
    "torch": torch_constant,
    "numpy": lambda parts: _array(*parts),
}
