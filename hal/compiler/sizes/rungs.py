"""Compiling a call's rung of a ladder; and a plainer ladder, where that fails."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Callable, Iterator, NamedTuple, Sequence, TypeVar

from hal.compiler.building import anticipate
from hal.compiler.reference import Reference
from hal.compiler.selection import Selection
from hal.compiler.variant import Variant
from hal.contract.records import Finding, Table
from hal.contract.request import Request
from hal.errors import CompileError, CompileTimeoutError, ExecutionError, HalError, HalWarning, VerificationError
from hal.model.calls import Call
from hal.model.sizes import Values
from hal.model.tensors import resized, spec_of
from hal.sizes.describing import describe_sizes
from hal.sizes.ladder import Ladder, Mode, shapes_of
from hal.sizes.rungs import Rung
from hal.verify.verdict import Verdict

log = logging.getLogger("hal")

T = TypeVar("T")

_PLAINER: dict[Mode, Mode] = {"symbolic": "padded", "padded": "exact", "exact": "static"}
_SEARCHED = 2048


class Upcoming(NamedTuple):
    """A call that will be compiled next, before `cleanup` closes."""

    call: Call
    cleanup: ExitStack


def on_ladder(reference: Reference, ladder: Ladder | None, compile: Callable[[Request], T]) -> tuple[Ladder | None, T]:
    """Give the reference its rung, and `compile` its request. Returns the ladder on which that worked, too."""
    own = reference.results
    while True:
        reference.rung = _rung(ladder, reference)
        reference.results = own if ladder is None or ladder.mode == "static" else ladder.results
        try:
            return ladder, compile(reference.request())
        except (CompileError, VerificationError, ExecutionError) as error:
            is_final = isinstance(error, CompileTimeoutError) or error.code == "unsupported-cache"
            if ladder is None or reference.rung is None or is_final:
                raise
            why = f"the {ladder.mode} program was rejected, as {error.message}"
            log.info("%s", why)
            mode = _PLAINER.get(ladder.mode, "static")
            if mode == "static" and ladder.mode != "static" and reference.selection.config.buckets:
                raise  # The call was not padded for them.
            ladder = replace(ladder, mode=mode, why=why, symbolic=None if mode == "static" else ladder.symbolic)


def anticipate_rungs(reference: Reference, ladder: Ladder | None, upcoming: Upcoming, route: str | None) -> None:
    """Let the backend work on this call's rung and on the next one's at once."""
    selection = reference.selection
    if ladder is None or ladder.mode != "exact" or not selection.plugin.implements("hal_anticipate"):
        return
    for call in (reference.call, upcoming.call):
        rung = ladder.rung(*shapes_of(call)) if ladder.serves(call.signature.sizeless(), call) else None
        if rung is None:
            return
        request = replace(selection.request(reference.source, call, ladder.results, rung=rung), route=route)
        try:
            anticipate(selection.plugin, request, upcoming.cleanup)
        except CompileTimeoutError:
            raise
        except HalError:  # Compiling it will meet the same, and knows what to try then.
            return
        rung.symbolic.anticipated[tuple(rung.values.values())] = request.graph()
        upcoming.cleanup.callback(rung.symbolic.anticipated.clear)


def ladder_findings(selection: Selection, ladder: Ladder | None, as_table: bool = False) -> Iterator[Finding]:
    """A warning if `dynamic` cannot spare compilations at all; and perhaps what each dimension may be."""
    if ladder is not None and selection.config.dynamic:
        if ladder.why and ladder.mode in ("exact", "static"):
            yield each_size_warning(ladder.why)
        if as_table:
            yield Table("Sizes", ["dimension", "sizes"], list(describe_sizes(ladder).items()))


def each_size_warning(why: str) -> HalWarning:
    """For `dynamic` where it has no effect."""
    help = "keep to a few sizes, or give buckets"
    return HalWarning(f"each size is compiled by itself: {why}", code="dynamic", help=help)


def verify_rung(reference: Reference, variant: Variant) -> Verdict:
    """Verify a variant: a graph's first in full and at several sizes; later ones on the example and one more input."""
    rung, verifier = reference.rung, reference.verifier()
    if rung is None or verifier.random:
        return verifier.verify(variant.run_example)
    domain = rung.symbolic.domain
    given, route = domain.values(shapes_of(reference.call)), variant.report.route
    if route in rung.symbolic.verified_on and reference.selection.config.dynamic:
        verdict, sizes = verifier.verify_results(verifier.results_of(variant.run_example)), [_shorter(rung, given)]
    else:
        verdict, sizes = verifier.verify(variant.run_example), _other_sizes(rung, given)
    for values in sizes if verdict.verified else ():
        inputs = list(map(resized, reference.call.tensors, domain.at(values)))
        described = ", ".join(map(spec_of, inputs))
        if reference.verifier(inputs=inputs).verify_new_values(variant.run_example, f"inputs of {described:.200}"):
            variant.report.other_sizes += [described] * (values != given)
            verdict.second_input = verdict.second_input or "checked"
    rung.symbolic.verified_on.add(route)
    return verdict


