"""The config's `dynamic`."""

from __future__ import annotations

from typing import Any, Mapping

_WORDS = {"true": True, "false": False}


def parse_dynamic(value: Any) -> bool | dict[str, list[int]]:
    """True, false, or the dimensions that vary by argument; or a ValueError with the reason."""
    value = _WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value
    if value is None or isinstance(value, bool):
        return bool(value)
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ValueError("it must be true, false or a table, such as {'input_ids': [0, 1]}")
    dims = {name: list(given) if isinstance(given, (list, tuple)) else [given] for name, given in value.items()}
    for name, numbers in dims.items():
        if not all(type(number) is int for number in numbers):
            raise ValueError(f"the dimensions of {name} must be whole numbers, such as [0, 1]")
    return dims if any(dims.values()) else False
