"""The variants of one compiled model, as a value that never changes once calls can see it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Hashable, Mapping, Sequence

from hal.frontend.calls import Call, Signature
from hal.frontend.guards import Guards, Reads
from hal.frontend.source import Source
from hal.runtime.variant import Variant
from hal.sizes.buckets import Bucket
from hal.sizes.plan import SizePlan, shapes_of

_MAX_ALIASES = _MAX_MEMO = 1024
_MIN_PLANS = 8


@dataclass(frozen=True)
class Table:
    """A change makes a new table, which is published by swapping one reference."""

    source: Source
    guards: Guards
    reads: Reads = field(default_factory=Reads)
    variants: Mapping[Signature | Bucket, Variant] = field(default_factory=dict)
    plans: Sequence[SizePlan] = ()
    """The size plans, newest first."""
    aliases: Mapping[Signature, Call] = field(default_factory=dict)
    """For a call that a simpler signature's variant serves, that variant's example. Sizes may be left out."""
    outdated: Sequence[Call] = ()
    """Examples of the variants that changes to the model have dropped. Saving compiles them again."""
    memo: dict[Any, Any] = field(default_factory=dict, init=False)
    """What the call path has worked out for this table. It starts empty in every table."""

    def remember(self, key: Hashable, value: Any) -> None:
        """Add to the memo, which is emptied when it is full: one variant may serve any number of sizes."""
        if len(self.memo) >= _MAX_MEMO:
            self.memo.clear()
        self.memo[key] = value

    def on(self, source: Source, reads: Reads | None = None) -> Table:
        """The same table, guarded for a newer reading of the model, and for what another eager run has read."""
        reads = self.reads if reads is None else self.reads.merged(reads)
        copies = not all(variant.reads_weights_in_place for variant in self.variants.values())
        guards = Guards(source.survey, reads, self.guards.threads is not None, copies)
        return replace(self, source=source, guards=guards, reads=reads)

    def with_variant(self, variant: Variant, limit: int) -> Table:
        """The table with one more variant. Past the limit, the least recently used variants are dropped."""
        by_age = sorted({**self.variants, variant.key: variant}.items(), key=lambda v: v[1].last_used)
        outdated = [call for call in self.outdated if call.signature != variant.call.signature]
        plans = self.plans
        if variant.plan is not None and variant.plan not in plans:
            # A plan with the same example is this one as it was before its mode had to change.
            plans = [variant.plan, *(each for each in plans if each.example is not variant.plan.example)]
            plans = plans[: max(limit, _MIN_PLANS)]
        return replace(self, variants=dict(by_age[-limit:]), plans=plans, outdated=outdated[-limit:])

    def with_alias(self, signature: Signature, simple: Call) -> Table:
        """The table in which the `simple` call's variant also serves this signature."""
        kept = list(self.aliases.items())[-_MAX_ALIASES:]
        return replace(self, aliases={**dict(kept), signature: simple._replace(tensors=[], containers=())})

    def emptied(self) -> Table:
        """The table with no variants; their examples are added to `outdated`."""
        by_age = sorted(self.variants.values(), key=lambda variant: variant.last_used)
        outdated = [*self.outdated, *(variant.call for variant in by_age)]
        return replace(self, variants={}, plans=(), aliases={}, outdated=outdated)

    def find(self, call: Call) -> tuple[Call, Variant | None]:
        """The call in the form that its variant takes; and that variant, if it is ready."""
        call = self.simplified(call)
        variant = self.variants.get(self.key(call))
        return call, variant if variant is not None and variant.padding_checked else None

    def alias(self, call: Call) -> Call | None:
        """The simpler call whose variant serves this one, if any is known."""
        if not self.aliases:
            return None
        return self.aliases.get(call.signature) or self.aliases.get(call.signature.sizeless())

    def simplified(self, call: Call) -> Call:
        """The call in the form of its alias, if it has one."""
        simple = self.alias(call)
        if simple is None:
            return call
        separate = simple.spec.positions != call.spec.positions
        tensors = [call.tensors[position] for position in call.spec.positions] if separate else call.tensors
        signature = simple.signature._replace(types=call.signature.types)
        return call._replace(signature=signature, spec=simple.spec, tensors=tensors)

    def plan(self, call: Call) -> SizePlan | None:
        """The size plan that serves a simplified call."""
        sizeless = call.signature.sizeless() if self.plans else call.signature
        return next((plan for plan in self.plans if plan.serves(sizeless, call)), None)

    def key(self, call: Call) -> Signature | Bucket:
        """The key of the variant for a simplified call."""
        plan = self.plan(call)
        return (plan and plan.mode != "static" and plan.bucket(*shapes_of(call))) or call.signature
