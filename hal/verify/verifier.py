"""Verification: structure, shape, dtype, then values, on the examples and on further inputs."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal.errors import FAILED_ASSERTION, OR_FALL_BACK, CompileError, HalError, PluginError, VerificationError, summarize
from hal.model.tensors import agree, name_of_dtype, spec_of
from hal.verify.samples import DRAWS, Draw, Flushing, Sampler
from hal.verify.ties import settle
from hal.verify.tolerance import (
    TOLERANCES,
    Difference,
    RoundedActivations,
    coarsest,
    compare,
    is_ordinary,
    is_rounding,
    numbers,
)

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]

HIDDEN_STATE = "the model keeps state outside itself, so only shapes and dtypes were compared"

_REDRAWS = 3
_MAX_SEPARATE_INPUTS = 8
_NOTABLE = 1e-2
_RUINED = 0.1
_TIED = "hang on choices among equals that the results do not show"
_REMEDY = "try another route or backend; if a difference of this size is acceptable, set rtol and atol"


@dataclass
class Verdict:
    """What verification found. `reason` says which values could not be compared; `verified` is None if that is all."""

    verified: bool | None = None
    reason: str | None = None
    max_abs_error: float | None = None
    max_scaled_error: float | None = None
    """The largest error, as a share of its output's scale."""
    second_input: str | None = None
    eager_error: float | None = None
    ties: bool = False
    gradient_error: float | None = None
    update_error: float | None = None

    @classmethod
    def switched_off(cls) -> Verdict:
        """For `verify=False`."""
        return cls(reason="verification was switched off")


