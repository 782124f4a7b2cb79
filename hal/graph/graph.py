"""A captured graph, with its weights outside it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Collection, Iterable

from torch import Tensor, fx, nn

from hal.graph.operators import describe

if TYPE_CHECKING:
    from hal.graph.serializing import StoredGraph


@dataclass(frozen=True, eq=False)
class Weight:
    """A leading argument of a graph: one of the module's tensors, by name, or a constant from its code."""

    name: str
    constant: Tensor | None = field(default=None, repr=False)

    def read(self, module: nn.Module) -> Tensor:
        """Its current value in `module`, which is a request's."""
        if self.constant is not None:
            return self.constant.detach()
        parent, _, key = self.name.rpartition(".")
        tensor: Tensor = getattr(module.get_submodule(parent), key)
        return tensor.detach()


@dataclass(frozen=True, eq=False)
class Graph:
    """A functional ATen graph: `module(*weights, *inputs)` gives the flat results as a tuple.

    Nothing in it is mutated or aliased. A tied weight stands once and an unused one not at all.
    Each node's `meta["val"]` has its shape and dtype. Routes share the graph, so edit only a copy.
    """

    module: fx.GraphModule
    weights: tuple[Weight, ...]
    input_names: tuple[str, ...]

    def places(self, names: Collection[str]) -> dict[str, str]:
        """Where in the user's model the nodes with these names come from."""
        return {node.name: str(describe(node)) for node in self._nodes() if node.name in names}

    def _nodes(self) -> Iterable[fx.Node]:
        return iter(self.module.graph.nodes)

    @cached_property
    def stored(self) -> StoredGraph:
        """The graph as data, with its `fingerprint`."""
        from hal.graph.serializing import store

        return store(self)
