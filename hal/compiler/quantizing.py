"""How far a quantized model is from the float one. Verification holds a backend to the quantized model alone."""

from __future__ import annotations

from typing import Iterator

import torch

from hal.compiler.reference import Reference
from hal.compiler.report import Report
from hal.errors import HalWarning
from hal.model.int8 import Int8Weight
from hal.model.shadow import slots
from hal.model.tensors import leaves_of
from hal.stages import stage
from hal.verify.tolerance import is_ordinary, numbers

_FAR = 0.2


def measure_quantization(reference: Reference, report: Report) -> Iterator[HalWarning]:
    """Set `report.quantization_error` from the example, where there is a float model to run."""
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
        exact = type(source)(source.model, None, source.state, source.mutating).run_eager(reference.example).results
    errors = [0.0]
    exact = exact[:1] if reference.call.spec.entry else exact  # A step's other results are its cache.
    for rounded, wanted in zip(map(numbers, reference.run.results), map(numbers, exact)):
        if wanted.is_floating_point() and rounded.shape == wanted.shape:
            usable = is_ordinary(wanted)
            error = (rounded - wanted)[usable].double().norm() / wanted[usable].double().norm()
            errors += [float(error.nan_to_num(1.0, 1.0))] if wanted[usable].any() else []
    report.quantization_error = max(errors)
    if max(errors) > _FAR:
        message = f"int8 changes the model's results by more than {_FAR:.0%}"
        yield HalWarning(message, code="quantization", help="check its quality on real inputs, or remove quantize")
