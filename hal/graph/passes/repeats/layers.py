"""Which of a model's layers are likely to compute the same function of their own weights."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterator

from torch import nn

from hal.frontend.shadow import slots

_MIN_LAYERS = 3
_SETTING_TYPES = (bool, int, float, str, type(None))


def repeated_layers(model: nn.Module, prefix: str = "") -> Iterator[dict[str, nn.Module]]:
    """Groups of similar layers within one list, by path. This is a guess, which tracing then checks."""
    children = {f"{prefix}{name}": child for name, child in model.named_children()}
    groups = list(_similar(children)) if isinstance(model, (nn.ModuleList, nn.Sequential)) else []
    yield from groups
    for path, child in children.items():
        if not any(path in group for group in groups):
            yield from repeated_layers(child, f"{path}.")


def _similar(layers: dict[str, nn.Module]) -> Iterator[dict[str, nn.Module]]:
    blocks = {path: _structure(layer) for path, layer in layers.items() if any(True for _ in layer.children())}
    for paths in _grouped(blocks):
        settings = {path: _settings(layers[path]) for path in paths}
        # A setting that differs in every layer is the layer's index, which mostly just picks its slot of a KV cache.
        unique = {key for key in settings[paths[0]] if len({settings[path].get(key) for path in paths}) == len(paths)}
        shared = {path: tuple(item for item in settings[path].items() if item[0] not in unique) for path in paths}
        yield from ({path: layers[path] for path in group} for group in _grouped(shared))


def _grouped(keys: dict[str, Any]) -> list[list[str]]:
    groups = defaultdict(list)
    for path, key in keys.items():
        groups[key].append(path)
    return [paths for paths in groups.values() if len(paths) >= _MIN_LAYERS]


def _structure(layer: nn.Module) -> Any:
    modules = tuple((name, type(module)) for name, module in layer.named_modules())
    return modules, tuple((name, slot.tensor.shape, slot.tensor.dtype) for name, slot in slots(layer).items())


def _settings(layer: nn.Module) -> dict[tuple[str, str], str]:
    return {
        (name, key): repr(value)
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if all(isinstance(each, _SETTING_TYPES) for each in (value if isinstance(value, (tuple, list)) else [value]))
    }
