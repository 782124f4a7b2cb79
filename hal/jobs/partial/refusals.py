"""Which errors `fallback=True` may answer by running code in PyTorch."""

from __future__ import annotations

from hal.errors import CompileError, ExecutionError, HalError, InputError, ModelLoadError, VerificationError, summarize

_LIMITS_FROM_CONFIG = ("signature", "bucket-size", "batch-size", "compile-timeout")


def as_refusal(error: Exception) -> HalError | None:
    """The error, if it says that hal or the backend cannot take a model or a call.

    None for an error that the caller must see, such as a bad config or a wrong answer.
    """
    if isinstance(error, (Warning, MemoryError)) or isinstance(error.__cause__, VerificationError):
        return None
    if not isinstance(error, HalError):
        return CompileError(f"hal cannot read the model or its inputs: {summarize(error)}")
    if isinstance(error, ExecutionError) and error.is_model_assertion:  # The model's own code may catch its `raise`.
        return InputError(error.message, help="give inputs that the model accepts", stage="run")
    refuses = isinstance(error, (CompileError, InputError, ModelLoadError)) and error.code not in _LIMITS_FROM_CONFIG
    return error if refuses else None


def explained(refusal: HalError) -> str:
    """The refusal's message, with the line of the model's source if that is known."""
    return ", ".join([refusal.message, *[note for note in refusal.notes if note.startswith("at ")][:1]])
