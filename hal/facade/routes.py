"""Compiling one variant: the backend's first route that compiles and verifies."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, Sequence

from hal.contract.records import Device, Training
from hal.contract.request import Request
from hal.contract.stages import stage
from hal.errors import (
    CompileError,
    CompilerCrashError,
    ConfigError,
    ExecutionError,
    HalError,
    UnavailableError,
    UnsupportedOperatorError,
    VerificationError,
    suggest,
    summarize,
)
from hal.facade.building import build
from hal.facade.snapshot import Snapshot
from hal.facade.target import Target
from hal.facade.training import copied, eager_steps, verify_update
from hal.facade.trial import Trial
from hal.facade.variant import Variant
from hal.model.flat import FlatModule
from hal.verify.second_input import second_input
from hal.verify.verifier import Verdict

log = logging.getLogger("hal")


def routes_of(target: Target, request: Request) -> Sequence[str | None]:
    """The routes to try. A backend that has only one has no name for it."""
    routes, forced = target.plugin.routes(request), target.config.route
    if forced is not None and forced not in routes:
        raise ConfigError(
            f"the {target.plugin.backend.name} backend has no route {forced!r} for these options and this device",
            code="invalid-value",
            help=suggest(forced, routes),
        )
    if forced is not None or not routes:
        return [forced]
    return sorted(routes, key=lambda route: route != target.preferred_route)


def compile_variant(trial: Trial, request: Request, device: Device) -> Variant:
    """Try each route whole; then, if allowed, with fallback. If all fail, raise the first one's error."""
    config = trial.target.config
    failures: dict[str | None, HalError] = {}
    attempts: list[tuple[str | None, HalError | None]] = [(route, None) for route in routes_of(trial.target, request)]
    for route, refusal in attempts:
        try:
            variant = _attempt(trial, replace(request, route=route), device, refusal)
        except (CompileError, VerificationError, ExecutionError, UnavailableError) as error:
            failures[route] = error
            if error.stage == "export":  # Every route starts from the same graph.
                break
            if (
                isinstance(error, UnsupportedOperatorError)
                and config.fallback
                and refusal is None
                and request._captured
            ):
                attempts.append((route, error))
            log.info("route %s was rejected: %s", route, error.message)
            continue
        report = variant.report
        if refusal is None:
            report.rejected_routes = {str(name): error.message for name, error in failures.items()}
        else:
            partitioned: Any = variant.executable
            report.fallback_ops, report.compiled_share = partitioned.operators, partitioned.compiled_share
        return variant
    (first_route, first), *others = failures.items()
    if first_route is not None and first.stage != "export" and not isinstance(first, UnsupportedOperatorError):
        first.notes.append(f"on the route {first_route}")
        first.notes += [f"{name} failed too: {e.message}" for name, e in others if e.message != first.message]
    if request._captured and (
        isinstance(first, (VerificationError, CompilerCrashError)) or first.code == "compiler-failed"
    ):
        _investigate(first, trial, replace(request, route=first_route))
    raise first


def _investigate(error: HalError, trial: Trial, request: Request) -> None:
    """Add the first operator at fault to the error, and a way to reproduce it."""
    if not request.config.debug:
        error.notes.append("debug=True (--debug) finds the first operator at fault")
        return
    from hal.graph import describe
    from hal.graph.bisection import find_fault
    from hal.graph.reproducer import write_reproducer

    trials = [trial.inputs, second_input(trial.inputs, request.input_names)]
    try:
        with stage("bisect"):
            fault = find_fault(request, trials, trial.target.plugin.compile)
        if fault is None:
            error.notes.append("bisection found no operator at fault: the backend agrees with the captured graph")
            return
        error.notes.insert(0, f"the first operator at fault is {describe(fault.node)}")
        error.notes.insert(1, f"to reproduce it: {write_reproducer(fault, request)}")
    except Exception as failure:  # The error that is being explained matters more than this one.
        error.notes.append(f"looking for the operator at fault failed: {summarize(failure)}")


def _attempt(trial: Trial, request: Request, device: Device, refusal: HalError | None) -> Variant:
    verdict = None
    if not request.config.verify:
        verdict = Verdict(reason="verification was switched off")
    elif device.status == "compile-only":
        verdict = Verdict(reason=f"the device {device.name!r} can only compile")
    elif request.training is not None:
        verdict = _verify_training(trial, request.training, request.route, device)
    with ExitStack() as undo:
        executable, cache_hit = build(trial.target.plugin, request, refusal)
        variant = Variant(trial.target, trial.layout, executable, request, device)
        undo.callback(variant.close)
        with stage("verify"):
            verdict = verdict or trial.verifier().verify(variant.run_to_verify)
        undo.pop_all()
    variant.report = replace(variant.report, cache_hit=cache_hit, **asdict(verdict))
    return variant


def _verify_training(trial: Trial, training: Training, route: str | None, device: Device) -> Verdict:
    """Compile a copy, and train it for one call beside eager."""
    if trial.probe.random:
        return Verdict(reason="the model is random in training, as with dropout, so steps cannot be compared")
    target, model = trial.target, trial.snapshot.reference
    with stage("verify"):
        eager_model, expected = copied(model, training)
        module = FlatModule(eager_model, trial.form, trial.probe.outcome, None)
        verifier = trial.verifier(eager_steps(module, expected, trial.micro_batches(trial.inputs), trial.batching))
        subject, actual = copied(model, training)
        request = replace(trial.request(Snapshot(subject, target.precision, (), actual)), route=route)
        variant = Variant(target, trial.layout, target.plugin.compile(request), request, device)
        try:
            verdict = verifier.verify_once(variant.run_to_verify)
        finally:
            variant.close()
        verify_update(training, actual, expected, verifier.working)
    return verdict
