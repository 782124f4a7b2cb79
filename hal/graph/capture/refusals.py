"""Saying why a model cannot be traced."""

from __future__ import annotations

import re
from contextlib import contextmanager
from typing import Iterator, Sequence

from torch import nn

from hal.errors import OR_FALL_BACK, OR_WITHOUT_EXPORT, CompileError, HalError, summarize
from hal.frontend.frames import source_of

OWN_GENERATOR = "it draws from a torch.Generator of its own", "draw without generator=..."
"""A cause, and its remedy."""
_NO_BRANCHES = "use torch.where or torch.cond instead of branching, and keep values in tensors"
# By a function that the model called: the cause, and the change that lets it export.
_CAUSES = {
    "_pack_padded_sequence": ("it packs sequences, whose sizes depend on values", "pad and mask instead"),
    "grad": ("it takes gradients inside forward", "write the derivative out"),
    "backward": ("it takes gradients inside forward", "write the derivative out"),
    "numpy": ("it passes a tensor to NumPy", "use torch's operators instead"),
    "__array__": ("it passes a tensor to NumPy", "use torch's operators instead"),
}


@contextmanager
def explaining_failures(module: nn.Module, called: set[str]) -> Iterator[None]:
    """Turn what the tracer raises into a refusal. `called` collects the names of the functions that the model calls."""
    try:
        yield
    except HalError:
        raise
    except Exception as error:
        notes = [f"at {place}"] if (place := source_of(error)) else []
        if names := sorted(called.intersection(_CAUSES)):
            refusal = export_refusal(module, *_CAUSES[names[0]], [*notes, f"torch.export says: {summarize(error)}"])
        elif re.search("DataDependent|data.dependent", f"{type(error).__name__} {error}"):  # torch's text, not hal's.
            refusal = export_refusal(module, "its Python code depends on the values in a tensor", _NO_BRANCHES, notes)
            refusal.code = "data-dependent"
        else:
            refusal = export_refusal(module, summarize(error), "keep forward to torch operators on tensors", notes)
        raise refusal from error


def export_refusal(module: nn.Module, cause: str, remedy: str, notes: Sequence[str] = ()) -> CompileError:
    """The error for a model that cannot be exported, for this cause."""
    if any(".quantized" in type(each).__module__ for each in module.modules()):
        cause, remedy = "it has quantized modules, whose packed weights are not tensors", "compile the float model"
    help = f"{remedy}; {OR_WITHOUT_EXPORT}"
    return CompileError(f"the model cannot be exported: {cause}", code="export", notes=notes, help=help)


def unfollowable_write(name: str) -> CompileError:
    """The error for a write that the tracer found, and the eager run did not."""
    return CompileError(
        f"forward writes to a tensor in a way that hal cannot follow: {name}",
        code="python-state",
        help=f"make it a buffer, with register_buffer; {OR_FALL_BACK}",
    )
