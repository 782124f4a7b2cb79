"""Caches in the releases of transformers before 4.54, which are the ones that run beside torch 2.0.

Their models take the past as tuples, and append to it. So a cache of fixed size is shown to them with its tokens at the
end, behind padding that the mask hides: the distances between tokens are then right. A few models of later releases
need such a right-aligned cache too.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn


@functools.lru_cache(maxsize=None)
def uses_tuples() -> bool:
    """Whether the installed release of transformers keeps its cache as tuples."""
    import transformers

    return not hasattr(getattr(transformers, "cache_utils", None), "DynamicLayer")


class _Layer(NamedTuple):
    keys: Tensor
    values: Tensor

    def get_seq_length(self) -> int:
        return self.keys.shape[2]


class TupleCache:
    """The tuples, behind as much of a newer release's cache as hal uses."""

    def __init__(self, past: Any = None, with_encoder: bool = False) -> None:
        self.layers: list[_Layer] = []
        if with_encoder or hasattr(past, "cross_attention_cache"):
            self.cross_attention_cache = TupleCache()
        self._given = past
        self.take(past)

    def as_given(self) -> Any:
        """Tuples; or the object that some releases make of them, which is brought up to date."""
        if not hasattr(self._given, "from_legacy_cache"):
            return self.tuples()
        vars(self._given).update(vars(self._given.from_legacy_cache(self.tuples())))
        return self._given

    def take(self, past: Any) -> None:
        """Hold `past` instead. An encoder-decoder has cross-attention's keys and values after each layer's own."""
        if not uses_tuples() and hasattr(past, "layers"):
            past = [(layer.keys, layer.values) for layer in past.layers]
        past = past.to_legacy_cache() if hasattr(past, "to_legacy_cache") else past or ()
        self.layers = [_Layer(*layer[:2]) for layer in past]
        if past and len(past[0]) > 2:
            self.cross_attention_cache = TupleCache([layer[2:4] for layer in past])

    def tuples(self) -> tuple[tuple[Tensor, ...], ...] | None:
        """One tuple for each layer, or None if the cache is empty."""
        crossing: Sequence[Any] = getattr(self, "cross_attention_cache", TupleCache()).layers or [()] * len(self.layers)
        return tuple((*own, *other) for own, other in zip(self.layers, crossing)) or None

    def for_model(self, model: Any) -> Any:
        """The tuples; or the library's own cache over them, for a model that takes one and may take nothing else."""
        import transformers

        if not uses_tuples() and not model.config.is_encoder_decoder:
            return transformers.DynamicCache(self.tuples())
        if not getattr(model, "_supports_cache_class", False):
            return self.tuples()
        kind = transformers.EncoderDecoderCache if model.config.is_encoder_decoder else transformers.DynamicCache
        return kind.from_legacy_cache(self.tuples())

    def get_seq_length(self) -> int:
        """The number of tokens so far."""
        return self.layers[0].get_seq_length() if self.layers else 0


def step(
    model: Any,
    forward: Callable[[Tensor, TupleCache], dict[str, Any]],
    places: Tensor,
    mask: Tensor,
    layers: Mapping[int, Sequence[Tensor]],
    crossing: Mapping[int, Sequence[Tensor]],
) -> tuple[dict[str, Any], dict[int, Any]]:
    """Run `forward` with a mask and a past, for new tokens that go to `places`. Gives its results and the layers."""
    count, past_length = len(places), mask.shape[1] - len(places)
    earlier = torch.arange(past_length, device=places.device) + (places[0] - past_length)
    is_token, earlier = earlier >= 0, earlier.clamp(min=0)
    past = [(*(each.index_select(2, earlier) for each in layers[n]), *crossing.get(n, ())) for n in layers]
    cache = TupleCache(past if past_length else None)
    shown = torch.cat([mask.index_select(1, earlier) * is_token, mask.index_select(1, places)], 1)
    with ExitStack() as stack:
        table = getattr(model.get_decoder(), "embed_positions", None) if crossing else None
        if isinstance(table, nn.Embedding):
            stack.enter_context(table.register_forward_hook(functools.partial(_embed_places, places)))
        results = forward(shown, cache)
    written = {
        n: tuple(
            torch.ops.aten.index_put(old, [None, None, places], new[:, :, -count:].to(old.dtype))
            for old, new in zip(layers[n], layer)
        )
        for n, layer in zip(layers, cache.layers)
    }
    return results, written


def _embed_places(places: Tensor, table: nn.Embedding, inputs: Any, output: Tensor) -> Tensor:
    """A decoder with learned positions takes them from the length of the past, which here includes padding."""
    return nn.functional.embedding(places + getattr(table, "offset", 0), table.weight).expand_as(output)
