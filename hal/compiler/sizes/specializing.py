"""Compiling a call's bucket of a plan; and a plainer plan, where that fails."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Callable, Iterator, NamedTuple, Sequence, TypeVar

from hal.compiler.building import anticipate
from hal.compiler.reference import Reference
from hal.compiler.selection import Selection
from hal.contract.records import Finding, Table
from hal.contract.request import Request
from hal.errors import CompileError, CompileTimeoutError, ExecutionError, HalError, HalWarning, VerificationError
from hal.frontend.calls import Call
from hal.frontend.tensors import resized, spec_of
from hal.graph.domain import Values
from hal.runtime.variant import Variant
from hal.sizes.buckets import Bucket
from hal.sizes.describing import describe_sizes
from hal.sizes.plan import Mode, SizePlan, shapes_of
from hal.verify.verdict import Verdict

log = logging.getLogger("hal")

T = TypeVar("T")

_PLAINER: dict[Mode, Mode] = {"symbolic": "padded", "padded": "exact", "exact": "static"}
_SEARCHED = 2048


class Upcoming(NamedTuple):
    """A call that will be compiled next, before `cleanup` closes."""

    call: Call
    cleanup: ExitStack


def on_plan(reference: Reference, plan: SizePlan | None, compile: Callable[[Request], T]) -> tuple[SizePlan | None, T]:
    """Give the reference its bucket, and `compile` its request. Returns the plan on which that worked, too."""
    own = reference.results
    while True:
        reference.bucket = _bucket(plan, reference)
        reference.results = own if plan is None or plan.mode == "static" else plan.results
        try:
            return plan, compile(reference.request())
        except (CompileError, VerificationError, ExecutionError) as error:
            is_final = isinstance(error, CompileTimeoutError) or error.code == "unsupported-cache"
            if plan is None or reference.bucket is None or is_final:
                raise
            why = f"the {plan.mode} program was rejected, as {error.message}"
            log.info("%s", why)
            mode = _PLAINER.get(plan.mode, "static")
            if mode == "static" and plan.mode != "static" and reference.selection.config.buckets:
                raise  # The call was not padded for them.
            plan = replace(plan, mode=mode, why=why, symbolic=None if mode == "static" else plan.symbolic)


def anticipate_buckets(reference: Reference, plan: SizePlan | None, upcoming: Upcoming, route: str | None) -> None:
    """Let the backend work on this call's bucket and on the next one's at once."""
    selection = reference.selection
    if plan is None or plan.mode != "exact" or not selection.plugin.implements("hal_anticipate"):
        return
    for call in (reference.call, upcoming.call):
        bucket = plan.bucket(*shapes_of(call)) if plan.serves(call.signature.sizeless(), call) else None
        if bucket is None:
            return
        request = replace(selection.request(reference.source, call, plan.results, bucket=bucket), route=route)
        try:
            anticipate(selection.plugin, request, upcoming.cleanup)
        except CompileTimeoutError:
            raise
        except HalError:  # Compiling it will meet the same, and knows what to try then.
            return
        bucket.symbolic.anticipated[tuple(bucket.values.values())] = request.graph()
        upcoming.cleanup.callback(bucket.symbolic.anticipated.clear)


def plan_findings(selection: Selection, plan: SizePlan | None, as_table: bool = False) -> Iterator[Finding]:
    """A warning if `dynamic` cannot spare compilations at all; and perhaps what each dimension may be."""
    if plan is not None and selection.config.dynamic:
        if plan.why and plan.mode in ("exact", "static"):
            yield each_size_warning(plan.why)
        if as_table:
            yield Table("Sizes", ["dimension", "sizes"], list(describe_sizes(plan).items()))


def each_size_warning(why: str) -> HalWarning:
    """For `dynamic` where it has no effect."""
    help = "keep to a few sizes, or give buckets"
    return HalWarning(f"each size is compiled by itself: {why}", code="dynamic", help=help)


def verify_bucket(reference: Reference, variant: Variant) -> Verdict:
    """Verify a variant: a graph's first in full and at several sizes; later ones on the example and one more input."""
    bucket, verifier = reference.bucket, reference.verifier()
    if bucket is None or verifier.random:
        return verifier.verify(variant.run_example)
    domain = bucket.symbolic.domain
    given, route = domain.values(shapes_of(reference.call)), variant.report.route
    if route in bucket.symbolic.verified_on and reference.selection.config.dynamic:
        verdict, sizes = verifier.verify_results(verifier.results_of(variant.run_example)), [_shorter(bucket, given)]
    else:
        verdict, sizes = verifier.verify(variant.run_example), _other_sizes(bucket, given)
    for values in sizes if verdict.verified else ():
        inputs = list(map(resized, reference.call.tensors, domain.at(values)))
        described = ", ".join(map(spec_of, inputs))
        if reference.verifier(inputs=inputs).verify_new_values(variant.run_example, f"inputs of {described:.200}"):
            variant.report.other_sizes += [described] * (values != given)
            verdict.second_input = verdict.second_input or "checked"
    bucket.symbolic.verified_on.add(route)
    return verdict


