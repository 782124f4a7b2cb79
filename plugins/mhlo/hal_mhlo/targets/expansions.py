"""Primitives that one runtime or lowering lacks, gets wrong or runs slowly, spelt out in others."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from hal_mhlo.lowering.tracing import Target

Expansion = TypeVar("Expansion", bound=Callable[..., Any])

_EXPANSIONS: list[tuple[Any, Callable[[Target], bool], Callable[..., Any]]] = []


def expands(op: Any, applies: Callable[[Target], bool]) -> Callable[[Expansion], Expansion]:
    """Register one. It gets the primitive's arguments, and may use that primitive as it is."""

    def register(function: Expansion) -> Expansion:
        _EXPANSIONS.append((op, applies, function))
        return function

    return register


def expansions_for(target: Target) -> dict[Any, Callable[..., Any]]:
    """By primitive."""
    return {op: function for op, applies, function in _EXPANSIONS if applies(target)}
