"""The trials for a job whose example call is realistic: the example, further inputs like it, and other sizes."""

from __future__ import annotations

import functools
from typing import Iterator, Sequence

from hal.compiler.reference import Reference
from hal.frontend.domain import Values
from hal.frontend.tensors import resized, spec_of
from hal.runtime.variant import Variant
from hal.sizes.buckets import Bucket
from hal.sizes.plan import shapes_of
from hal.verify.samples import DRAWS
from hal.verify.trials import Trial, Verdict

_SEARCHED = 2048


def example_trials(reference: Reference, variant: Variant) -> Iterator[Trial]:
    """A symbolic graph's first bucket is verified in full. Later buckets get the example and one padded input."""
    bucket, verifier, run = variant.bucket, reference.verifier(), variant.run_example
    in_full = Trial(lambda _: verifier.verify(run), is_seeded=False)
    if bucket is None or verifier.random:
        yield in_full
        return
    domain, route = bucket.symbolic.domain, variant.report.route
    given = domain.values(shapes_of(reference.call))

    def compare_at(values: Values, seed: int) -> Verdict:
        inputs = list(map(resized, reference.call.tensors, domain.at(values)))
        described = ", ".join(map(spec_of, inputs))
        compared = reference.verifier(inputs=inputs).compare_on(
            run, DRAWS[0], seed, where=f"inputs of {described:.200}"
        )
        if compared is None:
            return Verdict()
        return Verdict(second_input="checked", other_sizes=[described] if values != given else [])

    if route in bucket.symbolic.verified_on and reference.selection.config.dynamic:
        yield Trial(lambda _: verifier.verify_results(verifier.results_of(run)), is_seeded=False)
        sizes = [_shorter(bucket, given)]
    else:
        yield in_full
        sizes = _other_sizes(bucket, given)
    for values in sizes:
        yield Trial(functools.partial(compare_at, values), needs_verified=True)
    bucket.symbolic.verified_on.add(route)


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
    """The values, with `symbol` at the first of these sizes that the program takes, if it takes any."""
    found = ({**values, symbol: size} for size in sizes[:_SEARCHED])
    return next(
        (each for each in found if not bucket.symbolic.domain.broken(each) and bucket.has_room_for(each)), values
    )
