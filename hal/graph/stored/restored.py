"""Using a stored graph as it is: its JSON answers most questions far more quickly than a decoded module."""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import Any, Collection, Iterator, Sequence

from torch import Tensor, fx

from hal._torch.eager import OpOverload, is_mutable, schema_of
from hal.errors import Operator
from hal.graph.graph import Graph, Weight
from hal.graph.stored.serializing import (
    StoredGraph,
    check_nodes,
    decode_at,
    every_node,
    fingerprint_of,
    operands_in,
    operator_named,
)

# Operators that address memory without a check of its bounds, or act on the process.
_UNSAFE = re.compile(
    r"aten\.(_print|_reshape_alias|set\.|_sparse_\w+_unsafe|_cufft_)"
    r"|(\w*c10d\w*|symm_mem|_dtensor|inductor|profiler|static_runtime|prim|_test)\."
)
_TEXT_OR_OBJECT = re.compile(r"\b(str|Any|Storage)\b|__torch__")
_KEEPS_VALUES = ("aten.clone.default", "aten.alias.default")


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


def weight_names(text: bytes) -> set[str]:
    """The names of the model's tensors that the graph takes as weights."""
    return {name.partition(".")[2] for name, is_constant in json.loads(text)["weights"] if not is_constant}


def unsafe_operators(text: bytes) -> Iterator[str]:
    """The operators that write in place, are known to be unsafe, or are outside ATen and take text, such as a path."""
    for name in dict.fromkeys(node["target"] for node in every_node(json.loads(text)["nodes"]) if "target" in node):
        if isinstance(operator := operator_named(name), OpOverload):
            takes_text = operator.namespace != "aten" and _TEXT_OR_OBJECT.search(schema_of(operator))
            if is_mutable(operator) or takes_text or _UNSAFE.match(str(operator)):
                yield name


def unread_inputs(text: bytes) -> set[int]:
    """The positions of the inputs whose values have no effect: the graph ignores them, or only copies over them."""
    program = json.loads(text)
    read: set[str] = set()
    for node in reversed(program["nodes"]):
        arguments = node.get("args", [])
        if node.get("target") == "aten.copy.default":
            arguments = arguments[1:]
        if node.get("target") not in _KEEPS_VALUES or node["name"] in read:
            read.update(operands_in([arguments, *node.get("kwargs", {}).values()]))
    inputs = [node["name"] for node in program["nodes"] if node["op"] == "placeholder"][len(program["weights"]) :]
    return {position for position, name in enumerate(inputs) if name not in read}
