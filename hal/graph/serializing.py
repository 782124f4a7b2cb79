"""A graph as JSON: an artifact's portable program, and the source of the cache's fingerprint."""

from __future__ import annotations

import hashlib
import json
import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor, fx

from hal.errors import ArtifactError
from hal.graph.graph import Graph, Weight
from hal.graph.operators import describe
from hal.model.constants import decode, encode, torch_constant
from hal.torch_internals import OpOverload, assume, fake_tensors

FakeTensor, FakeTensorMode = fake_tensors()

_OPERATORS = "getitem add sub mul truediv floordiv mod pow neg pos abs and_ or_ not_ eq ne lt le gt ge lshift rshift"
_SYMBOLIC = "sym_not sym_float sym_int sym_max sym_min sym_ite sym_sqrt sym_sum"
# With torch's operators, these are all that a stored graph can call.
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC.split() if hasattr(torch, name)},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    "cond": torch.ops.higher_order.cond,
    "while_loop": torch.ops.higher_order.while_loop,
    "scan": torch.ops.higher_order.scan,
    "map": torch.ops.higher_order.map_impl,
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_TOUCH_FILES = ("aten.from_file", "aten.save", "debugprims.")
_SYMBOLS = {
    "SymInt": "create_unbacked_symint",
    "SymFloat": "create_unbacked_symfloat",
    "SymBool": "create_unbacked_symbool",
}


@dataclass(frozen=True, eq=False)
class StoredGraph:
    """`fingerprint` covers operators, shapes and constants, but neither weights' values nor source lines."""

    text: bytes
    constants: tuple[Tensor, ...]
    fingerprint: str


def store(graph: Graph) -> StoredGraph:
    """Raises `ArtifactError` if the graph calls or holds something that has no JSON."""
    program = {
        "weights": [[weight.name, weight.constant is not None] for weight in graph.weights],
        "inputs": graph.input_names,
        "nodes": _encode_nodes(graph.module),
    }
    constants = tuple(weight.constant for weight in graph.weights if weight.constant is not None)
    uses = [describe(node) for node in graph.module.graph.nodes if node.op == "call_function"]
    places = {use.node: [use.module, use.source] for use in uses}
    return StoredGraph(json.dumps({**program, "places": places}).encode(), constants, _fingerprint(program, constants))


def restore(text: bytes, constants: Sequence[Tensor]) -> Graph:
    """The inverse of `store`."""
    return _Restored(text, tuple(constants))


class _Restored(Graph):
    """Its fake tensors are made when `module` is read: they import Dynamo, which loading native code can do without."""

    def __init__(self, text: bytes, constants: tuple[Tensor, ...]) -> None:
        program, remaining = json.loads(text), iter(constants)
        self._examples: dict[fx.Node, Any] = {}
        self._bare = _decode_nodes(program["nodes"], self._examples)
        places = program.pop("places")
        for node in self._nodes():
            node.meta["place"] = places.get(node.name, ("", ""))
        weights = tuple(Weight(name, next(remaining) if constant else None) for name, constant in program["weights"])
        stored = StoredGraph(text, constants, _fingerprint(program, constants))
        vars(self).update(weights=weights, input_names=tuple(program["inputs"]), stored=stored)

    def _nodes(self) -> Iterable[fx.Node]:
        return iter(self._bare.graph.nodes)

    @cached_property
    def module(self) -> fx.GraphModule:
        examples = _Examples()
        for node, data in self._examples.items():
            node.meta["val"] = examples.make(data)
        return self._bare


