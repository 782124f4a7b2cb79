"""Finding a model's repeated layers from its structure."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Iterator, NamedTuple, Sequence

from torch import nn

from hal.plugin import suggest
from hal_ipu.errors import IncompatibleIPUConfigError
from hal_ipu.planning.hints import ends_with, hint_for

CONTAINERS = (nn.ModuleList, nn.ModuleDict)
"""Modules that are never called, so no block can begin at them."""


class Stack(NamedTuple):
    """A run of layers, by name."""

    name: str
    layers: list[str]


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Every module under each of its names."""
    return dict(model.named_modules(remove_duplicate=False))


def children(name: str, module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children, with their full names; one that is listed twice comes twice."""
    return [(f"{name}.{key}" if name else key, child) for key, child in module._modules.items() if child is not None]


def find_stacks(model: nn.Module, named: Sequence[str] | None, calls: Sequence[str] | None) -> list[Stack]:
    """The stacks that the user names; or a hint's; or else those that the structure shows, in the order of `calls`."""
    modules = modules_of(model)
    if named is not None:
        stacks = [_named_stack(existing(name, modules, "layers"), modules) for name in named]
        layers = [layer for stack in stacks for layer in stack.layers]
        for index, layer in enumerate(layers):
            if any(f"{layer}.".startswith(f"{other}.") for other in layers[:index] + layers[index + 1 :]):
                raise IncompatibleIPUConfigError(
                    f"layers names {layer} twice, or inside another layer", code="placement", help="name each once"
                )
        return stacks
    hinted = [name for pattern in hint_for(model).layers for name in modules if ends_with(name, pattern)]
    if hinted:
        return [_named_stack(name, modules) for name in hinted]

    # Stacks of blocks come before stacks of single operators, such as a small head, unless those weigh more.
    candidates = [list(_stacks("", model, blocks)) for blocks in (True, False)]
    sizes = [sum(_size(modules[layer]) for stack in stacks for layer in stack.layers) for stacks in candidates]
    if candidates[0] and _size(model) > 0 and sizes[0] >= _outside(candidates[1], candidates[0], modules):
        return _as_they_run(candidates[0], calls)
    return _as_they_run(candidates[1], calls) or _top_level("", model)


def first_calls(names: Sequence[str], calls: Sequence[str]) -> list[int]:
    """When each module, or a descendant, is first called. A module that is never called follows the previous one."""
    first_call: dict[str, int] = {}
    for moment, name in enumerate(calls):
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            first_call.setdefault(".".join(parts[:depth]), moment)
    return list(itertools.accumulate(names, lambda before, name: first_call.get(name, before), initial=-1))[1:]


def _as_they_run(stacks: list[Stack], calls: Sequence[str] | None) -> list[Stack]:
    moments = first_calls([stack.layers[0] for stack in stacks], calls or ())
    return [stacks[index] for index in sorted(range(len(stacks)), key=moments.__getitem__)]


def existing(name: str, modules: dict[str, nn.Module], option: str) -> str:
    """The name, if the model has such a module."""
    if not name or name not in modules:
        raise IncompatibleIPUConfigError(
            f"{option} names {name!r}, which is not a module of the model",
            code="placement",
            help=suggest(
                name, [known for known in modules if 0 < len(known.split(".")) <= name.count(".") + 2 and known]
            ),
        )
    return name


def _named_stack(name: str, modules: dict[str, nn.Module]) -> Stack:
    listing = isinstance(modules[name], (*CONTAINERS, nn.Sequential))
    return Stack(name, [child for child, _ in children(name, modules[name])] if listing else [name])


def _stacks(name: str, module: nn.Module, blocks: bool) -> Iterator[Stack]:
    """The outermost stacks under a module: of modules with parts if `blocks`, or else of those without."""
    weighted = [(path, child) for path, child in children(name, module) if _size(child)]
    fitting = [(path, child) for path, child in weighted if _has_parts(child) == blocks]
    if not blocks:
        fitting = [(path, child) for path, child in fitting if not isinstance(child, nn.Embedding)]
    if isinstance(module, nn.ModuleList) and fitting:
        yield Stack(name, [path for path, _ in weighted])
        return
    by_class = defaultdict(list)
    for path, child in fitting:
        by_class[type(child)].append((path, child))
    repeated = max(
        (run for run in by_class.values() if len(run) > 1), key=lambda r: sum(_size(c) for _, c in r), default=[]
    )
    inner = [stack for path, child in weighted for stack in _stacks(path, child, blocks)]
    # Two attributes of one class may be an encoder and a decoder, whose own layers are what counts.
    listed = isinstance(module, (nn.Sequential, nn.ModuleDict))
    if repeated and (listed or not inner):
        yield Stack(name, [path for path, _ in repeated])
    else:
        yield from inner


def _outside(stacks: list[Stack], others: list[Stack], modules: dict[str, nn.Module]) -> int:
    """The size of the listed layers of `stacks` that lie in no layer of `others`."""
    prefixes = tuple(f"{layer}." for stack in others for layer in stack.layers)
    lists = [stack for stack in stacks if isinstance(modules[stack.name], nn.ModuleList)]
    return sum(_size(modules[layer]) for stack in lists for layer in stack.layers if not layer.startswith(prefixes))


def _top_level(name: str, module: nn.Module) -> list[Stack]:
    """With nothing repeated, the layers are the model's own parts."""
    weighted = [(path, child) for path, child in children(name, module) if _size(child)]
    if len(weighted) == 1 and _has_parts(weighted[0][1]):
        return _top_level(*weighted[0])
    return [Stack(name, [path for path, _ in weighted])] if weighted else []


def _has_parts(module: nn.Module) -> bool:
    return any(_size(child) for child in module.children())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
