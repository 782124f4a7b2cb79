"""A cache of fixed size over hal's own tensors, as the model sees it during one step. It imports transformers."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicLayer

from hal.integrations.transformers.caches import COMPRESSED, place_of
from hal.integrations.transformers.masks import wrapped
from hal.jobs.generate.library import Layers, Past, StepCache, tensors_of

_TAKES_CLASSES = "layer_classes" in inspect.signature(Cache.__init__).parameters
"""In transformers 4.54 and 4.55, a cache makes its layers itself."""


class _Places(NamedTuple):
    """Where in the cache a step's tokens go."""

    positions: Tensor
    """[tokens], or [batch, tokens]."""
    rows: Tensor | None = None
    """With positions for each row: the batch's rows of the cache."""
    has_other_rows: bool = False

    def written(self, cache: Tensor, new: Tensor) -> Any:
        """The cache, with the new keys or values."""
        if self.rows is None:
            return torch.ops.aten.index_put(cache, [None, None, self.positions], new.to(cache.dtype))
        heads = torch.arange(cache.shape[1], device=cache.device)
        places = self.rows[:, None, None], heads[:, None], wrapped(self.positions, cache.shape[2])[:, None]
        return torch.ops.aten.index_put(cache, places, new.to(cache.dtype))

    def own_rows(self, cache: Tensor) -> Tensor:
        """The batch's rows of a tensor of the cache."""
        return cache.index_select(0, self.rows) if self.rows is not None and self.has_other_rows else cache


class _Layer(DynamicLayer):  # type: ignore[misc]
    """The layer is as long as the mask, or it is a ring buffer. A sliding window is left to the mask."""

    is_compileable = True

    def __init__(self, tensors: Sequence[Any], places: Any, start: Any, capacity: int) -> None:
        DynamicLayer.__init__(self)
        self.keys, self.values = tensors
        self.is_initialized = True
        self._places, self._start, self._capacity = places, start, capacity

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        places = self._places
        self.keys, self.values = places.written(self.keys, keys), places.written(self.values, values)
        return places.own_rows(self.keys).to(keys.dtype), places.own_rows(self.values).to(values.dtype)

    def get_seq_length(self, cache_position: Any = None) -> Any:
        return self._start

    def get_mask_sizes(self, query: Any) -> tuple[int, int]:
        return self._capacity, 0

    def get_max_length(self) -> int:
        return self._capacity

    get_max_cache_shape = get_max_length  # Its name before transformers 5.


