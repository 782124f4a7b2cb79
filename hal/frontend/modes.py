"""The mode, training or eval, in which each module is compiled for inference."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from torch import nn


def trained_by_hand(model: nn.Module) -> set[int]:
    """The ids of the modules that are in training mode inside a module in eval mode, as for Monte Carlo dropout.

    They keep their mode. Any other module is in training mode only because nobody has called `eval()`.
    """
    outermost = [module for module in model.modules() if not _is_training(module)]
    inside = {id(child): child for module in outermost for child in module.children() if _is_training(child)}
    return {id(module) for child in inside.values() for module in child.modules() if _is_training(module)}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """For one call, put the model in eval mode, apart from the modules that are `trained_by_hand`."""
    training = [module for module in model.modules() if _is_training(module)]
    by_hand = trained_by_hand(model) if training else ()
    training = [module for module in training if id(module) not in by_hand]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _is_training(module: nn.Module) -> bool:
    return bool(getattr(module, "training", False))  # A frozen TorchScript module has no mode.
