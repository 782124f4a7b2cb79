"""The variants of one compiled model, as a value that never changes once calls can see it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Mapping, Sequence

from hal.compiler.variant import Variant
from hal.model.calls import Call, Signature
from hal.model.guards import Guards, Reads
from hal.model.source import Source

_MAX_ALIASES = 1024


@dataclass(frozen=True)
class Table:
    """A change makes a new table, which is published by swapping one reference."""

    source: Source
    guards: Guards
    reads: Reads = field(default_factory=Reads)
    variants: Mapping[Signature, Variant] = field(default_factory=dict)
    aliases: Mapping[Signature, Call] = field(default_factory=dict)
    """For a call that a simpler signature's variant serves, that variant's example."""
    outdated: Sequence[Call] = ()
    """Examples of the variants that changes to the model have dropped. Saving compiles them again."""
    direct: dict[Any, Any] = field(default_factory=dict, init=False)
    """A memo for the call path, which starts empty in every table."""

    def on(self, source: Source, reads: Reads | None = None) -> Table:
        """The same, guarded for a newer reading of the model, and for what another capture has read."""
        reads = self.reads if reads is None else self.reads.merged(reads)
        return replace(self, source=source, guards=Guards(source.survey, reads), reads=reads)

    def with_variant(self, variant: Variant, limit: int) -> Table:
        """Past the limit, those that were used least recently go."""
        by_age = sorted({**self.variants, variant.call.signature: variant}.items(), key=lambda v: v[1].last_used)
        outdated = [call for call in self.outdated if call.signature != variant.call.signature]
        return replace(self, variants=dict(by_age[-limit:]), outdated=outdated[-limit:])

    def with_alias(self, signature: Signature, simple: Call) -> Table:
        """See `aliases`."""
        kept = list(self.aliases.items())[-_MAX_ALIASES:]
        return replace(self, aliases={**dict(kept), signature: simple._replace(tensors=[], containers=())})

    def emptied(self) -> Table:
        """With every variant outdated."""
        by_age = sorted(self.variants.values(), key=lambda variant: variant.last_used)
        return replace(self, variants={}, aliases={}, outdated=[*self.outdated, *(variant.call for variant in by_age)])

    def find(self, call: Call) -> tuple[Call, Variant | None]:
        """The call in the form that its variant takes; and that variant, if it is ready."""
        simple = self.aliases.get(call.signature)
        if simple is not None:
            separate = simple.spec.positions != call.spec.positions
            tensors = [call.tensors[position] for position in call.spec.positions] if separate else call.tensors
            call = call._replace(signature=simple.signature, spec=simple.spec, tensors=tensors)
        variant = self.variants.get(call.signature)
        return call, variant if variant is not None and variant.padding_checked else None
