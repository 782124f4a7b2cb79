"""The config's `buckets`."""

from __future__ import annotations

from typing import Any, Dict, List

from pydantic import Field, StrictInt, ValidationError, field_validator, model_validator

from hal.contract.options import Options, explain


class Buckets(Options):
    """One length that varies from call to call."""

    dims: Dict[str, StrictInt] = Field(min_length=1, description="for each argument that has the length, its dimension")
    sizes: List[int] = Field(min_length=1, description="the lengths to pad to, such as [32, 64, 128]")
    pad: Dict[str, Any] = Field(default_factory=dict, description="the pad value by argument, where it is not 0")

    @field_validator("sizes")
    @classmethod
    def _sizes(cls, sizes: list[int]) -> list[int]:
        if min(sizes) < 1:
            raise ValueError("sizes must be 1 or more")
        return sorted(set(sizes))

    @model_validator(mode="after")
    def _pad(self) -> Buckets:
        for name, value in self.pad.items():
            if name not in self.dims or not isinstance(value, (int, float)):
                raise ValueError(f"pad must give numbers for arguments in dims, not {name}={value!r}")
        return self


def parse_buckets(value: Any) -> list[Buckets]:
    """Read one table or a list of tables, or raise ValueError with the reason."""
    tables = [] if value is None else value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(table, (dict, Buckets)) for table in tables):
        raise ValueError("it must be a table, such as {'dims': {'input_ids': 1}, 'sizes': [32, 128]}")
    try:
        groups = list(map(Buckets.model_validate, tables))
    except ValidationError as failure:
        errors = explain(failure, Buckets, "bucket key")
        raise ValueError("; ".join(f"{error.message} ({error.help})" for error in errors)) from None
    places = [place for group in groups for place in group.dims.items()]
    if len(set(places)) < len(places):
        raise ValueError("two tables name the same dimension of one argument")
    return groups
