"""Comparing a random program with eager, where the backend draws numbers of its own."""

from __future__ import annotations

from typing import Callable, Sequence

import torch
from torch import Tensor

from hal.errors import VerificationError
from hal.verify.tolerance import numbers

OWN_NUMBERS = "the backend draws other random numbers than eager, so only shapes, dtypes and means were compared"

_RUNS = 12
_SPREADS = 3
_SLACK = 0.05
"""Relative to the mean magnitude, for rounding."""

Seeded = Callable[[int], Sequence[Tensor]]
"""Runs on the examples, from the given seed."""


def compare_distributions(actual: Seeded, eager: Seeded, names: Sequence[str]) -> None:
    """Raise `VerificationError` for a result that never varies, or whose mean is always far from eager's."""
    found, expected = ([list(map(_means, run(seed))) for seed in range(_RUNS)] for run in (actual, eager))
    for name, *per_run in zip(names, *found, *expected):
        got, want = torch.stack(per_run[:_RUNS]), torch.stack(per_run[_RUNS:])
        got_spread, want_spread = (each.amax(0) - each.amin(0) for each in (got, want))
        gap = torch.maximum(got.amin(0) - want.amax(0), want.amin(0) - got.amax(0))
        if (gap > _SPREADS * (got_spread + want_spread) + _SLACK * want[:, 1].amax()).any():
            problem = f"has a mean of {got[:, 0].mean():.3g} and a magnitude of {got[:, 1].mean():.3g}"
            problem += f", where eager's has {want[:, 0].mean():.3g} and {want[:, 1].mean():.3g}"
        elif not got_spread.any() and len(want[:, 2].unique()) == _RUNS:
            problem = "is the same in every call, where eager's is random"
        else:
            continue
        raise VerificationError(f"over {_RUNS} calls, {name} {problem}", help="try another route or backend")


def _means(result: Tensor) -> Tensor:
    """Three means: of the values, of their magnitudes, and of the values times their positions, to see a shuffle."""
    values = numbers(result).detach().cpu().flatten().double().nan_to_num(0, 0, 0)
    weighted = values * torch.linspace(0, 1, len(values), dtype=torch.float64)
    return torch.stack([each.sum() / max(len(values), 1) for each in (values, values.abs(), weighted)])
