"""Verification: structure, shape, dtype, then values, on the examples and on a second input."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Callable, Sequence

import torch
from torch import Tensor

from hal.errors import HalError, PluginError, VerificationError, summarize
from hal.model.calls import spec_of
from hal.verify.second_input import second_input
from hal.verify.tolerance import (
    TOLERANCES,
    Difference,
    coarsest,
    compare,
    is_rounding,
    numbers,
    scale_of,
)

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_RUINED = 0.1
_REMEDY = "try another route or backend; if a difference of this size is acceptable, set rtol and atol"


@dataclass
class Verdict:
    """What verification found. `verified` is None, with a `reason`, where values could not be compared."""

    verified: bool | None = None
    reason: str | None = None
    max_abs_error: float | None = None
    max_scaled_error: float | None = None
    """The largest error, as a share of its output's scale."""
    second_input: str | None = None


@dataclass
class Verifier:
    """Eager's side of the comparison, which all of a backend's routes are held against."""

    eager: Callable[[Sequence[Tensor], torch.dtype | None], Sequence[Tensor]]
    """Runs eager PyTorch: as the model is, or wholly in the given precision."""
    examples: Sequence[Tensor]
    expected: Sequence[Tensor]
    input_names: Sequence[str]
    output_names: Sequence[str]
    working: torch.dtype
    """The coarsest type of the weights and inputs, or the config's precision if that is coarser."""
    lowered: bool
    """Whether the config's precision is coarser than the model's."""
    rtol: float | None
    atol: float | None
    random: bool

    def verify(self, run: Run) -> Verdict:
        """Raise `VerificationError` unless `run` agrees with eager."""
        first = self._run(run, self.examples)
        if self.random:
            self._check_kinds(first, self.expected, "the examples")
            return Verdict(reason="the model is random in eval mode, so only shapes and dtypes were compared")
        differences = self._judge(first, self.expected, self.examples, "the examples")
        varied = second_input(self.examples, self.input_names)
        try:
            expected = self.eager(varied, None)
        except Exception as error:
            second = f"skipped, as eager PyTorch rejects it ({summarize(error)})"
        else:
            kept = [result.clone() for result in first]
            try:
                actual = self._run(run, varied)
            except PluginError:
                raise
            except HalError as error:
                message = f"the compiled model fails on a second input that eager accepts: {error.message}"
                raise VerificationError(message, help="try another route or backend") from error
            if not all(map(_identical, first, kept)):
                raise _breach("a later call overwrote an earlier result")
            differences += self._judge(actual, expected, varied, "a second input")
            second = "checked"
        return _passed(differences, second)

    def verify_once(self, run: Run) -> Verdict:
        """As `verify`, on the examples alone: a training step changes the model that a second would meet."""
        differences = self._judge(self._run(run, self.examples), self.expected, self.examples, "the examples")
        return _passed(differences, "not used in training")

    def agree(self, actual: Sequence[Tensor], expected: Sequence[Tensor], where: str) -> None:
        """Raise unless two of eager's own results are alike."""
        self._check_kinds(actual, expected, where)
        for name, got, want in zip(self.output_names, actual, expected):
            rtol = TOLERANCES[coarsest([self.working, want.dtype])] if self.rtol is None else self.rtol
            difference = compare(got, want, rtol, self.atol)
            if difference.wrong:
                raise self._mismatch(name, where, got, want, difference, rtol)

    def _run(self, run: Run, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        copies = [tensor.clone() for tensor in inputs]
        results = run(copies)
        if not all(map(_identical, copies, inputs)):
            raise _breach("the executable wrote to its inputs")
        return results

    def _check_kinds(self, actual: Sequence[Tensor], expected: Sequence[Tensor], where: str) -> None:
        for name, got, want in zip(self.output_names, actual, expected):
            if got.shape != want.shape or got.dtype != want.dtype:
                aspect = "shape" if got.shape != want.shape else "dtype"
                raise VerificationError(
                    f"{name} has the wrong {aspect} on {where}: {spec_of(got)}, but eager gives {spec_of(want)}",
                    help="try another route or backend",
                )

    def _judge(
        self, actual: Sequence[Tensor], expected: Sequence[Tensor], inputs: Sequence[Tensor], where: str
    ) -> list[Difference]:
        self._check_kinds(actual, expected, where)
        overridden = self.rtol is not None or self.atol is not None
        rounding: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None
        differences = []
        for index, (got, want) in enumerate(zip(actual, expected)):
            working = coarsest([self.working, want.dtype])
            rtol = TOLERANCES[working] if self.rtol is None else self.rtol
            difference = compare(got, want, rtol, self.atol)
            if difference.wrong and not overridden:
                rounding = rounding or self._eager_rounding(inputs, expected)
                coarse, precise = rounding[0][index], rounding[1][index]
                excusable = not (self.lowered and _is_ruined(coarse, precise))
                if excusable and is_rounding(got, coarse, precise, working, inputs):
                    differences.append(difference)
                    continue
            if difference.wrong:
                raise self._mismatch(self.output_names[index], where, got, want, difference, rtol)
            differences.append(difference)
        return differences

    def _eager_rounding(
        self, inputs: Sequence[Tensor], expected: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Eager's results at the working precision, and at a finer one. Not every model runs at both."""
        with contextlib.suppress(Exception):
            if self.lowered:
                return self.eager(inputs, self.working), expected
            coarse = TOLERANCES[self.working] > TOLERANCES[torch.float32]
            return expected, self.eager(inputs, torch.float32 if coarse else torch.float64)
        return expected, expected

    def _mismatch(
        self, name: str, where: str, got: Tensor, want: Tensor, difference: Difference, rtol: float
    ) -> VerificationError:
        at, values = difference.worst, numbers(got)
        notes = [f"at {list(at)} it is {values[at].item():.7g}, and eager gives {numbers(want)[at].item():.7g}"]
        remedy = "try another route or backend"
        if values.is_floating_point():
            atol = rtol * difference.scale if self.atol is None else self.atol
            notes.append(f"a typical value is {difference.scale:.3g}; the tolerance is rtol={rtol:g}, atol={atol:.3g}")
            remedy = _REMEDY
        if self.lowered:
            overflow = values.isfinite().sum() < numbers(want).isfinite().sum()
            cause = "overflows" if overflow else "may lose too much"
            remedy = f"the model {cause} in {str(self.working).replace('torch.', '')}: use a wider precision"
        return VerificationError(
            f"{name} differs from eager PyTorch on {where}: {difference.wrong:,} of {values.numel():,} values,"
            f" by up to {difference.largest:.3g}",
            notes=notes,
            help=remedy,
        )


def _passed(differences: list[Difference], second: str) -> Verdict:
    return Verdict(
        verified=True,
        max_abs_error=max((d.largest for d in differences), default=0.0),
        max_scaled_error=max((d.largest / d.scale for d in differences if d.scale), default=0.0),
        second_input=second,
    )


def _is_ruined(coarse: Tensor, precise: Tensor) -> bool:
    """Whether eager itself, at a lowered precision, is too far off to excuse anything."""
    coarse, precise = numbers(coarse), numbers(precise)
    if not precise.is_floating_point() or coarse.shape != precise.shape:
        return False
    usable = precise.abs() < 1e4 * (scale_of(precise) or 1)
    return not (coarse - precise)[usable].norm() <= _RUINED * precise[usable].norm()


def _identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or not compare(first, second, 0.0, 0.0).wrong


def _breach(problem: str) -> PluginError:
    return PluginError(problem, help="report this to the backend's authors")
