"""Running a job's trials, with one rule for trying again; and the verdict on them, which goes into a report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Iterable, NamedTuple, TypeVar

from hal.errors import CompileError, PluginError, VerificationError

T = TypeVar("T")

RETRIES = 3


@dataclass
class Verdict:
    """`reason` says which values could not be compared. `verified` is None if none could. See `Report`."""

    verified: bool | None = None
    reason: str | None = None
    max_abs_error: float | None = None
    max_scaled_error: float | None = None
    second_input: str | None = None
    eager_error: float | None = None
    ties: bool = False
    gradient_error: float | None = None
    update_error: float | None = None
    other_sizes: list[str] = field(default_factory=list)

    @classmethod
    def switched_off(cls) -> Verdict:
        """For `verify=False`."""
        return cls(reason="verification was switched off")

    def merged(self, later: Verdict) -> Verdict:
        """With what a later trial found: the larger of two errors, and the earlier of two texts."""
        merged = Verdict(other_sizes=self.other_sizes + later.other_sizes)
        for name in vars(self).keys() - {"other_sizes"}:
            found = [value for value in (getattr(self, name), getattr(later, name)) if value is not None]
            if found:
                setattr(merged, name, found[0] if isinstance(found[0], str) else max(found))
        return merged


class Trial(NamedTuple):
    """One comparison of a compiled program with eager PyTorch."""

    compare: Callable[[int], Verdict]
    """From a seed: draws inputs, runs both sides, and raises `VerificationError` unless they agree."""
    is_seeded: bool = True
    """False if every seed gives the same inputs, so that trying again would show nothing."""
    needs_verified: bool = False
    """Whether to skip it if the earlier trials could compare no values."""
    diagnose: Callable[[], object] | None = None
    """Called after a failure. It may raise an error that explains the failure better."""


def run_trials(trials: Iterable[Trial]) -> Verdict:
    """What the trials found together; or raise, at the first that fails."""
    verdict = Verdict()
    for trial in trials:
        if trial.needs_verified and not verdict.verified:
            continue
        try:
            verdict = verdict.merged(with_retries(trial.compare) if trial.is_seeded else trial.compare(0))
        except VerificationError:
            if trial.diagnose is not None:
                trial.diagnose()
            raise
    return verdict


def with_retries(compare: Callable[[int], T]) -> T:
    """Compare with seed 0. A mismatch there is forgiven only if several further seeds all pass.

    Rounding may by chance tip one choice, such as an argmax or the side of a ReLU's kink. A real fault shows again.
    """
    try:
        return compare(0)
    except VerificationError as error:
        mismatch = error
    try:
        return [compare(seed) for seed in range(1, 1 + RETRIES)][-1]
    except (CompileError, PluginError):
        raise
    except Exception:  # Another mismatch, or eager rejects the further inputs.
        pass
    raise mismatch
