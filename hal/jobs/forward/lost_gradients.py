"""Noticing that a caller needs gradients from a model that was compiled for inference, so none go missing silently.

A model in eval mode is taken to be frozen, as a feature extractor is, until an optimizer shows otherwise.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Iterable

import torch
from torch import Tensor, nn

from hal._torch.patches import register_hooks
from hal.errors import ConfigError

set_to_eval: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The models whose compiled form was told `eval()`, which leaves the model's own mode alone."""
_called: set[weakref.ref[nn.Module]] = set()
"""The models that were called compiled, with gradients on, since an optimizer last stepped their parameters."""
note_call_with_gradients_on = _called.add


def gradient_sources(model: nn.Module, tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that may need a gradient from a call: the `tensors` that require one, and trainable parameters."""
    if not torch.is_grad_enabled():
        return []
    tracked = [tensor for tensor in tensors if tensor.requires_grad]
    if not tracked and (not model.training or model in set_to_eval):
        return []
    return [*tracked, *(parameter for parameter in model.parameters() if parameter.requires_grad)]


def no_gradient_error(message: str) -> ConfigError:
    """The error for missing gradients, with both remedies as its help."""
    help = (
        "to train it, compile it with gradients=True; to keep it frozen, call it under torch.no_grad(),"
        " or call requires_grad_(False) on it and detach its inputs"
    )
    return ConfigError(message, code="no-gradient", help=help, stage="run")


def _check_step(is_after_step: bool, optimizer: Any, args: Any, kwargs: Any) -> None:
    """Raise if the optimizer holds parameters of a model in `_called`, and none of them has a gradient."""
    if not _called or is_after_step != any(map(callable, [*args[1:], *kwargs.values()])):
        return  # A step with a closure has its gradients only afterwards. Any other is checked before it runs.
    stepped = {id(each): each for group in optimizer.param_groups for each in group["params"]}
    is_from_torch = type(optimizer).__module__.startswith("torch.optim")  # Other optimizers may need no gradients.
    if not (is_from_torch or any(each.grad is not None for each in stepped.values())):
        return
    for reference in list(_called):
        model = reference()
        own = [] if model is None else [p for p in model.parameters() if p.requires_grad and id(p) in stepped]
        if own or model is None:
            _called.discard(reference)
        if own and not any(each.grad is not None and each.grad.to_dense().any() for each in own):
            raise no_gradient_error(
                f"the optimizer holds the parameters of a {type(model).__name__} that was compiled for inference,"
                " and so got no gradients"
            )


_HOOKS = partial(_check_step, False), partial(_check_step, True)
OWN_STEP_HOOKS = set(_HOOKS)
register_hooks("optimizer steps", *_HOOKS)