def one_run_of(call: Call, ladder: Ladder | None) -> Call:
    """The call, cut to the rows that its program takes in one run."""
    rung = ladder.rung(*shapes_of(call)) if ladder and ladder.mode == "padded" else None
    if ladder is None or rung is None or rung.rows is None:
        return call
    domain = rung.symbolic.domain
    values = domain.values(shapes_of(call))
    shapes = domain.at({**values, rung.rows: rung.values[rung.rows]})
    if values[rung.rows] <= rung.values[rung.rows] or ladder.rung(*shapes) != rung:
        return call
    return call.with_tensors(list(map(resized, call.tensors, shapes)))


def _rung(ladder: Ladder | None, reference: Reference) -> Rung | None:
    """The call's rung. Even a static ladder has one if its graph takes these sizes, which spares an export."""
    if ladder is None or ladder.symbolic is None:
        return None
    if ladder.mode != "static":
        return ladder.rung(*shapes_of(reference.call))
    domain, shapes = ladder.symbolic.domain, shapes_of(reference.call)
    return Rung(ladder.symbolic, tuple(domain.values(shapes).values())) if domain.admits(shapes) else None


def _other_sizes(rung: Rung, given: Values) -> list[Values]:
    """Sizes to verify at: the smallest, and a batch that is split; or for a symbolic program, each extreme."""
    free = list(given) if rung.sizes is None else sorted(rung.padded)
    least = larger = given
    for symbol in free:
        least = _first(rung, least, symbol, range(1, given[symbol]))
        larger = _first(rung, larger, symbol, range(given[symbol] + 3, given[symbol] * 2 + 64))
    if rung.sizes is None:
        wanted = [least, *(_first(rung, larger, symbol, range(1, larger[symbol])) for symbol in free), larger]
    else:
        shorter, rows = _shorter(rung, given), rung.rows
        wanted = [least, _first(rung, shorter, rows, [rung.values[rows] + 1]) if rows else shorter]
    return list({tuple(values.values()): values for values in wanted if values != given}.values())


def _shorter(rung: Rung, values: Values) -> Values:
    """Sizes at which every padded dimension has some padding."""
    for symbol in sorted(rung.padded):
        values = _first(rung, values, symbol, range(min(values[symbol], rung.values[symbol] - 1), 0, -1))
    return values


def _first(rung: Rung, values: Values, symbol: str, sizes: Sequence[int]) -> Values:
    """With the first of these sizes that the program takes, if it takes any."""
    found = ({**values, symbol: size} for size in sizes[:_SEARCHED])
    return next((each for each in found if not rung.symbolic.domain.broken(each) and rung.has_room_for(each)), values)
