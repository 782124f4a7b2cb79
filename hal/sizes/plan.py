"""A size plan: the few size buckets that a symbolic graph is compiled for, which of them serves a call, and why."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Literal, Mapping, NamedTuple, Sequence

from hal.errors import InputError
from hal.frontend.calls import Call, Signature
from hal.frontend.domain import Constraint, Values, substituted, symbols_in
from hal.frontend.guards import Reads
from hal.frontend.results import ResultSpec
from hal.frontend.tensors import resized
from hal.sizes.buckets import Bucket
from hal.sizes.symbolic import SymbolicGraph

Mode = Literal["symbolic", "padded", "exact", "static"]
"""symbolic: one program takes all sizes. padded: calls are padded to a few buckets. exact: each size is its own bucket.

static: each signature is compiled by itself, as if there were no plan.
"""

_ROW_RATIO = 4
_ROW_WASTE = 1 / 8
_REMEMBERED = 1024
_MAX_SEARCH = 4096
_UNBOUNDED = 2**31
_CONDITIONS_SHOWN = 3


class Steps(NamedTuple):
    """A rule for rounding sizes up: `first`, and then `per_doubling` evenly spaced sizes in each doubling."""

    first: int = 1
    per_doubling: int = 1
    least_stride: int = 1
    """Small sizes only double, until they are this far apart."""

    def round_up(self, size: int) -> int:
        """The smallest step that holds `size`."""
        ceiling = self.first << (math.ceil(size / self.first) - 1).bit_length()
        stride = min(ceiling, max(self.least_stride, ceiling // (2 * self.per_doubling)))
        return max(self.first, math.ceil(size / stride) * stride)

    def up_to(self, size: int) -> list[int]:
        """Every step, up to the one that holds `size`."""
        steps = [self.first]
        while steps[-1] < size:
            steps.append(self.round_up(steps[-1] + 1))
        return steps


LENGTHS = Steps(per_doubling=4, least_stride=32)
"""The default for a padded dimension: 1, 2, 4, ... 32, 64, 96, ... 256, 320, 384 and so on."""


def steps_for_rows(rows: int) -> list[int]:
    """The sizes among 1, 4, 16, ... into which the rows split with little padding, largest first."""
    steps = itertools.takewhile(lambda step: step <= 2 * rows, (_ROW_RATIO**power for power in itertools.count()))
    return [step for step in steps if -rows % step <= rows * _ROW_WASTE][::-1]


@dataclass(frozen=True, eq=False)
class SizePlan:
    """A plan serves the calls that differ from `example` only in sizes, within the graph's domain."""

    example: Call
    results: ResultSpec
    mode: Mode
    symbolic: SymbolicGraph | None = None
    """A static plan may have a symbolic graph too, which spares an export for each size."""
    buckets: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By symbol, the sizes to round up to, where they are not the default ones."""
    why: str = ""
    """Why the plan has no better mode."""
    reads: Reads = field(default_factory=lambda: Reads(None))
    gaps: Sequence[Call] = ()
    """Calls of ordinary sizes that the model takes, and the graph does not. Saving captures them too."""
    any_size: bool = True
    """False for a static plan that says nothing of other sizes than its example's."""

    @functools.cached_property
    def signature(self) -> Signature:
        """The example's signature without its sizes."""
        return self.example.signature.sizeless()

    @functools.cached_property
    def bucket(self) -> Callable[..., Bucket | None]:
        """From the shapes of a call's tensors, the bucket that serves it; None if they are outside the domain."""
        return functools.lru_cache(_REMEMBERED)(functools.partial(_bucket, self.symbolic, self.mode, self.buckets))

    def serves(self, sizeless: Signature, call: Call) -> bool:
        """Whether a call belongs here. `sizeless` is its signature without sizes."""
        if sizeless != self.signature:
            return False
        if self.mode == "static":
            return self.any_size or call.signature == self.example.signature
        return self.bucket(*shapes_of(call)) is not None

    def bucket_to_compile(self, call: Call) -> Bucket | None:
        """The call's bucket. Even a static plan has one if its graph takes these sizes, which spares an export."""
        if self.symbolic is None or self.mode != "static":
            return self.bucket(*shapes_of(call))
        domain, shapes = self.symbolic.domain, shapes_of(call)
        return Bucket(self.symbolic, tuple(domain.values(shapes).values())) if domain.admits(shapes) else None

    def one_run_of(self, call: Call) -> Call:
        """The call, cut to the rows that its bucket takes in one run."""
        bucket = self.bucket(*shapes_of(call)) if self.mode == "padded" else None
        if bucket is None or bucket.rows is None:
            return call
        domain, rows = bucket.symbolic.domain, bucket.rows
        values = domain.values(shapes_of(call))
        shapes = domain.at({**values, rows: bucket.values[rows]})
        if values[rows] <= bucket.values[rows] or self.bucket(*shapes) != bucket:
            return call
        return call.with_tensors(list(map(resized, call.tensors, shapes)))

    def shapes_up_to(self, largest: Values) -> Iterator[list[tuple[int, ...]]]:
        """Input shapes that together need every bucket up to these sizes. An unpadded size stays as given."""
        assert self.symbolic is not None
        axes = []
        for symbol, most in largest.items():
            steps = self.buckets.get(symbol) or LENGTHS.up_to(most)
            is_padded = self.mode == "padded" and symbol not in self.symbolic.exact
            axes.append([*(step for step in steps if step < most and is_padded), most])
        shapes = (self.symbolic.domain.at(dict(zip(largest, sizes))) for sizes in itertools.product(*axes))
        return filter(self.symbolic.domain.admits, shapes)


