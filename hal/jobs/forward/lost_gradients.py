"""Noticing that a caller needs gradients from a model that was compiled for inference, so none go missing silently.

A model in eval mode is taken to be frozen, as a feature extractor is, until an optimizer shows otherwise.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial
from typing import Any, Iterable, NoReturn, Sequence

import torch
from torch import Tensor, nn

from hal._torch.patches import register_hooks
from hal.errors import ConfigError
from hal.frontend.calls import Call
from hal.frontend.flat import invoke
from hal.frontend.isolation import PrivateRng, isolated
from hal.frontend.locking import compile_lock_for
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import in_eval
from hal.frontend.snapshots import run_and_undo
from hal.frontend.source import Source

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


def results_with_gradients(source: Source, call: Call, spec: ResultSpec) -> list[int]:
    """The places of the flat results that require a gradient in eager; if that is not known, of all that may."""
    first_state = len(spec.sources) - len(call.spec.state)
    places = [place for place, leaf in enumerate(spec.picked) if leaf < first_state]

    def run(scratch: nn.Module) -> list[int]:
        with torch.enable_grad(), PrivateRng():
            inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad).clone() for tensor in call.tensors]
            leaves = invoke(scratch, call.spec, call.spec.with_strides(inputs)).leaves
        return [place for place in places if leaves[spec.picked[place]].requires_grad]

    if source.live:
        with suppress(Exception), compile_lock_for(source.model), isolated():  # The model may need no_grad().
            return run_and_undo(in_eval(source.model), run)
    return [place for place in places if spec.dtypes[place].is_floating_point or spec.dtypes[place].is_complex]


def without_backward(results: Sequence[Tensor], places: Sequence[int], sources: Sequence[Tensor]) -> list[Tensor]:
    """The results, of which those at `places` now seem to autograd to come from the `sources`."""
    joined = dict(zip(places, NoBackward.apply([results[place] for place in places], *sources)))  # type: ignore[no-untyped-call]
    return [joined.get(place, result) for place, result in enumerate(results)]


class NoBackward(torch.autograd.Function):
    """Its name shows in each result's `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, results: Sequence[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> NoReturn:
        raise no_gradient_error("backward() has reached a model that was compiled for inference")
