"""A graph from its JSON."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any, Collection, Sequence

from torch import Tensor, fx

from hal.errors import Operator
from hal.graph.graph import Graph, Weight
from hal.graph.stored.serializing import StoredGraph, check_nodes, decode_at, fingerprint_of


class RestoredGraph(Graph):
    """A graph that decodes its module on first use. Decoding is slow and imports Dynamo; native code runs without."""

    def __init__(self, text: bytes, constants: Sequence[Tensor]) -> None:
        program, remaining = json.loads(text), iter(constants)
        check_nodes(program["nodes"])
        del program["places"]
        weights = tuple(Weight(name, next(remaining) if constant else None) for name, constant in program["weights"])
        stored = StoredGraph(text, tuple(constants), fingerprint_of(program, constants))
        vars(self).update(weights=weights, input_names=tuple(program["inputs"]), stored=stored)

    def places(self, names: Collection[str]) -> dict[str, str]:
        program: Any = json.loads(self.stored.text) if names else {"nodes": ()}
        nodes = {data["name"]: data.get("target", "") for data in program["nodes"] if data["name"] in names}
        return {name: str(Operator(op, name, *program["places"].get(name, ("", "")))) for name, op in nodes.items()}

    @cached_property
    def module(self) -> fx.GraphModule:
        return decode_at(self.stored.text, None)
