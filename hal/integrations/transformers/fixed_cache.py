"""A cache of fixed size over hal's own tensors, as the model sees it during one step. It imports transformers."""

from __future__ import annotations

import inspect
from typing import Any, Sequence

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from hal.jobs.generate.library import Layers

_TAKES_CLASSES = "layer_classes" in inspect.signature(Cache.__init__).parameters
"""In transformers 4.54 and 4.55, a cache makes its layers itself."""


class _Layer(DynamicLayer):  # type: ignore[misc]
    """The layer has a position for every token, so a sliding window is left to the mask."""

    is_compileable = True

    def __init__(self, tensors: Sequence[Any], places: Tensor | None, start: Any, capacity: int) -> None:
        super().__init__()
        self.keys, self.values = tensors
        self.is_initialized = True
        self._places, self._start, self._capacity = places, start, capacity

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._written(self.keys, keys), self._written(self.values, values)
        return self.keys.to(keys.dtype), self.values.to(values.dtype)

    def _written(self, cache: Tensor, new: Tensor) -> Any:
        return torch.ops.aten.index_put(cache, [None, None, self._places], new.to(cache.dtype))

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


def writable(layers: Layers, places: Tensor, start: Tensor, capacity: int) -> Any:
    """New tokens go to the positions `places`. A layer that is not listed shares another's keys, and keeps none."""
    return _cache_of([_Layer(layers.get(i, (None, None)), places, start, capacity) for i in range(max(layers) + 1)])


def filled(layers: Layers) -> Any:
    """A cache for cross-attention, which only reads it."""
    length = next(iter(layers.values()))[0].shape[2]
    return _cache_of([_Layer(layers.get(i, (None, None)), None, length, length) for i in range(max(layers) + 1)])
