"""The table of expansions."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from hal_mhlo.lowering.tracing import Target

Expansion = TypeVar("Expansion", bound=Callable[..., Any])

_EXPANSIONS: list[tuple[Any, Callable[[Target], bool], Callable[..., Any]]] = []


def expands(op: Any, applies: Callable[[Target], bool]) -> Callable[[Expansion], Expansion]:
    """Register an expansion of `op`, for where it `applies`. Inside it, `op` itself is not expanded again."""

    def register(function: Expansion) -> Expansion:
        _EXPANSIONS.append((op, applies, function))
        return function

    return register


def expansions_for(target: Target) -> dict[Any, Callable[..., Any]]:
    """The expansions that apply to a target, by primitive."""
    return {op: function for op, applies, function in _EXPANSIONS if applies(target)}