class _FirstLayer(_Layer):
    """For a first token. Unlike transformers' own layer, it runs no operator, so that all layers trace alike."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values
        return keys, values


def for_first_token() -> Any:
    """A cache that only keeps the keys and values that it is given."""

    def new_layer(**settings: Any) -> _Layer:
        return _FirstLayer((None, None), None, 0, 1)

    return Cache(layer_classes=new_layer) if _TAKES_CLASSES else Cache(layer_class_to_replicate=new_layer)


def _cache_of(layers: list[_Layer]) -> Any:
    if not _TAKES_CLASSES:
        return Cache(layers)
    cache = Cache(layer_classes=DynamicLayer)
    cache.layers = layers
    return cache


class _CompressedLayer(_Layer):
    """For sparse attention. Its entries are [rows, 1, capacity, width]."""

    def update_compressed_states(
        self, new: Tensor, counts: Tensor, tokens: int, group_size: int, name: str, tail: Tensor | None, groups: Any
    ) -> Tensor:
        """`counts` ends with how many real tokens each row has: before the step, and after each of the step's."""
        if tail is not None:
            self.compression_tails[name] = tail
        rows = torch.arange(new.shape[0], device=new.device) if self._places.rows is None else self._places.rows
        indices = counts[:, -tokens - 1, None] // group_size + torch.arange(new.shape[1], device=new.device)
        places = self._places._replace(positions=indices, rows=rows)
        self.compressed_states[name] = places.written(self.compressed_states[name], new[:, None])
        entries: Tensor = places.own_rows(self.compressed_states[name])[:, 0].to(new.dtype)
        return entries if group_size == 1 else entries[:, : (self._capacity + group_size - 1) // group_size]


@functools.lru_cache(maxsize=None)
def _layer_class(is_compressed: bool) -> Any:
    """A layer that holds more than keys and values. Only the releases that have such a class get here."""
    if is_compressed:
        return type("_CompressedLayer", (_CompressedLayer, cache_utils.DynamicCompressedLayer), {})
    return type("_StateLayer", (_Layer, cache_utils.LinearAttentionLayer), {})


class Writable:
    """`cache` is for the model, which writes one step's tokens to it from the positions in `start` on."""

    def __init__(self, given: StepCache, mask: Tensor, start: Tensor, count: int) -> None:
        self._given, self._mask, self._start = given, mask, start
        (layers, states), rows = given.past, None
        if start.dim():
            rows = torch.arange(mask.shape[0], device=start.device)
        if (
            rows is not None and given.slots is not None
        ):  # If the batch fills the cache, it is in order, and a compiler can see that.
            cache_rows = [*tensors_of(layers), *states.values()][0].shape[0]
            rows = torch.where(start.new_full((), cache_rows) == mask.shape[0], rows, given.slots)
        self.positions = start[..., None] + torch.arange(count, device=start.device)
        self._places = _Places(self.positions, rows, given.slots is not None)

        named = {name: tensors[0] for name, tensors in layers.items() if isinstance(name, str)}
        others: dict[int, dict[tuple[str, Any], Tensor]] = {}
        for name, tensor in {**named, **{name: self._at_start(state) for name, state in states.items()}}.items():
            kind, number, key = place_of(name)
            others.setdefault(number, {})[kind, key] = tensor
        count = 1 + max([*(layers.keys() - named.keys()), *others])  # A layer that is not listed keeps nothing.
        # The model builds its mask from one position. The latest shows all tokens, and `mask` hides the rest.
        latest = start.amax(0) if start.dim() else start
        self.cache = _cache_of(
            [self._layer(layers.get(n, (None, None)), others.get(n, {}), latest) for n in range(count)]
        )

    def past(self) -> Past:
        """The cache's new tensors, once the model has run."""
        (layers, states), made = self._given.past, self.cache.layers

        def named(name: str) -> Any:
            kind, number, key = place_of(name)
            return getattr(made[number], kind)[key]

        new_states = {}
        for name, old in states.items():
            new = named(name).to(old.dtype)
            if self.positions.shape[-1] == 1:  # Models mask a single token nowhere, though it may be left padding.
                new = torch.where(_by_row(self.own_mask()[:, 0] != 0, new), new, self._at_start(old))
            new_states[name] = old.index_put((self._places.rows,), new) if self._places.has_other_rows else new
        new_layers: Layers = {n: (named(n),) if isinstance(n, str) else (made[n].keys, made[n].values) for n in layers}
        return Past(new_layers, new_states)

    def own_mask(self) -> Tensor:
        """The mask of the step's own tokens."""
        return self._mask.gather(1, wrapped(self.positions, self._mask.shape[1]).expand(self._mask.shape[0], -1))

    def _at_start(self, state: Tensor) -> Tensor:
        """A copy of the batch's rows of a state. A row that begins anew has zeros."""
        own = self._places.own_rows(state)
        return own.masked_fill(_by_row(self._start == 0, own), 0)

    def _layer(self, pair: Sequence[Any], others: Mapping[tuple[str, Any], Tensor], length: Tensor) -> Any:
        is_compressed = any(kind == COMPRESSED for kind, _ in others)
        layer = (_layer_class(is_compressed) if others else _Layer)(pair, self._places, length, self._mask.shape[1])
        if is_compressed:
            layer.compressed_states, layer.compression_tails, layer.record_past = {}, {}, False
        elif others:
            cache_utils.LinearAttentionLayer.__init__(layer, 1 + max(key for _, key in others))
            layer.cumulative_length_linear = length.clone()
        for (kind, key), tensor in others.items():
            getattr(layer, kind)[key] = tensor
            if not is_compressed:
                getattr(layer, f"is_{kind}_initialized")[key] = layer.has_previous_state[key] = True
                layer.dtype, layer.device = tensor.dtype, tensor.device
            if kind == "conv_states":
                layer.conv_kernel_size[key] = tensor.shape[-1]
        return layer


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 1))


def filled(layers: Layers) -> Any:
    """A cache for cross-attention, which only reads it."""
    length = next(iter(layers.values()))[0].shape[2]
    return _cache_of([_Layer(layers.get(i, (None, None)), None, length, length) for i in range(max(layers) + 1)])
