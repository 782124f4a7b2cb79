"""Keeping a model's table current. Only this code publishes a new table."""

from __future__ import annotations

import itertools
import logging
import threading
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Iterable, Iterator

from hal.compiler.job import selection_for
from hal.compiler.pipeline import Derive, Upcoming, run_pipeline
from hal.compiler.reference import run_reference, simplest
from hal.compiler.restoring import restore_variant
from hal.compiler.selection import Selection
from hal.compiler.sizes.padding_check import check_padding
from hal.compiler.sizes.policies import wants_plan
from hal.config.schema import first_of
from hal.contract.records import Finding
from hal.errors import ArtifactError, ConfigError, HalError, HalWarning, InputError, UnavailableError
from hal.frontend.calls import Call
from hal.frontend.guards import Guards, Reads
from hal.frontend.isolation import isolated
from hal.frontend.saved import SavedModel, SavedSource
from hal.frontend.source import Source
from hal.report import Candidate, pending_report
from hal.runtime.table import Table
from hal.runtime.variant import Variant
from hal.sizes.by_value import Padding
from hal.sizes.plan import SizePlan
from hal.stages import task
from hal.store.artifact import Artifact, SavedVariant

log = logging.getLogger("hal")

_MANY_CHANGES = 8


class Variants:
    """Whoever calls a method that changes the table holds `lock`. Calls read `table` without it."""

    def __init__(self, selection: Selection, source: Source, derive: Derive | None) -> None:
        self.selection, self.derive = selection, derive
        self.table = Table(source, Guards(source.survey, Reads(), selection.follows_threads))
        self.lock = threading.RLock()
        self.clock = itertools.count(1)
        self.closed = False
        self.limit = selection.config.max_variants
        self.report = pending_report(selection.plugin.backend.name, selection.device_name)
        self.candidates: list[Candidate] = []
        self.native: Artifact | None = None
        """An artifact whose native code fits this machine and this model."""
        self.misfit: str | None = None
        """Why an artifact's native code is not used."""
        self._has_new_weights = False
        self._first: Call | None = None
        self._first_plan: SizePlan | None = None
        self._warnings: dict[str, HalWarning] = {}
        self._changes = 0

    def start(self) -> None:
        """Validate the config; then compile its examples, or at least see that the device is there."""
        self._compile(None)

    def update(self, recapture: bool = False, new_weights: bool = False) -> None:
        """Read the model again. Variants keep their code if only the weights' values have changed."""
        old = self.table
        source = old.source.current()
        new, may_recapture = old.on(source), recapture and not isinstance(source, SavedSource)
        if new.guards.facts != old.guards.facts or may_recapture:
            self.native = None
            self._drop(old.on(source.with_effects(())) if source.effects else new)  # It may have other effects now.
            if old.variants and not recapture:
                self._count_change()
        elif recapture or new_weights or not source.inherit(old.source):
            self._take_new_weights(new)
        elif new.guards.threads != old.guards.threads:
            self._refresh(new)
        else:
            self.publish(new)

    def drop(self) -> None:
        """Have every variant compiled again, when it is next needed."""
        self._drop(self.table)

    def provide(self, call: Call, upcoming: Call | None = None) -> Variant:
        """The variant for a call that was bound to the current source: found, restored or compiled.

        If it is compiled, so is the `upcoming` call's, and the backend may work on both at once.
        """
        source, config = self.table.source, selection_for(self.selection, call).config
        if self.table.find(call)[1] is None and self.table.alias(call) is None:
            with isolated():
                saved = self.native and self.native.get(call)
                simple = call if saved else simplest(self.selection, source, call, (self._first or call).spec.context)
            if isinstance(source.model, SavedModel):
                self.notify(source.model.artifact.doubts(call, simple))
            if simple.signature != call.signature:
                any_size = config.dynamic or config.buckets
                self.publish(self.table.with_alias(call.signature.sizeless() if any_size else call.signature, simple))
        call, variant = self.table.find(call)
        key = self.table.key(call)
        if variant is None and key in self.table.variants:  # The weights are new.
            variant = self.table.variants[key]
            with isolated():
                self.notify(check_padding(run_reference(self.selection, source, variant.call))[1])
            variant.padding_checked = True
        if variant is None and self.native and (saved := self.native.compiled(key)):
            variant = self.restore(call, saved)
        if variant is None and upcoming is not None and self.table.find(upcoming)[1] is None:
            with ExitStack() as cleanup:
                variant = self._compile(call, Upcoming(upcoming, cleanup))
                self.provide(upcoming)
        return variant or self._compile(call)

    def pads_by_value(self, table: Table, call: Call) -> bool:
        """Whether buckets pad the call before it is looked up, since no size plan will. It takes no lock."""
        if call.spec.entry:
            return False
        plan = table.plan(table.simplified(call))
        return plan.mode == "static" if plan else not wants_plan(self.selection, table.source, call)

    def adopt(self, native: Artifact) -> None:
        """Use an artifact whose native code fits this machine and this model."""
        self.native = native
        if "max_variants" not in self.selection.config.model_fields_set:  # All that were compiled ahead stay.
            self.make_room(sum(saved.bucket is not None for saved in native.variants.values()))
        self.publish(replace(self.table, plans=native.native_plans()))

    def provide_example(self, example: Call) -> Variant:
        """As `provide`, for a call that was bound to an earlier source."""
        return self.provide(self.table.source.binder.rebind(example, *example.arguments()))

    def bucket_calls(self) -> list[Call]:
        """An example for each bucket, from the first call."""
        buckets, source = self.selection.config.buckets, self.table.source
        if self._first is None or not buckets or not source.live:
            return []
        return list(Padding(buckets, source.binder).every_bucket(self._first))

    def provide_buckets(self) -> Iterator[Variant]:
        """The variant for each bucket, one at a time."""
        calls = self.bucket_calls()
        for number, call in enumerate(calls):
            with task("bucket", number, len(calls)):
                variant = self.provide(call)
            yield variant

    def make_room(self, count: int) -> None:
        """Lift the limit to this many variants; or raise, if the config itself sets a lower one."""
        if count > self.limit and "max_variants" in self.selection.config.model_fields_set:
            message = f"these sizes need {count} programs, and max_variants is {self.limit}"
            raise ConfigError(message, code="dynamic", help=f"set max_variants to {count}, or give smaller shapes")
        self.limit = max(self.limit, count)

    def restore(self, call: Call, saved: SavedVariant) -> Variant | None:
        """Add the variant from an artifact's native code, if it has any and that loads."""
        if not saved.native:
            return None
        if saved.check and self._has_new_weights:  # The saved answer is for the old weights.
            saved = saved._replace(check=saved.check._replace(results=()))
        try:
            variant = restore_variant(selection_for(self.selection, call), self.table.source, call, saved)
        except ArtifactError as error:
            if error.message != self.misfit:
                log.warning("the artifact's native code does not load, so it is rebuilt: %s", error.message)
            self.misfit = error.message
            return None
        variant.report.compilations = self.report.compilations
        self._add(self.table.source, variant)
        return variant

    def latest(self) -> Variant:
        """The variant that was used last, for the model as it is now."""
        self.update()
        if self.table.variants:
            return max(self.table.variants.values(), key=lambda variant: variant.last_used)
        for old in self.table.outdated[-1:]:
            return self.provide_example(old)
        raise InputError("nothing is compiled yet", help="give the config inputs, or call the model")

    def notify(self, findings: Iterable[Finding]) -> None:
        """Give each warning once, and raise the errors as one."""
        errors = []
        for finding in findings:
            if isinstance(finding, HalError):
                errors.append(finding)
            elif isinstance(finding, HalWarning) and finding.message not in self._warnings:
                self._warnings[finding.message] = finding
                self.report.warnings = list(self._warnings.values())
                warnings.warn(finding, stacklevel=2)
        if errors:
            raise first_of(errors)

    def publish(self, table: Table) -> None:
        """Make this the table that calls see. A variant that is not in it closes once nothing uses it."""
        self.table = table
        if self.closed:  # Closing takes no lock, so it may have come since this table was begun.
            self.close()

    def close(self) -> None:
        """Release every variant."""
        self.closed = True
        old, self.table = self.table, replace(self.table, variants={}, outdated=())
        for variant in old.variants.values():
            variant.retire()
        old.source.shared.clear()

    def _drop(self, table: Table) -> None:
        """Publish the table without its variants. They close now, since the next variant may need their device."""
        self.publish(table.emptied())
        for variant in table.variants.values():
            variant.retire()

    def _take_new_weights(self, table: Table) -> None:
        self._has_new_weights = True
        if self.selection.plugin.backend.needs_model:  # Its saved code may hold the old weights.
            self.native = None
        self._refresh(table)

    def _refresh(self, table: Table) -> None:
        """Publish the table once its variants have its source's weights, and the current number of threads."""
        # If this is interrupted, nothing with the old weights is left to call.
        self.table = fresh = replace(table.emptied(), plans=table.plans)
        with isolated():
            for variant in table.variants.values():
                if successor := variant.refreshed(table.source):
                    fresh = fresh.with_variant(successor, self.limit)
        table.source.survey.weights.accept_own_reads()
        self.publish(fresh)

    def _count_change(self) -> None:
        self._changes += 1
        if self._changes == _MANY_CHANGES:
            message = f"changes to the model have made it compile again {_MANY_CHANGES} times"
            help = "keep a value that changes in a buffer, or apart from the containers that forward reads"
            self.notify([HalWarning(message, code="recompiling", help=help)])

    def _count_exports(self, variant: Variant) -> None:
        alike = [each for each in self.table.plans if variant.plan and each.signature == variant.plan.signature]
        if len(alike) == _MANY_CHANGES and self.selection.config.dynamic:
            message = f"the model has been exported {_MANY_CHANGES} times, as its Python code depends on the sizes"
            self.notify([HalWarning(message, code="recompiling", help="report.dynamic names the lines")])

    def _compile(self, call: Call | None, upcoming: Upcoming | None = None) -> Any:
        source, first = self.table.source, self._first is None and not (call and call.spec.entry)
        plan = call and self.table.plan(call)
        if call is not None and source.live and not call.spec.entry:
            self._check_is_allowed(call, plan or self._first_plan)
        selection = selection_for(self.selection, call)
        try:
            source, variant = run_pipeline(
                selection, source, call, self.notify, plan=plan, upcoming=upcoming, derive=self.derive
            )
        except UnavailableError as error:
            if call is not None and not source.live:
                inputs = ", ".join(f"{name}={spec}" for name, spec in call.describe().items())
                error.notes.append(f"the artifact has no native code for {inputs}; compile that before saving it")
            raise
        if variant is not None:
            variant.report.compilations = self.report.compilations + 1
            self._add(source, variant)
            self._count_exports(variant)
            if isinstance(source.model, SavedModel) and source.model.artifact.plain and not variant.report.verified:
                message = f"the artifact's program is not verified: {variant.report.reason}"
                self.notify([HalWarning(message, code="untrusted", help="check its results yourself")])
            if first and not self.selection.config.recompile:
                list(self.provide_buckets())
        return variant

    def _add(self, source: Source, variant: Variant) -> None:
        if source is not self.table.source:  # The model turned out to have more state or effects.
            self._drop(self.table)
        variant.report.warnings, variant.report.candidates = list(self._warnings.values()), self.candidates
        variant.last_used = next(self.clock)
        self.report = variant.report
        if not variant.call.spec.entry:
            self._first, self._first_plan = self._first or variant.call, self._first_plan or variant.plan
        source.survey.weights.accept_own_reads()
        self.publish(self.table.with_variant(variant, self.limit).on(source, variant.reads))

    def _check_is_allowed(self, call: Call, plan: SizePlan | None) -> None:
        """Log a new signature, or refuse it. Another bucket of the first call, or of a size plan, is not new."""
        if plan and plan.mode != "static" and plan.serves(call.signature.sizeless(), call):
            return
        if self._first is None or call.signature in (each.signature for each in (self._first, *self.bucket_calls())):
            return
        known, given = self._first.describe(), call.describe()
        changes = [
            f"{name} is {given.get(name, 'absent')}, but was {known.get(name, 'absent')} when compiled"
            for name in {**known, **given}
            if known.get(name) != given.get(name)
        ]
        difference = "; ".join(changes[:4]) or "the containers differ, or strides or a repeated tensor that show"
        if not self.selection.config.recompile:
            raise InputError(
                f"the inputs do not match the compiled signature: {difference}",
                code="signature",
                help="pass inputs like the examples, or set recompile=True",
                stage="inputs",
            )
        log.info("recompiling, for a new input signature: %s", difference)
