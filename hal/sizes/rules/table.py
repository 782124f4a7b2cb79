"""The table of rules."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from hal.sizes.padder import Rule

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[Any, Rule] = {}


def rule(*operators: Any, sized: bool = False) -> Callable[[F], F]:
    """Register a rule. An operator is one overload; or names with spaces between, which stand for all overloads."""

    def register(function: F) -> F:
        for op in operators:
            RULES.update(dict.fromkeys(op.split() if isinstance(op, str) else [op], Rule(function, sized)))
        return function

    return register
