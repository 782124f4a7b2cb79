"""What verification found, as it goes into a report."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Verdict:
    """`reason` says which values could not be compared. `verified` is None if none could."""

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
