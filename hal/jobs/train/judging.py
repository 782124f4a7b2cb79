"""Comparing gradients, each as a whole: one unit on the other side of a ReLU's kink changes a few values by much."""

from __future__ import annotations

from typing import Callable, Mapping

import torch
from torch import Tensor

from hal.errors import VerificationError
from hal.verify.tolerance import NOISE_ALLOWANCE, TOLERANCES, numbers

Gradients = Mapping[str, Tensor]
"""By a description, such as "the gradient of bias". One that is missing counts as zero."""

_LOOSER, _LOOSEST = 10, 0.1
"""A gradient's tolerance is this many times a result's, up to this limit."""
_NOISE = 1 / 40
"""Where terms cancel, what may be left is this share of a result's tolerance, times the largest gradient."""


def judge_gradients(
    actual: Gradients,
    expected: Gradients,
    working: torch.dtype,
    rounding: Callable[[], tuple[Gradients, Gradients] | None],
    rtol: float | None = None,
    atol: float | None = None,
) -> float:
    """The largest relative error; or raise. `rounding` gives eager's gradients at the working and a finer precision."""
    tolerance = min(_LOOSER * TOLERANCES[working], _LOOSEST) if rtol is None else rtol
    sizes = {name: _distance(None, tensor) for name, tensor in expected.items()}
    noise = _NOISE * TOLERANCES[working] * max(sizes.values(), default=0.0) if atol is None else atol
    worst, pair = 0.0, None
    for name in {**expected, **actual}:
        error, size = _distance(actual.get(name), expected.get(name)), sizes.get(name, 0.0)
        if error <= tolerance * size + noise:
            worst = max(worst, error / size if error > noise or tolerance * size > noise else 0.0)
            continue
        pair = pair or rounding()
        coarse, fine = (each.get(name) for each in pair or ({}, {}))
        if not pair or not _distance(actual.get(name), fine) <= NOISE_ALLOWANCE * _distance(coarse, fine):
            raise VerificationError(
                f"{name} differs from eager PyTorch's by {error:.3g}, and its size is {size:.3g}",
                notes=[f"both are root mean squares; the tolerance is rtol={tolerance:g}, atol={noise:.3g}"],
                help="try another route, backend or precision; if such a difference is acceptable, set rtol and atol",
            )
    return worst


def _distance(got: Tensor | None, want: Tensor | None) -> float:
    """The root mean square of the difference, over the values that eager has finite. None is zero."""
    tensors = [numbers(tensor) for tensor in (got, want) if tensor is not None]
    if not tensors or not tensors[0].numel():
        return 0.0
    difference = tensors[0] - tensors[1] if len(tensors) == 2 else tensors[0]
    norm = difference.norm()
    if not norm.isfinite() or not norm:  # Squares may also overflow or vanish.
        norm = (difference if want is None else difference.where(tensors[-1].isfinite(), 0)).double().norm()
    return float(norm.nan_to_num(torch.inf)) / float(difference.numel() ** 0.5)
