"""Entries: ways into a model other than its forward. A call names one by a keyword, and is then like any other."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

from torch import nn

from hal._torch.eager import MODULE_TABLES

ENTRY = "hal_entry"
"""The keyword that names an entry. It comes first, and the call has no positional arguments."""


class Entry(NamedTuple):
    """A function of the model and of keyword arguments."""

    function: Callable[..., Any]
    summarize: Callable[[Mapping[str, Any]], dict[str, str]] | None = None
    """Describes a call's arguments for reports, if a line for each tensor would be too many."""
    has_blank_examples: bool = False
    """Whether its arguments are too large to copy or to save, so that its examples are zeros that take no memory."""


ENTRIES: dict[str, Entry] = {}
"""By name. `hal.compiler.job.define_job` adds to them."""


class _Entered(nn.Module):
    """It has the model's weights under the same names, so all entries share what a backend makes of them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update({table: vars(model)[table] for table in MODULE_TABLES}, inner=model)
        self.training = model.training

    def forward(self, **kwargs: Any) -> Any:
        return ENTRIES[kwargs.pop(ENTRY)].function(self.inner, **kwargs)


def is_saved(model: nn.Module) -> bool:
    """Whether the model is a `SavedModel`, for the modules that `saved.py` itself imports."""
    return hasattr(type(model), "saved_defaults")


def entered(model: nn.Module, entry: str | None) -> nn.Module:
    """A module whose forward takes calls of this entry. A saved model's takes them all."""
    takes_it = entry is None or isinstance(model, _Entered) or is_saved(model)
    return model if takes_it else _Entered(model)


def original_of(module: nn.Module) -> nn.Module:
    """The inverse of `entered`."""
    model: nn.Module = vars(module)["inner"] if isinstance(module, _Entered) else module
    return model
