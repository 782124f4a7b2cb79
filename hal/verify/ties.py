"""A backend may break ties differently from eager. This searches for tie-breaks with which eager gives its results."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from hal.verify.choices import Choices, Origins
from hal.verify.tolerance import Difference, numbers

Eager = Callable[[], Sequence[Tensor]]
Compare = Callable[[Tensor, Tensor], Difference]

_FEW_TRIALS, _USUAL_TRIALS = 16, 64
_BUDGET = 2**30
"""The elements that all trials together may compute. `_FEW_TRIALS` run regardless."""


class Settlement(NamedTuple):
    """The results to compare in place of a backend's and eager's own."""

    actual: Sequence[Tensor]
    """The backend's results, with eager's values in the place of the `excused` ones."""
    expected: Sequence[Tensor]
    choices: Callable[[], Choices]
    """Makes a mode in which eager breaks ties in the same way again."""
    excused: int = 0
    """How many values differ, but depend on tie-breaks that the backend's results do not show."""


def settle(eager: Eager, actual: Sequence[Tensor], compare: Compare) -> Settlement | None:
    """After a mismatch: eager's results with the valid tie-breaks nearest the backend's. None if nothing is tied.

    It adopts the tie-breaks that show in the results, and varies the rest until the trials explain every difference.
    """
    origins = Origins()
    first = Choices(0, {}, origins)
    results = _run(eager, first, actual)
    if results is None or first.equals == 1:
        return None
    if not any(compare(got, want).wrong for got, want in zip(actual, results)):
        return Settlement(actual, results, partial(Choices, 0, {}))

    hints = origins.hints(results, actual)
    adopted = Choices(0, hints)
    expected = _run(eager, adopted, actual)
    if expected is None:
        return None
    wrong = unexplained = _differences(actual, expected, compare)
    spreads = list(map(_Spread, expected))
    trials = min(max(2 * adopted.equals, _USUAL_TRIALS), max(_BUDGET // adopted.cost, _FEW_TRIALS))
    for trial in range(1, trials if adopted.equals > 1 else 1):
        if not any(mask.any() for mask in unexplained):
            break
        results = _run(eager, Choices(trial, hints), actual)
        if results is None:
            continue
        if not any(compare(got, want).wrong for got, want in zip(actual, results)):
            return Settlement(actual, results, partial(Choices, trial, hints))
        for spread, result, varies in zip(spreads, results, _differences(results, expected, compare)):
            spread.add(result, varies)
        # A value that this trial gets right varies too, even if by less than the tolerance.
        missed = zip(unexplained, _differences(actual, results, compare), spreads, actual)
        unexplained = [mask & misses & ~spread.explains(got) for mask, misses, spread, got in missed]
    excused = [was & ~still for was, still in zip(wrong, unexplained)]
    held = [
        torch.where(mask, want.cpu(), got.cpu()) if mask.any() else got
        for mask, got, want in zip(excused, actual, expected)
    ]
    return Settlement(held, expected, partial(Choices, 0, hints), sum(int(mask.sum()) for mask in excused))


class _Spread:
    """For each element of one result, the range of the finite values that the trials have given."""

    def __init__(self, first: Tensor) -> None:
        self._low = self._high = _finite(first)
        self._varied = torch.tensor(False)

    def add(self, result: Tensor, varies: Tensor) -> None:
        values = _finite(result)
        self._low, self._high = self._low.fmin(values), self._high.fmax(values)
        self._varied = self._varied | varies

    def explains(self, got: Tensor) -> Tensor:
        """The elements that other tie-breaks may have given. Few were tried, so each range grows by the widest."""
        if not self._varied.any():
            return self._varied
        values, margin = _finite(got), (self._high - self._low).nan_to_num().max()
        near = (self._low - margin <= values) & (values <= self._high + margin)
        return self._varied & (near.all(-1) if got.is_complex() else near)


def _finite(tensor: Tensor) -> Tensor:
    return numbers(tensor).double().nan_to_num(torch.nan, torch.nan, torch.nan)


def _run(eager: Eager, choices: Choices, like: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """Eager's results; or None if the model fails with these tie-breaks, or gives other shapes or dtypes."""
    with contextlib.suppress(Exception):
        with choices:
            results = eager()
        if [(each.shape, each.dtype) for each in results] == [(each.shape, each.dtype) for each in like]:
            return results
    return None


def _differences(first: Sequence[Tensor], second: Sequence[Tensor], compare: Compare) -> list[Tensor]:
    masks = [compare(a, b).outside for a, b in zip(first, second)]
    return [mask.any(-1) if tensor.is_complex() else mask for mask, tensor in zip(masks, first)]
