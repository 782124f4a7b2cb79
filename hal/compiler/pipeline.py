"""The pipeline. `hal.compile` runs all of it, and `hal.check` stops it early."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Iterable, Iterator, Literal, Sequence

from hal.compiler.quantizing import measure_quantization
from hal.compiler.reference import Reference, simplest
from hal.compiler.routes import compile_and_verify
from hal.compiler.selection import Selection
from hal.compiler.sizes.padding_check import check_padding
from hal.compiler.sizes.specializing import (
    Upcoming,
    anticipate_buckets,
    each_size_warning,
    on_plan,
    one_run_of,
    plan_findings,
)
from hal.compiler.sizes.symbolic import capture_plan, obstacle, wants_plan
from hal.contract.records import Finding
from hal.contract.request import Request
from hal.errors import HalWarning, memory_errors
from hal.frontend.calls import Call
from hal.frontend.context import current_context
from hal.frontend.entries import DECODE
from hal.frontend.examples import example_arguments
from hal.frontend.isolation import isolated, private_rng
from hal.frontend.source import Source
from hal.heap import release_memory
from hal.jobs.generate.jobs import StepReference
from hal.jobs.train.setup import DEFAULT_LEARNING_RATE
from hal.runtime.variant import Variant
from hal.sizes.by_value import Padding
from hal.sizes.plan import SizePlan
from hal.stages import stage, timed

Notify = Callable[[Iterable[Finding]], None]


@memory_errors()
def run_pipeline(
    selection: Selection,
    source: Source,
    call: Call | None,
    notify: Notify,
    until: Literal["validate", "dry run", "verify"] = "verify",
    plan: SizePlan | None = None,
    upcoming: Upcoming | None = None,
) -> tuple[Source, Variant | None]:
    """From a source and a call to a verified variant. With no call, start from the config and its examples, if any.

    `notify` gets every finding, and raises if the errors among them are to stop the work. The source comes back too,
    since the eager run may find state in the model. A `plan` that serves the call spares its capture.
    """
    context = current_context()
    with timed() as times, isolated(), selection.deadline():  # Waiting to be isolated does not count.
        if call is None:
            request = selection.request(source)
            notify(_config_findings(selection, source, request))
            if selection.config.inputs is None:
                if until == "verify":
                    selection.assert_available(request)
                    selection.routes(request)
                return source, None
            call = simplest(
                selection, source, _example(selection, source, request).with_fields(context=context), context
            )

        reference, plan = _reference(selection, source, call, plan, may_capture=until != "validate")
        notify(reference.source.mode_warnings(reference.example, reference.run))
        notify(check_padding(reference) if plan is None or plan.mode == "static" else [])
        request = reference.request()
        with private_rng(enabled=reference.run.uses_rng):  # Plugins may run the model too.
            notify(selection.validate(request))
            if until == "validate":
                return reference.source, None
            selection.assert_available(request)
            routes = selection.routes(request)
            if until == "dry run":
                notify(plan_findings(selection, plan, as_table=True))
                _dry_run(reference, plan, routes[0])
                return reference.source, None
            if upcoming is not None:
                anticipate_buckets(reference, plan, upcoming, routes[0])
            plan, variant = _compile(reference, plan, routes)
        notify(measure_quantization(reference, variant.report) if selection.config.quantize else [])
    variant.set_plan(plan)
    notify(plan_findings(selection, plan))
    variant.report.inputs, variant.report.times = reference.call.describe(), times
    return reference.source, variant


def _reference(
    selection: Selection, source: Source, call: Call, plan: SizePlan | None, may_capture: bool
) -> tuple[Reference, SizePlan | None]:
    """The eager run, and the call's plan if sizes are to vary. Without one that pads, buckets pad by value."""
    kind = StepReference if call.spec.entry == DECODE else Reference
    if plan is None and may_capture and wants_plan(selection, source, call):
        reference = kind(selection, source, call)
        source, call, plan = reference.source, reference.call, capture_plan(reference)
        if isinstance(reference, StepReference) and plan.why:
            reference.refuse_late_changes()
        if one_run_of(call, plan) is call and (plan.mode != "static" or not selection.config.buckets):
            return reference, plan
    if plan is None or plan.mode == "static":
        with stage("inputs"):
            call = Padding(selection.config.buckets, source.binder).padded(call)
    return kind(selection, source, one_run_of(call, plan)), plan


def _compile(
    reference: Reference, plan: SizePlan | None, routes: Sequence[str | None]
) -> tuple[SizePlan | None, Variant]:
    if reference.source.differentiated:
        from hal.jobs.train.choosing import compile_training

        variant = compile_training(reference, routes)
        release_memory(generation=2)  # Verification has held gradients and moments twice over.
        return None, variant
    return on_plan(reference, plan, lambda request: compile_and_verify(reference, request, routes))


def _dry_run(reference: Reference, plan: SizePlan | None, route: str | None) -> None:
    if reference.source.differentiated:
        from hal.jobs.train.choosing import dry_run_training

        dry_run_training(reference, route)
    else:
        on_plan(reference, plan, lambda request: reference.selection.plugin.dry_run(replace(request, route=route)))


def _config_findings(selection: Selection, source: Source, request: Request) -> Iterator[Finding]:
    config = selection.config
    yield from selection.warnings
    yield from selection.validate(request)
    yield from Padding(config.buckets, source.binder).findings()
    if config.dynamic and selection.device and (why := obstacle(selection, source)):
        yield each_size_warning(why)
    if config.training and config.optimizer is None:
        message = f"no optimizer was given, so training uses SGD with a learning rate of {DEFAULT_LEARNING_RATE}"
        yield HalWarning(message, code="default-optimizer", help="pass optimizer=... (--optimizer)")


def _example(selection: Selection, source: Source, request: Request) -> Call:
    batching = selection.plugin.batching(request)
    arguments = example_arguments(selection.config.inputs, source.model, batching.factor if batching else 1)
    with stage("inputs"):
        call = source.binder.bind(*arguments)
        is_captured = wants_plan(selection, source, call)
        return call if is_captured else Padding(selection.config.buckets, source.binder).padded(call)
