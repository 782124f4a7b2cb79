"""Input specs such as "int64[1,128]"."""

from __future__ import annotations

import math
import re
from typing import Any, Mapping, NamedTuple

from hal.errors import suggest

MAX_ELEMENTS = 2**31

_SPEC = re.compile(r"\s*(?:torch\.)?(\w+)\s*\[([^\[\]]*)\]\s*")
_DTYPES = {
    **{name: name for name in ("float64", "float32", "float16", "bfloat16", "complex64", "complex128")},
    **{name: name for name in ("int64", "int32", "int16", "int8", "uint8", "bool")},
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "long": "int64",
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "i64": "int64",
    "i32": "int32",
}


class Spec(NamedTuple):
    """A tensor's dtype, by its name in torch, and its shape."""

    dtype: str
    shape: tuple[int, ...]


def looks_like_spec(value: object) -> bool:
    """Whether `value` is meant as a spec, rightly written or not, rather than as a string argument."""
    return isinstance(value, str) and re.match(r"\s*(torch\.)?\w+\s*\[", value) is not None


def parse_spec(text: str) -> Spec:
    """Read a spec, or raise ValueError with the reason."""
    match = _SPEC.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a spec such as 'float32[1,3,224,224]'")
    dtype = match[1].lower()
    if dtype not in _DTYPES:
        raise ValueError(f"{text!r} has the unknown dtype {match[1]!r}; {suggest(dtype, _DTYPES.values())}")
    sizes = [size.strip() for size in match[2].strip().rstrip(",").split(",")] if match[2].strip() else []
    if not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        raise ValueError(f"the sizes in {text!r} must be whole numbers, 0 or more, separated by commas")
    shape = tuple(map(int, sizes))
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{text!r} has more than the limit of {MAX_ELEMENTS:,} elements")
    return Spec(_DTYPES[dtype], shape)


def checked_specs(inputs: Any) -> Any:
    """A config's `inputs`, unchanged. Raises ValueError for the first bad spec."""
    if isinstance(inputs, str):
        parse_spec(inputs)
    elif isinstance(inputs, (int, float)):
        raise ValueError("it must be a tensor, a tuple or a dict")
    elif isinstance(inputs, (Mapping, list, tuple)):
        if isinstance(inputs, Mapping) and not all(isinstance(key, str) for key in inputs):
            raise ValueError("its keys must be names of the model's arguments")
        for value in inputs.values() if isinstance(inputs, Mapping) else inputs:
            if looks_like_spec(value):
                parse_spec(value)
    return inputs
