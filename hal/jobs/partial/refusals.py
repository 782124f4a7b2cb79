"""Which errors `fallback=True` may answer by running code in PyTorch."""

from __future__ import annotations

from hal.errors import CompileError, ExecutionError, HalError, InputError, ModelLoadError, VerificationError, summarize

_ASKED_FOR = ("signature", "bucket-size", "batch-size", "compile-timeout")
"""Limits that come from the config."""


def as_refusal(error: Exception) -> HalError | None:
    """The error, if hal or the backend cannot take a model or a call. None for a bad config or a wrong answer, say."""
    if isinstance(error, (Warning, MemoryError)) or isinstance(error.__cause__, VerificationError):
        return None
    if not isinstance(error, HalError):
        return CompileError(f"hal cannot read the model or its inputs: {summarize(error)}")
    if isinstance(error, ExecutionError) and error.is_model_assertion:  # The model may catch it.
        return InputError(error.message, help="give inputs that the model accepts", stage="run")
    refuses = isinstance(error, (CompileError, InputError, ModelLoadError)) and error.code not in _ASKED_FOR
    return error if refuses else None


def explained(refusal: HalError) -> str:
    """Its cause, with the model's line if that is known."""
    return ", ".join([refusal.message, *[note for note in refusal.notes if note.startswith("at ")][:1]])
