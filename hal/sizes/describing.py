"""A size plan in words: which sizes each dimension may have, why, and how they are compiled."""

from __future__ import annotations

from hal.frontend.domain import Constraint, substituted, symbols_in
from hal.sizes.plan import SizePlan, rows_of
from hal.sizes.symbolic import SymbolicGraph

_UNBOUNDED = 2**31
_CONDITIONS_SHOWN = 3


def describe_sizes(plan: SizePlan) -> dict[str, str]:
    """A description for each dimension, under a label such as "input_ids[1]"."""
    symbolic, names = plan.symbolic, plan.example.spec.tensor_names()
    if symbolic is None or plan.mode == "static":
        return {"all": f"each size is exported and compiled by itself: {plan.why}"} if plan.why else {}
    domain = symbolic.domain
    labels = {symbol: f"{names[index]}[{dim}]" for symbol, (index, dim) in domain.places().items()}
    fixed = {(index, dim): why for index, dim, why in domain.fixed}
    symbols = {label: symbol for symbol, label in labels.items()}
    found = {}
    for index, shape in enumerate(domain.shapes):
        for dim, size in enumerate(shape):
            label = f"{names[index]}[{dim}]"
            if label in symbols:
                parts = [_how_compiled(plan, symbolic, symbols[label]), *_limits(symbolic, symbols[label], labels)]
                found[label] = "; ".join(parts)
            elif isinstance(size, str):
                found[label] = f"equals {substituted(size, labels)}"
            elif (index, dim) in fixed:
                found[label] = f"fixed at {size}{_because(fixed[index, dim])}"
    return found


def _how_compiled(plan: SizePlan, symbolic: SymbolicGraph, symbol: str) -> str:
    if plan.mode == "symbolic":
        return "varies, in one program"
    if plan.mode == "exact":
        return f"varies, and each size is compiled: {plan.why}"
    if symbol in symbolic.exact:
        return f"varies, and each size is compiled, as padding could show in {symbolic.exact[symbol]}"
    return f"varies, {'split and padded' if symbol == rows_of(symbolic, plan.buckets) else 'padded'} to a few sizes"


def _limits(symbolic: SymbolicGraph, symbol: str, labels: dict[str, str]) -> list[str]:
    """A symbol's bounds, where the other sizes are the example's; then any conditions that are not bounds."""
    relevant = [each for each in symbolic.domain.constraints if symbol in symbols_in(each.text)]
    start = symbolic.example[symbol]

    def broken(size: int, constraints: list[Constraint]) -> list[Constraint]:
        return [each for each in constraints if not each.holds({**symbolic.example, symbol: size})]

    def last_allowed(inside: int, outside: int, constraints: list[Constraint]) -> int:
        while abs(inside - outside) > 1:
            middle = (inside + outside) // 2
            inside, outside = (inside, middle) if broken(middle, constraints) else (middle, outside)
        return inside

    def is_bound(constraint: Constraint) -> bool:
        held = [not broken(size, [constraint]) for size in range(start, start + 64)]
        return "==" not in constraint.text and held == sorted(held, reverse=True)

    bounds, limits = list(filter(is_bound, relevant)), []
    for word, outside, beyond in (("at least", 0, -1), ("at most", _UNBOUNDED, 1)):
        size = last_allowed(start, outside, bounds)
        if size not in (1, _UNBOUNDED - 1):
            limits.append(f"{word} {size}{_because(broken(size + beyond, bounds)[0].place)}")
    others = [each for each in relevant if each not in bounds][:_CONDITIONS_SHOWN]
    return limits + [f"only if {substituted(each.text, labels)}{_because(each.place)}" for each in others]


def _because(place: str) -> str:
    return f" ({place})" if place else ""
