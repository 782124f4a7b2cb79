"""Noticing that a model has changed."""

from __future__ import annotations

import operator
import types
from collections import deque
from typing import Any, Collection

import torch
from torch import Tensor, nn

from hal.model.closures import enclosed_tensors, held
from hal.model.shadow import slots

_ATTRIBUTE_DEPTH = 5
_NOT_BEHAVIOUR = {"training", "_parameters", "_buffers", "_modules", "_flat_weight_refs"}
_version = operator.attrgetter("_version")


class Watch:
    """A check, cheap enough for every call, for replaced modules and tensors and for in-place writes."""

    def __init__(self, model: nn.Module, ignore: Collection[str], training: bool) -> None:
        modules = list(model.modules())
        watched = [slot for name, slot in slots(model).items() if name not in ignore]
        places: list[tuple[dict[str, Any], str]] = [(slot.holder, slot.key) for slot in watched]
        places += [(module._modules, key) for module in modules for key in module._modules]
        places += [(h, key) for m in modules for h in (m._parameters, m._buffers) for key in h if h[key] is None]
        places += [(vars(module), "training") for module in modules if training]
        self._holders = [holder for holder, _ in places]
        self._keys = [key for _, key in places]
        self._values = [holder[key] for holder, key in places]
        self._tables = [table for m in modules for table in (m._modules, m._forward_hooks, m._forward_pre_hooks)]
        self._entries = sum(map(len, self._tables))
        tensors = [slot.tensor for slot in watched] + [value for value in held(model) if isinstance(value, Tensor)]
        # Tensors made in inference mode have no version counter.
        self._tensors = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = list(map(_version, self._tensors))
        self._addresses = self._read_addresses()
        self._trained = {parameter: parameter.requires_grad for parameter in model.parameters() if training}

    def changed(self) -> bool:
        """Whether anything was replaced or written since the watch began; in training, also frozen or switched."""
        return (
            list(map(_version, self._tensors)) != self._versions
            or any(map(operator.is_not, map(dict.get, self._holders, self._keys), self._values))
            or sum(map(len, self._tables)) != self._entries
            or (bool(self._trained) and any(p.requires_grad != was for p, was in self._trained.items()))
        )

    def accept(self) -> None:
        """Take writes so far as known: a training step's own are no news to the backend."""
        self._versions = list(map(_version, self._tensors))

    def moved(self) -> bool:
        """Whether a tensor's memory was swapped, as by `model.half()` or `weight.data = ...`."""
        return self._read_addresses() != self._addresses

    def _read_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._tensors if tensor.layout == torch.strided]


def attributes(model: nn.Module) -> dict[str, Any]:
    """The model's Python state, as comparable values by dotted name. Its weights count by name alone."""
    names = {id(slot.tensor): name for name, slot in slots(model).items()}
    described: dict[int, Any] = {}

    def describe(value: Any, depth: int) -> Any:
        if value is None or isinstance(value, (bool, int, float, complex, str, bytes, torch.dtype)):
            return repr(value)
        if isinstance(value, Tensor):
            return names.get(id(value)) or (id(value), 0 if value.is_inference() else value._version)
        if isinstance(value, torch.Generator):
            return value.get_state().numpy().tobytes()
        if isinstance(value, (nn.Module, torch.fx.Graph)) or depth == _ATTRIBUTE_DEPTH:
            return type(value)
        if isinstance(value, (list, tuple, deque)):
            return [describe(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return [(key, describe(item, depth + 1)) for key, item in value.items()]
        if isinstance(value, (set, frozenset)):
            return frozenset(value)
        if hasattr(value, "tobytes") and not isinstance(value, type):
            return hash(value.tobytes())
        if isinstance(value, types.FunctionType):
            return id(value), describe(enclosed_tensors(value), depth)
        if callable(value) or not hasattr(value, "__dict__"):
            return id(value)
        if id(value) not in described:
            described[id(value)] = type(value)
            described[id(value)] = (type(value), describe(vars(value), depth))
        return described[id(value)]

    return {
        f"{prefix}.{key}" if prefix else key: describe(value, 0)
        for prefix, module in model.named_modules()
        for key, value in vars(module).items()
        if key not in _NOT_BEHAVIOUR and not isinstance(value, Tensor)
    }


def blueprint(model: nn.Module, ignore: Collection[str], training: bool) -> Any:
    """Everything that a compiled program depends on, apart from the values of the weights."""
    first_names: dict[int, str] = {}
    weights = {
        name: (
            slot.tensor.shape,
            slot.tensor.dtype,
            slot.tensor.device,
            first_names.setdefault(id(slot.tensor), name),
        )
        for name, slot in slots(model).items()
        if name not in ignore
    }
    classes = [(name, type(module)) for name, module in model.named_modules(remove_duplicate=False)]
    modes = [module.training for module in model.modules()], [p.requires_grad for p in model.parameters()]
    return classes, weights, attributes(model), training and modes
