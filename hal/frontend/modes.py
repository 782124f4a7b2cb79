"""The mode, training or eval, in which each module is compiled for inference."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from torch import nn


def trained_by_hand(model: nn.Module) -> set[int]:
    """The ids of the modules that are in training mode inside a module in eval mode, as for Monte Carlo dropout.

    They keep their mode. Any other module is in training mode only because nobody has called `eval()`.
    """
    outermost = [module for module in model.modules() if _is_in_eval(module)]
    inside = {id(child): child for module in outermost for child in module.children() if not _is_in_eval(child)}
    return {id(module) for child in inside.values() for module in child.modules() if not _is_in_eval(module)}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """For one call, put the model in eval mode, apart from the modules that are `trained_by_hand`."""
    switched = [module for module in model.modules() if not _is_in_eval(module)]
    by_hand = trained_by_hand(model) if switched else ()
    switched = [module for module in switched if id(module) not in by_hand]
    try:
        for module in switched:
            module.training = False
        yield
    finally:
        for module in switched:
            module.training = True


def _is_in_eval(module: nn.Module) -> bool:
    return not getattr(module, "training", False)  # A frozen TorchScript module has no mode.
