"""Where the real elements lie along a padded dimension.

Usually they come first. But flattening a padded [batch, length] leaves padding after each row.
A layout lists such a dimension's factors, outermost first, each of which has its real elements first.
"""

from __future__ import annotations

import ast
import functools
import operator
from typing import Any, Sequence, Tuple

import sympy

from hal.frontend.domain import Size, evaluate, symbols_in

Layout = Tuple[Size, ...]

_OPERATORS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: pow}


@functools.lru_cache(maxsize=1024)
def regrouped(factors: Layout, shape: tuple[Size, ...]) -> list[Layout] | set[str]:
    """The layouts after a reshape; or else the symbols whose padding it would mix in. All symbols count as padded."""
    remaining = _merged(list(map(_polynomial, factors)))
    layouts: list[Layout] = []
    for size in reversed(shape):
        needed, taken = _polynomial(size), list[Any]()
        while needed != 1:
            last = remaining.pop() if remaining else sympy.Integer(0)
            if last != 0 and (rest := _quotient(needed, last)) is not None:
                needed, taken = rest, [last, *taken]
            elif needed.is_Integer and last != 0 and (rest := _quotient(last, needed)) is not None:
                needed, taken, remaining = sympy.Integer(1), [needed, *taken], [*remaining, rest]
            else:
                return symbols_in(str(needed), str(last)) or symbols_in(*factors)
        layouts.insert(0, tuple(int(each) if each.is_Integer else str(each) for each in _merged(taken)))
    return layouts


def is_multiple(size: Size, symbol: str) -> bool:
    """Whether the size is the symbol times a factor that does not depend on the symbol."""
    quotient = _quotient(_polynomial(size), sympy.Symbol(symbol))
    return quotient is not None and symbol not in symbols_in(str(quotient))


def _merged(factors: Sequence[Any]) -> list[Any]:
    """Multiply each unpadded factor into the factor before it, whose real elements still come first."""
    merged: list[Any] = []
    for factor in (each for each in factors if each != 1):
        merged.append(merged.pop() * factor if merged and factor.is_Integer else factor)
    return merged


def _quotient(dividend: Any, divisor: Any) -> Any:
    quotient = sympy.cancel(dividend / divisor)
    return quotient if quotient.as_numer_denom()[1] == 1 else None


def _polynomial(size: Size) -> Any:
    """The size as a sympy polynomial. A part such as a floor division counts as a symbol of its own."""

    def convert(node: ast.expr) -> Any:
        text = ast.unparse(node)
        if not symbols_in(text):
            return sympy.Integer(evaluate(text, {}))
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](convert(node.left), convert(node.right))
        return sympy.Symbol(text if isinstance(node, ast.Name) else f"({text})")

    return convert(ast.parse(str(size), mode="eval").body)
