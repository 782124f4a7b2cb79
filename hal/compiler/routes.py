"""Capture, compile and verify, on the first of a backend's routes that passes."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any, Sequence

from hal.compiler.building import build
from hal.compiler.reference import Reference
from hal.compiler.sizes.specializing import verify_bucket
from hal.compiler.targets.cross_compiling import CrossCompiled, graphs_in_pytorch
from hal.contract.request import Request
from hal.deadline import delegated, renew
from hal.errors import (
    CompileError,
    CompilerCrashError,
    CompileTimeoutError,
    ExecutionError,
    HalError,
    UnavailableError,
    UnsupportedOperatorError,
    VerificationError,
    summarize,
)
from hal.frontend.entries import DECODE
from hal.frontend.flat import python_random_error
from hal.frontend.isolation import global_generator_states, host_draws
from hal.jobs.generate.trials import verify_decoding
from hal.jobs.train.by_backend.verifying import verify_step
from hal.jobs.train.derived import Derived
from hal.runtime.variant import Variant
from hal.stages import stage
from hal.verify.samples import DRAWS
from hal.verify.verdict import Verdict

log = logging.getLogger("hal")

_OF_THE_MODEL = ("data-dependent", "python-state", "unsupported-cache")


def compile_and_verify(
    reference: Reference, request: Request, routes: Sequence[str | None], derived: Derived | None = None
) -> Variant:
    """Try each route whole; then, if allowed, with fallback. If all fail, raise the first one's error.

    The request is for the reference's model, or for a program that is `derived` from it.
    """
    selection = reference.selection
    failures: dict[str | None, HalError] = {}
    queue: list[tuple[str | None, HalError | None]] = [(route, None) for route in routes]
    for route, refusal in queue:
        try:
            variant = _on_route(reference, replace(request, route=route), refusal, derived)
        except (CompileError, VerificationError, ExecutionError, UnavailableError) as error:
            failures[route] = error
            if error.stage == "export" or error.code in _OF_THE_MODEL:  # Every route would meet it.
                break
            if isinstance(error, CompileTimeoutError):
                selection.slow_routes[route] = f"for an earlier signature, {error.message}"
                renew()
            has_fixed_graph = request._captured and request.symbolic_shapes is None
            may_fall_back = selection.config.fallback and refusal is None and has_fixed_graph
            if isinstance(error, UnsupportedOperatorError) and may_fall_back:
                queue.append((route, error))
            log.info("route %s was rejected: %s", route, error.message)
            continue
        if refusal is None:
            selection.slow_routes.pop(route, None)
            rejected = {**selection.slow_routes, **{name: error.message for name, error in failures.items()}}
            variant.report.rejected_routes = {str(name): why for name, why in rejected.items()}
        return variant
    # Fallback would answer any other failure by running the model in PyTorch, and so hide a wrong answer.
    wrong = {route: error for route, error in failures.items() if isinstance(error, VerificationError)}
    (first_route, first), *others = {**(wrong if selection.config.fallback else {}), **failures}.items()
    if first_route is not None and first.stage != "export" and not isinstance(first, UnsupportedOperatorError):
        first.notes.append(f"on the route {first_route}")
        first.notes += [f"{name} failed too: {e.message}" for name, e in others if e.message != first.message]
    suspicious = isinstance(first, (VerificationError, CompilerCrashError)) or first.code == "compiler-failed"
    # After a bucket, the plain graph is tried too.
    if request._captured and suspicious and reference.bucket is None and not selection.config.target:
        _investigate(first, reference, replace(request, route=first_route))
    if selection.config.fallback and isinstance(first, ExecutionError):  # Code that never ran is as good as refused.
        raise CompileError(first.message, notes=first.notes, help=first.help, stage=first.stage) from first
    raise first


def _on_route(reference: Reference, request: Request, refusal: HalError | None, derived: Derived | None) -> Variant:
    selection, verdict, target = reference.selection, None, request.config.target
    if not request.config.verify:
        verdict = Verdict.switched_off()
    elif request.device and request.device.status == "compile-only" and not target:
        verdict = Verdict(reason=f"the device {request.device.name!r} can only compile")
    elif request.training is not None:
        with stage("verify"):
            verdict = verify_step(reference, request.training, request.route)
    executable, cache_hit = build(selection.plugin, request, refusal)
    runner = CrossCompiled(executable, request) if target else executable
    if derived is None:
        variant = Variant(selection, reference.call, reference.results, runner, request, reference.bucket, reference)
    else:
        variant = derived.variant(runner, request)
    try:
        with stage("verify"), graphs_in_pytorch() if target else nullcontext():
            if reference.results.draws_in_python and not _draws_in_python(variant):
                raise python_random_error()
            verify = verify_decoding if reference.call.spec.entry == DECODE else verify_bucket
            verdict = verdict or (derived.verify(variant) if derived else verify(reference, variant))
    except BaseException:
        variant.retire()
        raise
    if target and verdict.verified:  # Only the graph has run.
        verdict, variant.report.other_sizes = Verdict(reason=f"the code is verified when it is loaded on {target}"), []
    report = variant.report = replace(variant.report, cache_hit=cache_hit, **asdict(verdict))
    if refusal is not None:
        partitioned: Any = executable
        report.fallback_ops, report.compiled_share, report.arithmetic_share = partitioned.shares
    return variant


def _draws_in_python(variant: Variant) -> bool:
    """Whether its calls run the model's Python, and so draw what eager would."""
    draws, states = host_draws(), global_generator_states()
    variant.run_example([tensor.clone() for tensor in variant.call.tensors])
    return host_draws() != draws or global_generator_states() != states


def _investigate(error: HalError, reference: Reference, request: Request) -> None:
    """Add the first operator at fault to the error, and a way to reproduce it."""
    if not request.config.debug:
        error.notes.append("debug=True (--debug) finds the first operator at fault")
        return
    from hal.graph import describe
    from hal.graph.pieces.bisection import find_fault
    from hal.graph.pieces.reproducer import write_reproducer

    try:
        with delegated(counts=False), reference.selection.deadline(), stage("bisect"):
            verifier, draws = reference.verifier(), () if reference.source.differentiated else DRAWS
            samples = [request.inputs or (), *(found[0] for draw in draws if (found := verifier.sample(draw, 0)))]
            fault = find_fault(request, samples, reference.selection.plugin.compile)
        if fault is None:
            error.notes.append("bisection found no operator at fault: the backend agrees with the captured graph")
            return
        error.notes.insert(0, f"the first operator at fault is {describe(fault.node)}")
        error.notes.insert(1, f"to reproduce it: {write_reproducer(fault, request)}")
    except Exception as failure:  # The error that is being explained matters more than this one.
        error.notes.append(f"looking for the operator at fault failed: {summarize(failure)}")
