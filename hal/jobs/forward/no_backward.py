"""Results of a model that was compiled for inference. Where eager's require a gradient, so do they, and it raises."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NoReturn, Sequence

import torch
from torch import Tensor, nn

from hal.frontend.calls import Call
from hal.frontend.flat import invoke
from hal.frontend.isolation import PrivateRng, isolated
from hal.frontend.locking import compile_lock_for
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import in_eval
from hal.frontend.source import Source
from hal.frontend.trials import on_trial_copy
from hal.jobs.forward.lost_gradients import no_gradient_error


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
            return on_trial_copy(in_eval(source.model), run)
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
