"""What a compilation found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hal.errors import HalWarning

_OPERATORS_SHOWN = 8


@dataclass
class Candidate:
    """One way that `backend="auto"` could have compiled. `reason` says why it lost."""

    backend: str
    device: str
    route: str | None = None
    seconds: float | None = None
    """The median time of a call."""
    chosen: bool = False
    reason: str | None = None
    remembered: bool = False
    """Whether this comes from an earlier run."""

    @property
    def name(self) -> str:
        """The backend, the route and the device."""
        return f"{self.backend}{f'/{self.route}' if self.route else ''} on {self.device}"

    def __str__(self) -> str:
        verdict = f"chosen{' in an earlier run' * self.remembered}" if self.chosen else self.reason
        return f"{self.name}: {f'{self.seconds * 1e3:.3g} ms, ' if self.seconds else ''}{verdict}"


@dataclass
class Report:
    """The latest compilation of a compiled model."""

    backend: str
    device: str
    route: str | None = None
    precision: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    verified: bool | None = None
    """True, or None with a `reason`. A model that disagrees with eager is never returned."""
    reason: str | None = None
    """Why values were not compared: all of them, or some that hang on ties."""
    max_abs_error: float | None = None
    max_scaled_error: float | None = None
    second_input: str | None = None
    fallback_ops: list[str] = field(default_factory=list)
    compiled_share: float = 1.0
    """The share of a call's operators that the backend compiled."""
    cache_hit: bool = False
    rejected_routes: dict[str, str] = field(default_factory=dict)
    candidates: list[Candidate] = field(default_factory=list)
    """All that `backend="auto"` considered."""
    warnings: list[HalWarning] = field(default_factory=list)
    times: dict[str, float] = field(default_factory=dict)
    """Seconds by stage."""
    compilations: int = 0
    """How many variants this model has compiled so far."""
    arithmetic_share: float = 1.0
    """The share of a call's arithmetic that the backend compiled, as estimated from the operators' shapes."""
    eager_error: float | None = None
    """How far eager itself is from a run in float32, where 16-bit rounding makes `max_abs_error` large."""
    fallback_reasons: list[str] = field(default_factory=list)
    """For a model that runs in parts: why it is not compiled whole, and then why any part runs in PyTorch."""
    ties: bool = False
    """Whether the errors are from eager with other choices among equals, since the backend's are not eager's own."""
    dynamic: dict[str, str] = field(default_factory=dict)
    """By dimension, such as "input_ids[1]": whether it varies, what limits or fixes it, and how it is compiled."""
    other_sizes: list[str] = field(default_factory=list)
    """Inputs of other sizes than `inputs` on which the same program was verified."""
    quantize: str | None = None
    quantization_error: float | None = None
    """How far the quantized model's results are from the float model's: the error's norm, as a share of theirs."""
    gradient_error: float | None = None
    """How far the worst gradient is from eager's, likewise."""
    update_error: float | None = None
    """How far the worst of a step's changes is from what PyTorch's optimizer makes of the same gradients."""
    optimizer: str | None = None
    """Its class, and whether its update is compiled or else why it runs in PyTorch."""

    def include(self, backward: Report) -> None:
        """Add what the compilation of a companion found: the only kind so far is the backward of a forward."""
        errors = [each for each in (self.gradient_error, backward.gradient_error) if each is not None]
        self.gradient_error = max(errors, default=None)
        self.cache_hit &= backward.cache_hit
        self.fallback_ops = list(dict.fromkeys([*self.fallback_ops, *backward.fallback_ops]))
        self.compiled_share = min(self.compiled_share, backward.compiled_share)
        self.arithmetic_share = min(self.arithmetic_share, backward.arithmetic_share)
        self.rejected_routes.update(
            {f"{name}, for the backward": why for name, why in backward.rejected_routes.items()}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the later fields."""
        vars(self).update({**vars(Report("", "")), **state})

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data."""
        data = {item.name: getattr(self, item.name) for item in fields(self)}
        warnings = [warning.to_dict() for warning in self.warnings]
        return {**data, "warnings": warnings, "candidates": list(map(asdict, self.candidates))}

    def __str__(self) -> str:
        rows = [
            ("backend", self.backend),
            ("device", self.device),
            ("route", self.route),
            *(("rejected", f"{route}: {why}") for route, why in self.rejected_routes.items()),
            *(("candidate", str(candidate)) for candidate in self.candidates),
            ("precision", self.precision),
            ("quantize", self._quantization()),
            ("inputs", ", ".join(f"{name}={spec}" for name, spec in self.inputs.items())),
            *(("dynamic", f"{name}: {text}") for name, text in self.dynamic.items()),
            ("verified", self._verdict()),
            ("gradients", self.gradient_error is not None and f"within {self.gradient_error:.2g} of eager's norm"),
            ("optimizer", self.optimizer),
            ("update", self.update_error is not None and f"within {self.update_error:.2g} of PyTorch's norm"),
            ("second input", self.second_input),
            *(("also at", inputs) for inputs in self.other_sizes),
            ("fallback", self.fallback_ops and self._fallback()),
            *(("because", reason) for reason in self.fallback_reasons),
            ("cache", self.cache_hit and "hit"),
            ("time", self._times()),
        ]
        return "\n".join(f"{label:<13}{text}" for label, text in rows if text)

    def _verdict(self) -> str:
        if not self.verified:
            return f"no: {self.reason}"
        noise = f"; eager itself is within {self.eager_error:.2g} of float32" if self.eager_error else ""
        eager = "the quantized model in eager" if self.quantize else "eager"
        verdict = f"yes: within {self.max_abs_error:.2g} of {eager} ({self.max_scaled_error:.2g} of a typical value)"
        ties = "; ties are broken otherwise than in eager" * self.ties
        return verdict + noise + ties + (f"; but {self.reason}" if self.reason else "")

    def _quantization(self) -> str | None:
        error = self.quantization_error
        return self.quantize if error is None else f"{self.quantize}: {error:.2%} from the float model's results"

    def _fallback(self) -> str:
        arithmetic, operators = (min(int(share * 100), 99) for share in (self.arithmetic_share, self.compiled_share))
        names, more = ", ".join(self.fallback_ops[:_OPERATORS_SHOWN]), len(self.fallback_ops) - _OPERATORS_SHOWN
        names += f" and {more} more" * (more > 0)
        return f"{names} (compiled: {arithmetic}% of the arithmetic, {operators}% of the operators)"

    def _times(self) -> str:
        stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.times.items() if seconds >= 0.05)
        return f"{sum(self.times.values()):.1f} s" + (f" ({stages})" if stages else "") if self.times else ""


def pending_report(backend: str, device: str = "") -> Report:
    """The report of a model that has compiled nothing yet."""
    return Report(backend, device, reason="it compiles at the first call")