def one_run_of(call: Call, plan: SizePlan | None) -> Call:
    """The call, cut to the rows that its program takes in one run."""
    bucket = plan.bucket(*shapes_of(call)) if plan and plan.mode == "padded" else None
    if plan is None or bucket is None or bucket.rows is None:
        return call
    domain = bucket.symbolic.domain
    values = domain.values(shapes_of(call))
    shapes = domain.at({**values, bucket.rows: bucket.values[bucket.rows]})
    if values[bucket.rows] <= bucket.values[bucket.rows] or plan.bucket(*shapes) != bucket:
        return call
    return call.with_tensors(list(map(resized, call.tensors, shapes)))


def _bucket(plan: SizePlan | None, reference: Reference) -> Bucket | None:
    """The call's bucket. Even a static plan has one if its graph takes these sizes, which spares an export."""
    if plan is None or plan.symbolic is None:
        return None
    if plan.mode != "static":
        return plan.bucket(*shapes_of(reference.call))
    domain, shapes = plan.symbolic.domain, shapes_of(reference.call)
    return Bucket(plan.symbolic, tuple(domain.values(shapes).values())) if domain.admits(shapes) else None


def _other_sizes(bucket: Bucket, given: Values) -> list[Values]:
    """Sizes to verify at: the smallest, and a batch that is split; or for a symbolic program, each extreme."""
    free = list(given) if bucket.sizes is None else sorted(bucket.padded)
    least = larger = given
    for symbol in free:
        least = _first(bucket, least, symbol, range(1, given[symbol]))
        larger = _first(bucket, larger, symbol, range(given[symbol] + 3, given[symbol] * 2 + 64))
    if bucket.sizes is None:
        wanted = [least, *(_first(bucket, larger, symbol, range(1, larger[symbol])) for symbol in free), larger]
    else:
        shorter, rows = _shorter(bucket, given), bucket.rows
        wanted = [least, _first(bucket, shorter, rows, [bucket.values[rows] + 1]) if rows else shorter]
    return list({tuple(values.values()): values for values in wanted if values != given}.values())


def _shorter(bucket: Bucket, values: Values) -> Values:
    """Sizes at which every padded dimension has some padding."""
    for symbol in sorted(bucket.padded):
        values = _first(bucket, values, symbol, range(min(values[symbol], bucket.values[symbol] - 1), 0, -1))
    return values


def _first(bucket: Bucket, values: Values, symbol: str, sizes: Sequence[int]) -> Values:
    """With the first of these sizes that the program takes, if it takes any."""
    found = ({**values, symbol: size} for size in sizes[:_SEARCHED])
    return next(
        (each for each in found if not bucket.symbolic.domain.broken(each) and bucket.has_room_for(each)), values
    )
