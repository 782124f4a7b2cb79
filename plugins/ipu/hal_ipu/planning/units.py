"""A model as units: the modules that are each placed whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Iterator, Sequence

from torch import Tensor, nn

from hal_ipu.planning.structure import children


@dataclass(eq=False)
class Unit:
    """A layer; or a largest module with weights that holds no layer; or one module's loose tensors."""

    name: str
    module: nn.Module
    tensors: list[Tensor]
    is_layer: bool = False
    loose: bool = False
    """Whether the unit is the tensors that belong directly to a module whose children are placed separately."""
    ipu: int = 0
    pinned: bool = False
    """Whether the config decides the unit's IPU."""

    @property
    def parent(self) -> str:
        """The name of the module that holds the unit."""
        return self.name.rpartition(".")[0]

    @property
    def is_embedding(self) -> bool:
        """Whether the unit looks up tokens or positions, or belongs with a module that does."""
        return "embed" in self.name.rpartition(".")[2] or any(
            isinstance(m, nn.Embedding) for m in self.module.modules()
        )


def find_units(model: nn.Module, layers: Sequence[str], placed: Collection[str]) -> list[Unit]:
    """The units, in the order in which the model lists them. Each of `placed` is a unit of its own."""
    splits = {*layers, *placed}
    ancestors = {".".join(name.split(".")[:depth]) for name in splits for depth in range(name.count(".") + 1)}

    def visit(name: str, module: nn.Module) -> Iterator[Unit]:
        if name in ancestors:
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if own or name in splits:
                yield Unit(name, module, own, name in layers, loose=name not in splits)
            for path, child in children(name, module):
                yield from visit(path, child)
        else:
            tensors = [*module.parameters(), *module.buffers()]
            if tensors or name in splits:
                yield Unit(name, module, tensors, name in layers)

    return list(visit("", model))
