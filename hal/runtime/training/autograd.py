"""A compiled forward and backward as one node of PyTorch's autograd."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from hal.errors import InputError
from hal.model.context import without_autocast
from hal.model.tensors import plain

if TYPE_CHECKING:
    from hal.compiler.training.passes import ForwardVariant

Backward = Callable[["ForwardVariant", "tuple[int, ...]", Sequence[Tensor], Sequence[Tensor]], "dict[int, Tensor]"]
"""From the results that are used, the saved tensors and the cotangents, to gradients by the primals' places."""


class _Call(NamedTuple):
    """Autograd looks only at a function's own tensor arguments, so it does not see these."""

    variant: ForwardVariant
    primals: Sequence[Tensor]
    backward: Backward


def run_with_gradients(variant: ForwardVariant, primals: Sequence[Tensor], backward: Backward) -> list[Tensor]:
    """The model's flat results, which require a gradient where eager's would."""
    tracked = [primals[place] for place in variant.split.joint.gradients]
    return list(Compiled.apply(_Call(variant, primals, backward), *tracked))  # type: ignore[no-untyped-call]


class Compiled(torch.autograd.Function):
    """Its name shows in each result's `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tracked: Tensor) -> tuple[Tensor, ...]:
        variant, split = call.variant, call.variant.split
        primals = list(call.primals)
        for place in variant.results.mutated:  # They are written after the call, and the backward may need them.
            primals[place] = primals[place].clone()
        results, saved = variant.forward(primals, [draw() for draw in split.joint.draws.values()])
        results = [result.detach() for result in results]  # Autograd would forbid writing to a view.
        ctx.variant, ctx.run, ctx.devices = variant, call.backward, [tensor.device for tensor in tracked]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(each for place, each in enumerate(results) if place not in split.joint.cotangents)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            message = "a compiled backward has no gradient of its own, as create_graph=True asks for"
            raise InputError(message, code="not-supported", help="use .original for that term of the loss", stage="run")
        joint = ctx.variant.split.joint
        given = {
            place: plain(each)
            for place, each in enumerate(cotangents)
            if each is not None and place in joint.cotangents
        }
        with without_autocast():
            found = ctx.run(ctx.variant, tuple(given), ctx.saved_tensors, [*given.values()]) if given else {}
        places = zip(joint.gradients, ctx.devices)
        return (None, *(found[place].to(device) if place in found else None for place, device in places))
