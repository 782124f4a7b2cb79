"""Verifying code for a target where it is loaded, by a synthetic input and eager's answer that were saved with it."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import replace
from typing import Iterator, Sequence

import torch
from torch import Tensor

from hal.compiler.reference import Reference
from hal.compiler.selection import Selection
from hal.compiler.step_verification import verify_decoding
from hal.compiler.stepping import StepReference
from hal.compiler.variant import Variant
from hal.errors import ExecutionError, InputError, VerificationError
from hal.model.entries import DECODE
from hal.model.examples import synthetic
from hal.model.source import Source
from hal.store.artifact import Check
from hal.verify.samples import DRAWS, Sampler
from hal.verify.tolerance import TOLERANCES, coarsest, compare, numbers
from hal.verify.verifier import Verdict, Verifier

NO_INPUT = "eager PyTorch takes none of hal's synthetic inputs, so the code cannot be checked when it is loaded"


def make_check(selection: Selection, source: Source, variant: Variant) -> Check | None:
    """Of the example it takes the shapes and dtypes, and no value. None if eager rejects every input that is tried."""
    if variant.call.spec.entry == DECODE:  # Its cache is too large to save, and it has a verification of its own.
        return Check()
    reference, ran = Reference(selection, source, variant.call), []
    for inputs in _candidates(reference):
        with suppress(Exception):
            ran.append((inputs, reference.eager(inputs)))
            if all(numbers(result).isfinite().all() for result in ran[-1][1]):
                del ran[:-1]
                break
    if not ran:
        return None
    inputs, results = ran[0]
    if reference.run.random:
        return Check(inputs, results, computed=None)
    coarse, precise = reference.verifier(results).eager_rounding(inputs, results)
    others = [
        other if _is_notable(other, result) else result
        for other, result in zip(precise if coarse is results else coarse, results)
    ]
    return Check(inputs, results, others, coarsest(reference.run.dtypes))


def verify_on_arrival(selection: Selection, source: Source, variant: Variant, check: Check) -> Verdict:
    """Raise `VerificationError` unless the variant gives the saved answer; or, if there is none, the saved graph's."""
    try:
        if variant.call.spec.entry == DECODE:
            return verify_decoding(StepReference(selection, source, variant.call), variant)
        return _verify(selection, source, variant, check)
    except (VerificationError, ExecutionError, InputError) as error:
        raise VerificationError(
            f"the artifact's code fails its check on {variant.report.device}: {error.message}",
            notes=[note for note in error.notes if not note.startswith("debug")],
            help="compile it on this machine, as hal.load(path, native=False) does; or for another target or route",
            stage="verify",
        ) from error


def _verify(selection: Selection, source: Source, variant: Variant, check: Check) -> Verdict:
    config, call = selection.config, variant.call.with_tensors(list(check.inputs))
    reference = functools.lru_cache(maxsize=None)(lambda: Reference(selection, source, call))
    if not check.results:
        return reference().verifier().verify(variant.run_example)
    verifier = Verifier(
        eager=lambda inputs, precision: check.others if precision else reference().eager(inputs),
        sampler=Sampler(check.inputs, call.spec.tensor_names(), source.model),
        expected=check.results,
        output_names=variant.results.names,
        computed=check.computed or torch.float32,
        precision=config.precision and getattr(torch, config.precision),
        rtol=config.rtol,
        atol=config.atol,
        random=check.computed is None,
    )
    if verifier.random:
        variant.draws = True
        return verifier.verify(variant.run_example)
    for _ in range(2):  # A driver's first run starts on fresh memory, and may be the only right one.
        actual = verifier.results_of(variant.run_example)
        # Only the saved graph can say which choices among equals are valid, and only if it gives the saved answer.
        if not verifier.is_near(actual, check.results, check.inputs) and verifier.drifts():
            verifier.judge(actual, check.results, check.inputs, "the saved input")
        verdict = verifier.verify_results(actual)
    return replace(verdict, second_input="not used: the code was checked as it was loaded")


def _candidates(reference: Reference) -> Iterator[Sequence[Tensor]]:
    """From values that show most faults to those that most models take."""
    names, generator = reference.call.spec.tensor_names(), torch.Generator().manual_seed(0)
    plain = [
        synthetic(name, tensor.shape, tensor.dtype, reference.source.model, generator).to(tensor.device)
        for name, tensor in zip(names, reference.call.tensors)
    ]
    yield reference.sampler(plain).draw(DRAWS[0], 0)
    yield plain
    for fraction in (False, True):
        for whole in (None, 0, 1):
            yield [_tamed(tensor, fraction, whole) for tensor in plain]
    yield [torch.ones_like(tensor) for tensor in plain]


def _tamed(tensor: Tensor, fraction: bool, whole: int | None) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.sigmoid() if fraction else tensor
    return tensor if whole is None else torch.full_like(tensor, whole)


def _is_notable(other: Tensor, result: Tensor) -> bool:
    """Whether eager's own rounding is large enough to excuse anything."""
    rtol = TOLERANCES[coarsest([result.dtype])] / 100
    return other.shape == result.shape and bool(compare(other, result, rtol, None).wrong)
