"""What verification found, as it goes into a report."""

from __future__ import annotations

from dataclasses import dataclass, field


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
