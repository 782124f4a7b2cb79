"""Compiling one variant: the backend's first route that compiles and verifies."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Sequence

from hal.contract.records import Device, Training
from hal.contract.request import Request
from hal.contract.stages import stage
from hal.errors import CompileError, ExecutionError, HalError, UnavailableError, VerificationError
from hal.facade.reports import Report
from hal.facade.snapshot import Snapshot
from hal.facade.training import copied, eager_steps, verify_update
from hal.facade.trial import Trial
from hal.facade.variant import Variant
from hal.model.flat import FlatModule
from hal.verify.verifier import Verdict

log = logging.getLogger("hal")


def compile_variant(trial: Trial, request: Request, device: Device) -> tuple[Variant, Report]:
    """Try each route in turn. If all fail, raise the first one's error."""
    plugin, config = trial.target.plugin, trial.target.config
    failures: dict[str | None, HalError] = {}
    routes: Sequence[str | None] = plugin.routes(request)
    for route in routes or [None]:
        try:
            variant, verdict = _attempt(trial, replace(request, route=route), device)
        except (CompileError, VerificationError, ExecutionError, UnavailableError) as error:
            failures[route] = error
            if error.stage == "export":  # Every route starts from the same graph.
                break
            log.info("route %s was rejected: %s", route, error.message)
            continue
        rejected = {str(name): error.message for name, error in failures.items()}
        report = Report(plugin.backend.name, device.name, route, config.precision, rejected_routes=rejected)
        return variant, replace(report, **asdict(verdict))
    (first_route, first), *others = failures.items()
    if first_route is not None and first.stage != "export":
        first.notes.append(f"on the route {first_route}")
        first.notes += [f"{name} failed too: {e.message}" for name, e in others if e.message != first.message]
    raise first


def _attempt(trial: Trial, request: Request, device: Device) -> tuple[Variant, Verdict]:
    verdict = None
    if not request.config.verify:
        verdict = Verdict(reason="verification was switched off")
    elif device.status == "compile-only":
        verdict = Verdict(reason=f"the device {device.name!r} can only compile")
    elif request.training is not None:
        verdict = _verify_training(trial, request.training, request.route, device)
    with ExitStack() as undo:
        variant = Variant(trial, trial.target.plugin.compile(request), request.route, device)
        undo.callback(variant.close)
        with stage("verify"):
            verdict = verdict or trial.verifier().verify(variant.run_to_verify)
        undo.pop_all()
    return variant, verdict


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
        variant = Variant(trial, target.plugin.compile(request), route, device)
        try:
            verdict = verifier.verify_once(variant.run_to_verify)
        finally:
            variant.close()
        verify_update(training, actual, expected, verifier.working)
    return verdict
