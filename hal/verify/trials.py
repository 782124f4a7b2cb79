"""Running a job's trials, with one rule for trying again."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple, TypeVar

from hal.errors import CompileError, PluginError, VerificationError
from hal.verify.verdict import Verdict

T = TypeVar("T")

RETRIES = 3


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
