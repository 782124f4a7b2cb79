"""The pipeline. `hal.compile` runs all of it, and `hal.check` stops it early."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Callable, Iterable, Iterator, Literal

from hal.compiler.padding import check_padding
from hal.compiler.reference import Reference, simplest
from hal.compiler.routes import compile_and_verify
from hal.compiler.selection import Selection
from hal.compiler.variant import Variant
from hal.contract.records import Finding
from hal.contract.request import Request
from hal.errors import HalWarning
from hal.model.buckets import Padding
from hal.model.calls import Call
from hal.model.context import current_context
from hal.model.examples import example_arguments
from hal.model.isolation import OwnRandomNumbers, isolated
from hal.model.source import Source
from hal.model.training import DEFAULT_LEARNING_RATE
from hal.stages import stage, timed

Notify = Callable[[Iterable[Finding]], None]


def run_pipeline(
    selection: Selection,
    source: Source,
    call: Call | None,
    notify: Notify,
    until: Literal["validate", "dry run", "verify"] = "verify",
) -> tuple[Source, Variant | None]:
    """From a source and a call to a verified variant. With no call, start from the config and its examples, if any.

    `notify` gets every finding, and raises if the errors among them are to stop the work. The source comes back too,
    since the eager run may find state in the model.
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

        reference = Reference(selection, source, call)
        notify([*reference.run.warnings, *reference.source.mode_warnings(reference.example, reference.run)])
        notify(check_padding(reference))
        request = reference.request()
        with OwnRandomNumbers() if reference.run.drew else nullcontext():  # Plugins may run the model too.
            notify(selection.validate(request))
            if until == "validate":
                return reference.source, None
            selection.assert_available(request)
            routes = selection.routes(request)
            if until == "dry run":
                selection.plugin.dry_run(replace(request, route=routes[0]))
                return reference.source, None
            variant = compile_and_verify(reference, request, routes)
    variant.report.inputs, variant.report.times = reference.call.describe(), times
    return reference.source, variant


def _config_findings(selection: Selection, source: Source, request: Request) -> Iterator[Finding]:
    config = selection.config
    yield from selection.validate(request)
    yield from Padding(config.buckets, source.binder).findings()
    if config.training and config.optimizer is None:
        message = f"no optimizer was given, so training uses SGD with a learning rate of {DEFAULT_LEARNING_RATE}"
        yield HalWarning(message, code="default-optimizer", help="pass optimizer=...")


def _example(selection: Selection, source: Source, request: Request) -> Call:
    batching = selection.plugin.batching(request)
    arguments = example_arguments(selection.config.inputs, source.model, batching.factor if batching else 1)
    with stage("inputs"):
        return Padding(selection.config.buckets, source.binder).bind(*arguments)
