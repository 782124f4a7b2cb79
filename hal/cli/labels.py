"""Labels for a model's own example inputs, so that it has a loss to train on."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from hal.frontend.calls import Binder
from hal.frontend.examples import example_arguments

_SPANS = ("start_positions", "end_positions")
_SENTENCES = ("next_sentence_label", "sentence_order_label")
_LETTERS = 4


def with_labels(model: nn.Module, inputs: Any) -> Any:
    """The inputs by name, with labels that fit the predictions; unchanged if the model takes none or has them."""
    args, kwargs = example_arguments(inputs, model, 1)
    given, parameters = Binder(model).named(args, kwargs), inspect.signature(model.forward).parameters
    wanted = [name for name in ("labels", *_SPANS, *_SENTENCES) if name in parameters]
    if not wanted or any(name in given for name in wanted):
        return inputs
    with torch.no_grad():
        result = model(**given)
    logits: Tensor = next(each for each in _values(result) if isinstance(each, Tensor) and each.dim())
    labels = {name: torch.ones(len(logits), dtype=torch.long) for name in wanted}
    return {**given, **labels, **({"labels": _labels_for(model, logits)} if "labels" in wanted else {})}


def _values(result: Any) -> list[Any]:
    return [*result.values()] if isinstance(result, dict) else [*result] if isinstance(result, tuple) else [result]


def _labels_for(model: nn.Module, logits: Tensor) -> Tensor:
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    if logits.shape[-1] == 1 or problem in ("regression", "multi_label_classification"):
        return torch.ones_like(logits)
    if type(model).__name__.endswith("ForCTC"):  # A text is shorter than its sound, and has no blank, which is 0.
        return (
            torch.arange(min(_LETTERS, logits.shape[1])).remainder(logits.shape[-1] - 1).add(1).repeat(len(logits), 1)
        )
    classes = 1 if logits.dim() == 4 else logits.dim() - 1  # An image has them as its channels.
    shape = [size for dim, size in enumerate(logits.shape) if dim != classes]
    return torch.randint(logits.shape[classes], shape, generator=torch.Generator().manual_seed(0))
