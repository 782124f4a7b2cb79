"""`nn.TransformerEncoder`, whose result at padded positions depends on the path that eager takes.

Its fast path gives zeros there, and its ordinary path, which tracers follow, computes them.
"""

from __future__ import annotations

import functools
from contextlib import contextmanager, suppress
from typing import Any, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import keyword_hooks_of
from hal.frontend.isolation import PrivateRng, isolated
from hal.frontend.locking import compile_lock_for
from hal.frontend.shadow import copied
from hal.frontend.snapshots import run_and_undo
from hal.frontend.tensors import find_leaves

_HOOK = -1
"""The id of the `_zero_padding` hook. It never changes, so that Dynamo's guards hold."""


def encoders_of(model: nn.Module) -> dict[str, nn.TransformerEncoder]:
    """The model's encoders that have a fast path, by name."""
    modules = model.named_modules()
    return {n: m for n, m in modules if isinstance(m, nn.TransformerEncoder) and vars(m).get("use_nested_tensor")}


def off_fast_path(
    model: nn.Module,
    encoders: tuple[str, ...],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    known: dict[Any, tuple[str, ...]],
) -> tuple[str, ...]:
    """The encoders for which eager would take the ordinary path in this call, since autograd has to record them.

    One eager run finds them. `known` caches the answer for all calls in which the same tensors require a gradient.
    """
    if not torch.backends.mha.get_fastpath_enabled():
        return encoders
    inputs = find_leaves((args, kwargs))
    key = tuple(tensor.requires_grad for tensor in (*inputs, *model.parameters())) if torch.is_grad_enabled() else ()
    if any(key) and key not in known:
        # A call that the model refuses gets its error from the run that follows.
        with suppress(Exception), compile_lock_for(model), isolated():
            known[key] = run_and_undo(model, lambda scratch: _recorded_by_autograd(scratch, inputs, (args, kwargs)))
    return known.get(key, ())


def _recorded_by_autograd(scratch: nn.Module, inputs: Sequence[Tensor], arguments: Any) -> tuple[str, ...]:
    found: dict[str, None] = {}

    def note(name: str, layer: nn.Module, args: Sequence[Tensor]) -> None:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (args[0], *layer.parameters())):
            found[name] = None

    for name, encoder in encoders_of(scratch).items():
        encoder.layers[0].register_forward_pre_hook(functools.partial(note, name))
    with torch.enable_grad(), PrivateRng():
        copies = {id(t): t.detach().clone().requires_grad_(t.requires_grad).clone() for t in inputs}
        args, kwargs = copied(arguments, copies)
        scratch(*args, **kwargs)
    return tuple(found)


def follow_fast_path(model: nn.Module, ordinary: Collection[str], stays_fast: bool = False) -> None:
    """Make a copy of a model give eager's result on either path.

    The encoders named in `ordinary` take the ordinary path. The others get a hook that zeroes padded positions, and
    take the ordinary path too, unless `stays_fast`.
    """
    for name, encoder in encoders_of(model).items():
        if name not in ordinary:
            for table, value in zip(keyword_hooks_of(encoder.layers[-1]), (_zero_padding, True)):
                table[_HOOK] = value
        encoder.use_nested_tensor = stays_fast and name not in ordinary


@contextmanager
def following_fast_path(model: nn.Module, ordinary: Collection[str]) -> Iterator[None]:
    """As `follow_fast_path`, for one call of the caller's own model."""
    encoders = encoders_of(model).values()
    try:
        follow_fast_path(model, ordinary)
        yield
    finally:
        for encoder in encoders:
            encoder.use_nested_tensor = True
            for table in keyword_hooks_of(encoder.layers[-1]):
                table.pop(_HOOK, None)


def _zero_padding(layer: Any, args: Any, kwargs: Mapping[str, Any], output: Tensor) -> Tensor:
    """A forward hook for an encoder's last layer. It zeroes padded positions whenever the fast path would."""
    mask = kwargs.get("src_key_padding_mask")
    if mask is None or kwargs.get("src_mask") is not None or layer.training or output.dim() != 3:
        return output
    if torch.is_autocast_enabled():
        return output
    is_padding = mask != 0
    only_at_the_ends = (is_padding.cumsum(1) > 0).eq(is_padding).all()
    return output.masked_fill((is_padding & only_at_the_ends).unsqueeze(2), 0)