@dataclass
class Verifier:
    """Eager's side of the comparison, which all of a backend's routes are held against."""

    eager: Callable[[Sequence[Tensor], torch.dtype | None], Sequence[Tensor]]
    """Runs eager PyTorch: as the model is, or wholly in the given precision."""
    sampler: Sampler
    expected: Sequence[Tensor]
    output_names: Sequence[str]
    computed: torch.dtype
    """The coarsest type that eager computes anything in."""
    precision: torch.dtype | None
    rtol: float | None
    atol: float | None
    random: bool
    quantized: bool = False
    refusal: str = ""
    """Why eager last rejected a further input."""
    reshaping: tuple[Sequence[Tensor], HalError] | None = None
    """A further input on which eager's result has another structure, or other Python values; and the error for it."""
    excused: int = 0
    """How many values were not compared, since they hang on ties."""
    ties: bool = False
    """Whether eager had to make other choices among equals than its own."""

    @property
    def coarsest(self) -> torch.dtype:
        """The coarsest type that the compiled model may compute in."""
        return coarsest([self.computed, self.precision or self.computed])

    def verify(self, run: Run) -> Verdict:
        """Raise `VerificationError` unless `run` agrees with eager."""
        examples = self.sampler.examples
        first = self._run(run, examples)
        self._check_kinds(first, self.expected, "the examples")
        kept = [result.clone() for result in first]
        if self.random:
            return Verdict(reason="the model is random in eval mode, so only shapes and dtypes were compared")
        if self.drifts() or (self.differ(first, self.expected) and self.drifts()):  # Twice, as state may go in a cycle.
            if self.differ(self._run(run, examples), kept):  # The backend runs the model's Python, and so follows it.
                return Verdict(reason=HIDDEN_STATE)
            raise CompileError(
                "the model gives another answer each time, so it keeps state that hal cannot see, as in an iterator",
                code="python-state",
                help=f"pass what changes as a tensor; {OR_FALL_BACK}",
            )
        verdict = self.verify_results(first)
        on_examples = self.excused
        unchanged = every = [index for index, tensor in enumerate(examples) if tensor.numel()]
        for draw in DRAWS if every else ():
            try:
                inputs = self._try(run, draw, 0)
            except VerificationError:
                # Rounding may by chance tip one comparison, as in an argmax. A fault shows again.
                for seed in range(1, 1 + _REDRAWS):
                    inputs = self._try(run, draw, seed)
            if not agree(first, kept, 0.0):
                raise _breach("a later call overwrote an earlier result")
            unchanged = [index for index in unchanged if agree([inputs[index]], [examples[index]], 0.0)]
        if self.reshaping:
            self._expect_refusal(run, *self.reshaping)
        why = f": eager PyTorch rejects other values ({self.refusal})" if self.refusal else ""
        names = ", ".join(self.sampler.names[index] for index in unchanged) or "a call without tensors"
        verdict.second_input = f"{'skipped' if unchanged == every else 'partial'}, as {names:.200} did not vary{why}"
        if every and not unchanged:
            further = self.excused - on_examples
            verdict.second_input = f"partial, as {further:,} values {_TIED}" if further else "checked"
        return verdict

    def verify_once(self, run: Run) -> Verdict:
        """As `verify`, on the examples alone: a training step changes the model that a second would meet."""
        return replace(self.verify_results(self._run(run, self.sampler.examples)), second_input="not used in training")

    def verify_new_values(self, run: Run, where: str) -> bool:
        """Raise `VerificationError` unless `run` agrees with eager on one further input. False if there is none."""
        try:
            return self._try(run, DRAWS[0], 0, where=where) is not self.sampler.examples
        except VerificationError:  # As in `verify`.
            for seed in range(1, 1 + _REDRAWS):
                self._try(run, DRAWS[0], seed, where=where)
            return True

    def results_of(self, run: Run) -> Sequence[Tensor]:
        """On the examples."""
        return self._run(run, self.sampler.examples)

    def is_near(self, actual: Sequence[Tensor], expected: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
        """Whether `judge` passes them."""
        with contextlib.suppress(VerificationError):
            return self.judge(actual, expected, inputs, "") is not None
        return False

    def verify_results(self, actual: Sequence[Tensor]) -> Verdict:
        """Raise `VerificationError` unless these are eager's results for the examples."""
        self.excused, self.ties = 0, False
        examples = self.sampler.examples
        differences = self._judge_with_ties(actual, self.expected, examples, "the examples")
        if not self.ties and any(each.wrong and each.largest > each.scale for each in differences):
            # Rounding tips choices too, and so has excused this. If ties explain all of it, they are the cause.
            settled = settle(lambda: self.eager(examples, None), actual, self._compare)
            nearer = list(map(self._compare, actual, settled.expected)) if settled else differences
            if not any(each.wrong for each in nearer):
                differences, self.ties = nearer, True
        verdict = replace(self._passed(differences), ties=self.ties)
        if self.excused:
            total = sum(result.numel() for result in actual)
            verdict.reason = f"{self.excused:,} of {total:,} values were not compared, as they {_TIED}"
            verdict.verified = self.excused < total or None
        return verdict

    def drifts(self) -> bool:
        """Whether eager gives another answer to the examples each time. That would pass for rounding."""
        return self.differ(self.eager(self.sampler.examples, None), self.expected)

    def differ(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
        """Whether two calls' results are further apart than the model's own precision allows."""
        return any(_differ(a, b, TOLERANCES[coarsest([self.computed, b.dtype])]) for a, b in zip(first, second))

    def sample(self, draw: Draw, seed: int) -> tuple[Sequence[Tensor], Sequence[Tensor]] | None:
        """Inputs with as many of their tensors drawn anew as eager accepts, and its results."""
        drawn = self.sampler.draw(draw, seed)
        found = self._accepted(drawn)
        if found is None:
            found = self._accepted(self.sampler.nearby(seed + DRAWS.index(draw) * (1 + _REDRAWS)))
            for index in range(min(len(drawn), _MAX_SEPARATE_INPUTS) * (len(drawn) > 1)):
                base = found[0] if found else self.sampler.examples
                found = self._accepted([*base[:index], drawn[index], *base[index + 1 :]]) or found
        return found

    def judge(
        self, actual: Sequence[Tensor], expected: Sequence[Tensor], inputs: Sequence[Tensor], where: str
    ) -> list[Difference]:
        """Raise unless each result is within its tolerance, or as near to a more precise run as eager is."""
        self._check_kinds(actual, expected, where)
        rounding: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None
        differences = []
        for index, (got, want) in enumerate(zip(actual, expected)):
            working, difference = self._working(want), self._compare(got, want)
            differences.append(difference)
            if difference.wrong and not self._overridden:
                rounding = rounding or self.eager_rounding(inputs, expected)
                coarse, precise = rounding[0][index], rounding[1][index]
                # A coarser type somewhere in the model loosens only the results that its rounding reaches.
                if coarse is precise or _differ(coarse, precise, TOLERANCES[working] / 100):
                    working = coarsest([working, self.coarsest])
                difference = compare(got, want, self._rtol(working), None)
                excusable = not (self._lowered and _is_ruined(coarse, precise))
                if excusable and is_rounding(got, coarse, precise, working, inputs):
                    continue
            if difference.wrong:
                raise self._mismatch(self.output_names[index], where, got, want, difference, self._rtol(working))
        return differences

    def _judge_with_ties(
        self, actual: Sequence[Tensor], expected: Sequence[Tensor], inputs: Sequence[Tensor], where: str
    ) -> list[Difference]:
        """Raise unless the results are eager's, with its own choices among equals or with any other valid ones."""
        try:
            return self.judge(actual, expected, inputs, where)
        except VerificationError:
            settled = settle(lambda: self.eager(inputs, None), actual, self._compare)
            if settled is None:
                raise
        differences = self._under(settled.choices).judge(settled.actual, settled.expected, inputs, where)
        self.excused, self.ties = self.excused + settled.excused, True
        return differences

    def _compare(self, got: Tensor, want: Tensor) -> Difference:
        return compare(got, want, self._rtol(self._working(want)), self.atol)

    def _rtol(self, working: torch.dtype) -> float:
        return TOLERANCES[working] if self.rtol is None else self.rtol

    def _working(self, want: Tensor) -> torch.dtype:
        return coarsest([want.dtype, *([self.coarsest] if self._overridden or self._lowered else [])])

    def _under(self, mode: Callable[[], Any]) -> Verifier:
        """One whose eager runs are each inside a new `mode`."""

        def eager(inputs: Sequence[Tensor], precision: torch.dtype | None) -> Sequence[Tensor]:
            with mode():
                return self.eager(inputs, precision)

        return replace(self, eager=eager)

    @property
    def _overridden(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def _lowered(self) -> bool:
        """Whether the config asks for a 16-bit precision that is not the model's own."""
        return self.coarsest != self.computed

    def _try(self, run: Run, draw: Draw, seed: int, nearby: bool = False, where: str = "") -> Sequence[Tensor]:
        """Compare on one further input, and return it; or return the examples, if there is none to be had."""
        found = self._accepted(self.sampler.nearby(seed)) if nearby else self.sample(draw, seed)
        if found is None:
            return self.sampler.examples
        inputs, expected = found
        where = where or f"a second input ({draw.name})"
        try:
            actual = self._run(run, inputs)
        except HalError as error:
            if isinstance(error, PluginError) or error.code == "data-dependent":
                raise
            message = f"the compiled model fails on {where} that eager accepts: {error.message}"
            raise VerificationError(message, help="try another route or backend") from error
        try:
            self._judge_with_ties(actual, expected, inputs, where)
        except VerificationError:
            slight = draw.scale > 1 and not any(_differ(a, b, _NOTABLE) for a, b in zip(actual, expected))
            if not (slight or self._is_unsteady(inputs, actual, expected)):
                raise
            return self.sampler.examples if nearby else self._try(run, draw, seed, True, where)
        return inputs

    def _is_unsteady(self, inputs: Sequence[Tensor], actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        """Whether drawn values have taken the model to where eager's own answer hangs on rounding."""
        flushing = self._under(Flushing)
        flushed = flushing.eager(inputs, None)
        pairs = [*zip(flushed, expected), *zip(*reversed(self.eager_rounding(inputs, expected)))]
        if any(_differ(a, b, TOLERANCES[coarsest([self.coarsest, a.dtype])]) for a, b in pairs):
            return True
        with contextlib.suppress(VerificationError):  # Flushing makes ties of its own.
            flushing._judge_with_ties(actual, flushed, inputs, "")
            return True
        return False

    def _accepted(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]] | None:
        try:
            results = self.eager(inputs, None)
            for name, result, example in zip(self.output_names, results, self.expected):
                if any(
                    test(numbers(result)).any() > test(numbers(example)).any() for test in (torch.isnan, torch.isinf)
                ):
                    raise FloatingPointError(f"{name} is no longer finite")
        except Exception as error:
            if isinstance(error, HalError) and error.code == "data-dependent":
                self.reshaping = inputs, error
            self.refusal = summarize(error)
            return None
        return inputs, results

    def _expect_refusal(self, run: Run, inputs: Sequence[Tensor], error: HalError) -> None:
        """No one program has results of two structures. One that runs the model's Python says so, and is not wrong."""
        try:
            self._run(run, inputs)
        except HalError as own:
            if own.message == error.message:
                return
        raise error

    def _passed(self, differences: list[Difference]) -> Verdict:
        """The errors are those on the examples."""
        scaled = max((d.largest / d.scale for d in differences if d.scale), default=0.0)
        verdict = Verdict(True, None, max((d.largest for d in differences), default=0.0), scaled)
        if scaled > _NOTABLE and TOLERANCES[self.computed] > TOLERANCES[torch.float32] and not self._lowered:
            pairs = zip(*self.eager_rounding(self.sampler.examples, self.expected))
            verdict.eager_error = max(compare(a, b, 0, 0).largest for a, b in pairs if a.shape == b.shape) or None
        return verdict

    def _run(self, run: Run, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """On inputs that eager accepts."""
        copies = [tensor.clone() for tensor in inputs]
        try:
            results = run(copies)
        except HalError as error:
            if FAILED_ASSERTION not in error.message:
                raise
            raise CompileError(
                "the model's Python code depends on the values in a tensor: it seems to catch its own assertion",
                code="data-dependent",
                notes=[f"on inputs that eager accepts, {error.message}"],
                help=f"use torch.where instead of `try`; {OR_FALL_BACK}",
            ) from error
        if not agree(copies, inputs, 0.0):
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

    def eager_rounding(
        self, inputs: Sequence[Tensor], expected: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Eager's results at the working precision, and at a finer one. Not every model runs at both."""
        with contextlib.suppress(Exception):
            if self._lowered:
                return self.eager(inputs, self.coarsest), expected
            if self.quantized and self.computed == torch.float32:
                return self._under(RoundedActivations).eager(inputs, None), expected
            coarse = TOLERANCES[self.computed] > TOLERANCES[torch.float32]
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
        if self._lowered:
            overflow = values.isfinite().sum() < numbers(want).isfinite().sum()
            cause = "overflows" if overflow else "may lose too much"
            remedy = f"the model {cause} in {name_of_dtype(self.coarsest)}: use a wider precision"
        return VerificationError(
            f"{name} differs from eager PyTorch on {where}: {difference.wrong:,} of {values.numel():,} values,"
            f" by up to {difference.largest:.3g}",
            notes=notes,
            help=remedy,
        )


def _differ(first: Tensor, second: Tensor, rtol: float) -> bool:
    return first.shape != second.shape or bool(compare(first, second, rtol, None).wrong)


def _is_ruined(coarse: Tensor, precise: Tensor) -> bool:
    """Whether eager itself, at a lowered precision, is too far off to excuse anything."""
    coarse, precise = numbers(coarse), numbers(precise)
    if not precise.is_floating_point() or coarse.shape != precise.shape:
        return False
    usable = is_ordinary(precise)
    return not (coarse - precise)[usable].norm() <= _RUINED * precise[usable].norm()


def _breach(problem: str) -> PluginError:
    return PluginError(problem, help="report this to the backend's authors")
