"""Symbolic sizes, such as "s1 // 320 - 1", and a graph's *domain*: the input sizes at which it equals the model."""

from __future__ import annotations

import ast
import functools
import math
import re
from types import CodeType
from typing import Any, Iterable, Mapping, NamedTuple, Sequence, Union

Size = Union[int, str]
"""A number, or a Python expression in the symbols s0, s1 and so on."""
Values = Mapping[str, int]
"""Each symbol's value."""
Shapes = Sequence[Sequence[int]]

_SYMBOL = re.compile(r"\bs\d+\b")
_FUNCTIONS: dict[str, Any] = {
    **{function.__name__: function for function in (abs, float, max, min, round)},
    **{name: getattr(math, name) for name in ("ceil", "floor", "log2", "sqrt", "trunc")},
}
_SYNTAX = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.Load),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


def evaluate(size: Any, values: Values) -> Any:
    """The value of an expression. A number, or anything else that is not text, is returned as it is."""
    return eval(parsed(size), {"__builtins__": _FUNCTIONS}, values) if isinstance(size, str) else size


@functools.lru_cache(maxsize=4096)
def parsed(text: str) -> CodeType:
    """Compile an expression. It may come from a stranger's artifact, so all but arithmetic raises `ValueError`."""
    tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        known = isinstance(node, ast.Name) and (node.id in _FUNCTIONS or _SYMBOL.fullmatch(node.id))
        number = isinstance(node, ast.Constant) and isinstance(node.value, (int, float))
        if not (known or number or isinstance(node, _SYNTAX)):
            raise ValueError(f"{text!r:.100} is not arithmetic on sizes")
    return compile(tree, "<size>", "eval")


def symbols_in(*sizes: Any) -> set[str]:
    """The symbols that any of these sizes depend on."""
    return {symbol for size in sizes if isinstance(size, str) for symbol in _SYMBOL.findall(size)}


def substituted(text: str, replacements: Mapping[str, object]) -> str:
    """The expression with each symbol replaced."""
    return _SYMBOL.sub(lambda match: str(replacements[match[0]]), text)


class Constraint(NamedTuple):
    """A condition on the symbols. Where it fails, the graph may differ from the model."""

    text: str
    place: str = ""
    """The line of the model that it comes from, if that is known."""

    def holds(self, values: Values) -> bool:
        """Whether the condition is true at these values. It is false where undefined, as on a division by zero."""
        try:
            return bool(evaluate(self.text, values))
        except (ArithmeticError, ValueError):
            return False


class Domain(NamedTuple):
    """The shapes of flat inputs that a symbolic graph takes. Each symbol is the size of some input's dimension."""

    shapes: tuple[tuple[Size, ...], ...]
    constraints: tuple[Constraint, ...] = ()
    fixed: tuple[tuple[int, int, str], ...] = ()
    """Each dimension that was meant to vary but cannot: its input, its index, and the line that fixes its size."""

    def places(self) -> dict[str, tuple[int, int]]:
        """For each symbol, the first input and dimension that has it."""
        found: dict[str, tuple[int, int]] = {}
        for index, shape in enumerate(self.shapes):
            for dim, size in enumerate(shape):
                if isinstance(size, str) and _SYMBOL.fullmatch(size):
                    found.setdefault(size, (index, dim))
        return found

    def values(self, shapes: Shapes) -> dict[str, int]:
        """The symbols' values for inputs of these shapes."""
        return {symbol: shapes[index][dim] for symbol, (index, dim) in self.places().items()}

    def at(self, values: Values) -> list[tuple[int, ...]]:
        """The inputs' shapes at these values of the symbols."""
        return shapes_at(self.shapes, values)

    def broken(self, values: Values) -> list[Constraint]:
        """The constraints that do not hold."""
        return [constraint for constraint in self.constraints if not constraint.holds(values)]

    def admits(self, shapes: Shapes) -> bool:
        """Whether the graph takes inputs of these shapes, which must have the right ranks."""
        values = self.values(shapes)
        return 0 not in values.values() and not self.broken(values) and self.at(values) == list(map(tuple, shapes))


def shapes_at(shapes: Iterable[Sequence[Size | None]], values: Values) -> list[tuple[int, ...]]:
    """Symbolic shapes as numbers."""
    return [tuple(evaluate(size, values) for size in shape) for shape in shapes]
