"""How far a quantized model is from the float one. Verification holds a backend to the quantized model alone."""

from __future__ import annotations

from contextlib import suppress
from typing import Iterator

import torch
from torch import Tensor

from hal.compiler.job import Job
from hal.compiler.reference import Reference
from hal.errors import HalWarning, InputError
from hal.frontend.int8 import Int8Weight
from hal.frontend.saved import read_source
from hal.frontend.shadow import slots
from hal.frontend.tensors import leaves_of
from hal.report import Report
from hal.stages import stage
from hal.verify.samples import DRAWS
from hal.verify.tolerance import is_ordinary, numbers

_FAR = 0.2


def measure_quantization(job: Job, reference: Reference, report: Report) -> Iterator[HalWarning]:
    """Set `report.quantization_error` where there is a float model to run."""
    source = reference.source
    tensors = {name: slot.tensor for name, slot in slots(source.reference).items()}
    if not any(isinstance(tensor, Int8Weight) for tensor in tensors.values()):
        if not any(leaf.dtype == torch.int8 for pair in tensors.items() for leaf in leaves_of(*pair).values()):
            message = "the model has no weight to quantize"
            yield HalWarning(
                message,
                code="quantization",
                help="only parameters of two dimensions or more are, unless forward writes to them",
            )
        return
    if not reference.selection.config.verify:
        return
    with stage("verify"):
        pairs = _quantized_and_float_results(job, reference)
    errors = [0.0]
    for rounded, wanted in (map(numbers, pair) for pair in pairs):
        if wanted.is_floating_point() and rounded.shape == wanted.shape:
            usable = is_ordinary(wanted)
            error = (rounded - wanted)[usable].double().norm() / wanted[usable].double().norm()
            errors += [float(error.nan_to_num(1.0, 1.0))] if wanted[usable].any() else []
    report.quantization_error = max(errors)
    if max(errors) > _FAR:
        message = f"int8 changes the model's results by more than {_FAR:.0%}"
        yield HalWarning(message, code="quantization", help="check its quality on real inputs, or remove quantize")


def _quantized_and_float_results(job: Job, reference: Reference) -> list[tuple[Tensor, Tensor]]:
    """Pairs of results for the example. A constant example says little of the weights, so random inputs count too."""
    source = reference.source
    unquantized = read_source(source.model, None, source.state, source.mutating)
    if job.typical_results is not None:
        exact = job.reference(reference.selection, unquantized, reference.call)
        return list(zip(job.typical_results(reference), job.typical_results(exact)))
    example = reference.example
    pairs = list(zip(reference.run.results, unquantized.run_eager(example).results))
    sampler = reference.sampler(example.tensors)
    data = [tensor for name, tensor in zip(sampler.names, example.tensors) if name not in sampler.masks]
    if all(bool((tensor == tensor.flatten()[:1]).all()) for tensor in data):
        drawn = example.with_tensors(sampler.draw(DRAWS[0], 0))
        with suppress(InputError):  # The model refuses those values.
            pairs += zip(source.run_eager(drawn).results, unquantized.run_eager(drawn).results)
    return pairs