def _fingerprint(program: dict[str, Any], constants: Sequence[Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(program).encode())
    for constant in constants:
        values = constant.detach().cpu().to_dense().resolve_conj().flatten().clone()
        digest.update(values.view(torch.uint8).numpy().data if len(values) else b"")
    return digest.hexdigest()


def _encode_nodes(module: Any) -> list[dict[str, Any]]:
    if not isinstance(module, fx.GraphModule):
        raise _unstorable(f"holds a {type(module).__name__}")
    nodes = []
    for node in module.graph.nodes:
        data: dict[str, Any] = {"name": node.name, "op": node.op}
        if node.op == "get_attr":
            data["nodes"] = _encode_nodes(operator.attrgetter(node.target)(module))
        elif node.op != "placeholder":
            data["args"] = _encode_argument(node.args)
        if node.op not in ("placeholder", "get_attr", "output"):
            if not isinstance(node.target, OpOverload) and node.target not in _NAMES:
                raise _unstorable(f"calls {node.target}")
            data["target"] = _NAMES.get(node.target) or str(node.target)
            data["kwargs"] = {name: _encode_argument(value) for name, value in node.kwargs.items()}
        nodes.append({**data, "value": None if node.op == "output" else _encode_example(node.meta.get("val"))})
    return nodes


def _encode_argument(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return {"node": value.name}
    return list(map(_encode_argument, value)) if isinstance(value, (list, tuple)) else encode(value)


def _encode_example(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_encode_example, value))
    if type(value).__name__ in _SYMBOLS:
        return {"symbol": type(value).__name__}
    if not isinstance(value, Tensor):
        return encode(value)
    shape = [size if isinstance(size, int) else None for size in value.shape]
    data = {"dtype": encode(value.dtype)["torch"], "shape": shape, "device": str(value.device)}
    if value.layout != torch.strided:
        return {**data, "layout": encode(value.layout)["torch"]}
    placing = [value.storage_offset(), *value.stride()]
    known = None not in shape and all(isinstance(number, int) for number in placing)
    return {**data, "offset": placing[0], "strides": placing[1:]} if known else data


class _Examples:
    """Makes the fake tensors that a captured graph has in `meta["val"]`."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode()
        self._shapes: Any = None

    def make(self, data: Any) -> Any:
        if isinstance(data, list):
            return list(map(self.make, data))
        if isinstance(data, dict) and "symbol" in data:
            return self._symbol(data["symbol"])
        if not isinstance(data, dict) or "shape" not in data:
            return decode(data)
        dtype, shape = torch_constant(data["dtype"]), data["shape"]
        if "strides" in data:
            extent = data["offset"] + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, data["strides"]))
            meta = torch.empty(extent, dtype=dtype, device="meta").as_strided(shape, data["strides"], data["offset"])
        elif "layout" in data:
            meta = torch.empty([size or 0 for size in shape], dtype=dtype, device="meta", layout=torch.sparse_coo)
        else:
            meta = torch.empty([self._size() if size is None else size for size in shape], dtype=dtype, device="meta")
        return FakeTensor(self._mode, meta, torch.device(data["device"]))

    def _size(self) -> Any:
        size = self._symbol("SymInt")
        assume(size >= 0)
        return size

    def _symbol(self, kind: str) -> Any:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # It imports sympy, which few graphs need.

        self._shapes = self._shapes or ShapeEnv()
        with self._shapes.ignore_fresh_unbacked_symbols():
            return getattr(self._shapes, _SYMBOLS[kind])()


def _decode_nodes(nodes: list[dict[str, Any]], examples: dict[fx.Node, Any]) -> fx.GraphModule:
    """Each node's stored value is put in `examples`."""
    graph, branches = fx.Graph(), {}
    made: dict[str, fx.Node] = {}

    def argument(data: Any) -> Any:
        if isinstance(data, list):
            return list(map(argument, data))
        return made[data["node"]] if isinstance(data, dict) and "node" in data else decode(data)

    for data in nodes:
        name, kwargs = data["name"], data.get("kwargs", {})
        # torch.fx pastes these into Python source.
        if not all(word.isidentifier() for word in (name, *kwargs)):
            raise ValueError(f"the node {name!r} has a malformed name or keyword")
        if data["op"] == "output":
            results = argument(data["args"][0])  # A loop's condition gives one value alone.
            graph.output(tuple(results) if isinstance(results, list) else results)
            continue
        if data["op"] == "placeholder":
            made[name] = graph.placeholder(name)
        elif data["op"] == "get_attr":
            branches[f"branch_{len(made)}"] = _decode_nodes(data["nodes"], examples)
            made[name] = graph.create_node("get_attr", f"branch_{len(made)}", name=name)
        else:
            keywords = {key: argument(value) for key, value in kwargs.items()}
            target = _target(data["target"])
            made[name] = graph.create_node("call_function", target, tuple(argument(data["args"])), keywords, name)
        examples[made[name]] = data["value"]
    return fx.GraphModule(branches, graph)


def _target(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    found: Any = torch.ops
    for part in name.split("."):
        found = None if part.startswith("__") and not name.startswith("aten.") else getattr(found, part, None)
    if not isinstance(found, OpOverload) or str(found).startswith(_TOUCH_FILES):
        raise ArtifactError(
            f"the artifact calls {name}, which is not an operator that it may call here",
            help="import the library that defines the operator before loading, or upgrade torch",
        )
    return found


def _unstorable(problem: str) -> ArtifactError:
    return ArtifactError(
        f"the model's graph {problem}, which cannot be saved", help="rewrite it with torch's operators"
    )