def shapes_of(call: Call) -> list[Any]:
    """The shapes of a call's flat tensors."""
    return [tensor.shape for tensor in call.tensors]


def rows_of(symbolic: SymbolicGraph, buckets: Mapping[str, Sequence[int]]) -> str | None:
    """The symbol along which calls are split: a batch, in dimension 0; or in 1, after a length and with no buckets."""
    for symbol in symbolic.rows:
        index, dim = symbolic.domain.places()[symbol]
        if dim == 0 or (dim == 1 and isinstance(symbolic.domain.shapes[index][0], str) and symbol not in buckets):
            return symbol
    return None


def _bucket(
    symbolic: SymbolicGraph | None, mode: Mode, buckets: Mapping[str, Sequence[int]], *shapes: Any
) -> Bucket | None:
    if symbolic is None or not symbolic.domain.admits(shapes):
        return None
    real, rows = symbolic.domain.values(shapes), rows_of(symbolic, buckets)
    wanted = {symbol: _steps(symbolic, buckets, symbol, size) for symbol, size in real.items()}
    if mode == "symbolic":
        return Bucket(symbolic, None)
    if mode != "padded":
        return Bucket(symbolic, tuple(real.values()))
    wanted = {symbol: steps for symbol, steps in wanted.items() if symbol not in symbolic.exact}
    sizes = {**real, **{symbol: steps[0] for symbol, steps in wanted.items()}}
    if not _fits(symbolic, real, sizes, rows):  # The graph limits some size, so each takes the nearest that it may.
        sizes = dict(real)
        for symbol, steps in wanted.items():
            below = range(steps[0] - 1, max(real[symbol], steps[0] - _MAX_SEARCH), -1)
            nearest = (size for size in (*steps, *below) if _fits(symbolic, real, {**sizes, symbol: size}, rows))
            sizes[symbol] = next(nearest, real[symbol])
    return Bucket(symbolic, tuple(sizes.values()), frozenset(symbol for symbol in wanted if sizes[symbol] > 1), rows)


def _steps(symbolic: SymbolicGraph, buckets: Mapping[str, Sequence[int]], symbol: str, size: int) -> list[int]:
    """The sizes that could serve this one, best first."""
    splits = symbol == rows_of(symbolic, buckets)
    if symbol not in buckets:
        return [*(steps_for_rows(size) if splits else ()), LENGTHS.round_up(size)]
    if size > buckets[symbol][-1] and not splits:
        raise InputError(
            f"an input has the length {size}, and the largest bucket is {buckets[symbol][-1]}",
            code="bucket-size",
            help="shorten the input, or add a larger size to buckets",
            stage="inputs",
        )
    return [next((step for step in buckets[symbol] if step >= size), buckets[symbol][-1])]


def _fits(symbolic: SymbolicGraph, real: Values, sizes: Values, rows: str | None) -> bool:
    """Whether the graph holds at these sizes, and has room there for each real tensor."""
    return not symbolic.domain.broken(sizes) and Bucket(symbolic, tuple(sizes.values()), rows=rows).has_room_for(real)


def describe_sizes(plan: SizePlan) -> dict[str, str]:
    """The sizes that each dimension may have and how they are compiled, under a label such as "input_ids[1]"."""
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
