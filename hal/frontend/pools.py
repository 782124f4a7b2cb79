"""Sharing converted and uploaded weights among models that have the same parameters, as Dynamo's graphs do."""

from __future__ import annotations

from typing import Any, Hashable, Iterable, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hal.frontend.shadow import slots
from hal.frontend.watching import WeightWatch

_POOLS: Any = WeakIdKeyDictionary()


class Made(NamedTuple):
    """What is derived from the weights, by name: the backend's `Request.shared`, and copies in other precisions."""

    shared: dict[Any, Any]
    converted: dict[Any, dict[str, Tensor]]


class Pool:
    """Models that share what is derived from their weights. They have one config, and one name for each parameter."""

    def __init__(self, config: Hashable) -> None:
        self.config = config
        self._numbers: Any = WeakIdKeyDictionary()
        self._count = 0
        self._made = Made({}, {})
        self._marks: dict[str, Any] = {}

    def knows_any(self, parameters: Iterable[Tensor]) -> bool:
        """Whether the pool has named any of the parameters."""
        return any(parameter in self._numbers for parameter in parameters)

    def name_of(self, parameter: Tensor) -> str:
        """A parameter's name: its number in order of arrival, so that the cache's keys are the same in each run."""
        if parameter not in self._numbers:
            self._numbers[parameter], self._count = self._count, self._count + 1
        return str(self._numbers[parameter])

    def add(self, model: nn.Module) -> None:
        """Put a model in the pool. All of its tensors must be named by `name_of`."""
        _POOLS[model] = self

    def made_for(self, model: nn.Module) -> Made:
        """What the pool has derived so far. It starts afresh if any of the model's weights has changed."""
        marks = {name: WeightWatch([slot.tensor]).marks for name, slot in slots(model).items()}
        if any(self._marks.get(name, mark) != mark for name, mark in marks.items()):
            self._made, self._marks = Made({}, {}), {}
        self._marks.update(marks)
        return self._made


def made_for(model: nn.Module) -> Made:
    """What a new source of the model starts with: nothing, unless the model is in a pool."""
    pool: Pool | None = _POOLS.get(model)
    return Made({}, {}) if pool is None else pool.made_for(model)
