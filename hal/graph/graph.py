"""A captured graph, with its weights outside it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Collection, Mapping

import torch
from torch import Tensor, fx, nn

from hal.graph.nodes import describe, takes_default_dtype

if TYPE_CHECKING:
    from hal.graph.stored.serializing import StoredGraph


@dataclass(frozen=True, eq=False)
class Weight:
    """A leading argument of a graph: one of the module's tensors, by name, or a constant from its code.

    A tensor subclass gives a weight for each tensor inside it, with names such as "linear.weight.scale".
    """

    name: str
    constant: Tensor | None = field(default=None, repr=False)

    def read(self, module: nn.Module) -> Tensor:
        """The weight's current value in `module`, which is a `Request.module`."""
        if self.constant is not None:
            return self.constant.detach()
        tensor: Tensor = attrgetter(self.name)(module)
        return tensor.detach()


@dataclass(frozen=True, eq=False)
class Graph:
    """A functional ATen graph: `module(*weights, *inputs)` gives the flat results as a tuple.

    Nothing in it is mutated or aliased. A tied weight is one argument, and an unused weight is left out.
    Each node's `meta["val"]` has its shape and dtype. Routes share the graph, so edit only a copy.
    """

    module: fx.GraphModule
    weights: tuple[Weight, ...]
    input_names: tuple[str, ...]

    @property
    def arguments(self) -> list[fx.Node]:
        """The nodes of the weights, and then of the inputs."""
        return [node for node in self.module.graph.nodes if node.op == "placeholder"]

    def in_dtypes(
        self, dtypes: Mapping[torch.dtype, torch.dtype], device: torch.device | None = None
    ) -> fx.GraphModule:
        """A copy of `module` that computes with some dtypes in the place of others, whatever the default dtype is.

        With a `device`, the copy creates its tensors on that device.
        """
        copy, copies = fx.Graph(), dict[fx.Node, fx.Node]()

        def retyped(value: Any) -> Any:
            if isinstance(value, torch.device):
                return device or value
            return dtypes.get(value, value) if isinstance(value, torch.dtype) else value

        for node in self.module.graph.nodes:
            copies[node] = new = copy.node_copy(node, copies.__getitem__)
            new.args, new.kwargs = fx.node.map_aggregate((new.args, new.kwargs), retyped)
            if takes_default_dtype(node) or (node.op == "placeholder" and dtypes):
                copies[node] = copy.call_method("to", (new, retyped(node.meta["val"].dtype)))
        return fx.GraphModule(self.module, copy)

    def places(self, names: Collection[str]) -> dict[str, str]:
        """Where in the user's model the nodes with these names come from."""
        return {node.name: str(describe(node)) for node in self.module.graph.nodes if node.name in names}

    @cached_property
    def stored(self) -> StoredGraph:
        """The graph as JSON and constants, with its `fingerprint`."""
        from hal.graph.stored.serializing import store

        return store(self)
