"""Which of a model's layers are likely to compute the same function of their own weights."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterator

from torch import nn

from hal.frontend.shadow import slots

_FEWEST = 3
_SETTINGS = (bool, int, float, str, type(None))


def repeated_layers(model: nn.Module, prefix: str = "") -> Iterator[dict[str, nn.Module]]:
    """Groups of like layers in one list, by path. It is only a guess, which tracing then checks."""
    children = {f"{prefix}{name}": child for name, child in model.named_children()}
    groups = list(_alike(children)) if isinstance(model, (nn.ModuleList, nn.Sequential)) else []
    yield from groups
    for path, child in children.items():
        if not any(path in group for group in groups):
            yield from repeated_layers(child, f"{path}.")


def _alike(layers: dict[str, nn.Module]) -> Iterator[dict[str, nn.Module]]:
    blocks = {path: _structure(layer) for path, layer in layers.items() if any(True for _ in layer.children())}
    for paths in _grouped(blocks):
        settings = {path: _settings(layers[path]) for path in paths}
        # What differs in every layer is its number, which mostly picks its part of a cache.
        numbers = {key for key in settings[paths[0]] if len({own.get(key) for own in settings.values()}) == len(paths)}
        shared = {path: tuple(item for item in own.items() if item[0] not in numbers) for path, own in settings.items()}
        yield from ({path: layers[path] for path in group} for group in _grouped(shared))


def _grouped(keys: dict[str, Any]) -> list[list[str]]:
    groups = defaultdict(list)
    for path, key in keys.items():
        groups[key].append(path)
    return [paths for paths in groups.values() if len(paths) >= _FEWEST]


def _structure(layer: nn.Module) -> Any:
    modules = tuple((name, type(module)) for name, module in layer.named_modules())
    return modules, tuple((name, slot.tensor.shape, slot.tensor.dtype) for name, slot in slots(layer).items())


def _settings(layer: nn.Module) -> dict[tuple[str, str], str]:
    return {
        (name, key): repr(value)
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if all(isinstance(each, _SETTINGS) for each in (value if isinstance(value, (tuple, list)) else [value]))
    }
