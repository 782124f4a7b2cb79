"""A graph as JSON: an artifact's portable program, and the source of the cache's fingerprint."""

from __future__ import annotations

import hashlib
import json
import math
import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, fx

from hal._torch.eager import OpOverload, tree_map
from hal.errors import ArtifactError, summarize
from hal.frontend.constants import decode, encode
from hal.frontend.domain import Values
from hal.graph.nodes import describe
from hal.graph.stored.examples import ExampleDecoder, SizePrinter, encode_example, sizes_of

if TYPE_CHECKING:
    from hal.graph.graph import Graph

_OPERATORS = "getitem add sub mul truediv floordiv mod pow neg pos abs and_ or_ not_ eq ne lt le gt ge lshift rshift"
_SYMBOLIC_FUNCTIONS = "sym_not sym_float sym_int sym_max sym_min sym_ite sym_sqrt sym_sum"
# With torch's operators, these are all that a stored graph can call.
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC_FUNCTIONS.split() if hasattr(torch, name)},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    "round": round,
    "cond": torch.ops.higher_order.cond,
    "while_loop": torch.ops.higher_order.while_loop,
    "scan": torch.ops.higher_order.scan,
    "map": torch.ops.higher_order.map_impl,
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_FILE_OPERATORS = ("aten.from_file", "aten.save", "debugprims.")


@dataclass(frozen=True, eq=False)
class StoredGraph:
    """`fingerprint` covers operators, shapes and constants, but neither weights' values nor source lines."""

    text: bytes
    constants: tuple[Tensor, ...]
    fingerprint: str


def store(graph: Graph) -> StoredGraph:
    """Encode a graph. Raises `ArtifactError` if it calls or holds something that JSON cannot express."""
    program = {
        "weights": [[weight.name, weight.constant is not None] for weight in graph.weights],
        "inputs": graph.input_names,
        "nodes": _encode_nodes(graph.module, SizePrinter(graph.module)),
    }
    constants = tuple(weight.constant for weight in graph.weights if weight.constant is not None)
    uses = [describe(node) for node in graph.module.graph.nodes if node.op == "call_function"]
    places = {use.node: [use.module, use.source] for use in uses}
    text = json.dumps({**program, "places": places}).encode()
    return StoredGraph(text, constants, fingerprint_of(program, constants))


def decode_at(text: bytes, values: Values | None) -> fx.GraphModule:
    """Decode a module, with examples at these sizes. Each node keeps its symbolic shape in `meta["sizes"]`."""
    program, decoder, stored = json.loads(text), ExampleDecoder(values), dict[fx.Node, Any]()
    try:
        module = _decode_nodes(program["nodes"], stored)
        for node, data in stored.items():
            node.meta["val"] = decoder.decode(data)
    except (KeyError, TypeError, ValueError) as error:
        raise ArtifactError(f"a saved graph is malformed: {summarize(error)}", help="save the model again") from error
    for node in module.graph.nodes:
        node.meta.update(place=program["places"].get(node.name, ("", "")), sizes=sizes_of(stored.get(node)))
    return module


def result_sizes(text: bytes) -> tuple[Any, ...]:
    """The shape of each of a stored graph's results, which may be symbolic."""
    *nodes, output = json.loads(text)["nodes"]
    examples = {data["name"]: data["value"] for data in nodes}
    return tuple(sizes_of(examples[result["node"]]) for result in output["args"][0])


def without_sources(text: bytes) -> bytes:
    """A stored graph whose nodes name their modules, but no file or line. Its fingerprint is the same."""
    program = json.loads(text)
    places = {node: [module, ""] for node, (module, _) in program["places"].items()}
    return json.dumps({**program, "places": places}).encode()


def with_strings(text: bytes, change: Callable[[str], str]) -> bytes:
    """A stored graph with every string in its operators' arguments changed, such as an assertion's message."""
    program = json.loads(text)
    for node in every_node(program["nodes"]):
        arguments = {part: node[part] for part in ("args", "kwargs") if part in node}
        node.update(tree_map(lambda leaf: change(leaf) if isinstance(leaf, str) else leaf, arguments))
    return json.dumps(program).encode()


def every_node(nodes: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Stored nodes, and the nodes of their branches and loop bodies."""
    for node in nodes:
        yield node
        yield from every_node(node.get("nodes", []))


def operands_in(argument: Any) -> Iterator[str]:
    """The names of the nodes in a stored argument."""
    if isinstance(argument, list):
        for each in argument:
            yield from operands_in(each)
    elif isinstance(argument, dict) and "node" in argument:
        yield argument["node"]


def check_nodes(nodes: list[dict[str, Any]]) -> None:
    """Raise for a graph that could do more than compute, or that uses a node before it is made."""
    made: set[str] = set()
    for data in nodes:
        name, kwargs = data["name"], data.get("kwargs", {})
        # torch.fx pastes names and keywords into Python source.
        if not all(word.isidentifier() for word in (name, *kwargs)):
            raise ValueError(f"the node {name!r} has a malformed name or keyword")
        if not made.issuperset(operands_in([data.get("args"), *kwargs.values()])):
            raise ValueError(f"the node {name!r} takes one that does not come before it")
        if data["op"] == "get_attr":
            check_nodes(data["nodes"])
        elif data["op"] not in ("placeholder", "output"):
            operator_named(data["target"])
        made.add(name)


def fingerprint_of(program: dict[str, Any], constants: Sequence[Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(program).encode())
    for constant in constants:
        values = constant.detach().cpu().to_dense().resolve_conj().flatten().clone()
        digest.update(values.view(torch.uint8).numpy().data if len(values) else b"")
    return digest.hexdigest()


def _encode_nodes(module: Any, printer: SizePrinter) -> list[dict[str, Any]]:
    if not isinstance(module, fx.GraphModule):
        raise _unstorable(f"holds a {type(module).__name__}")
    nodes = []
    for node in module.graph.nodes:
        data: dict[str, Any] = {"name": node.name, "op": node.op}
        if node.op == "get_attr":
            data["nodes"] = _encode_nodes(operator.attrgetter(node.target)(module), printer)
        elif node.op != "placeholder":
            data["args"] = _encode_argument(node.args)
        if node.op not in ("placeholder", "get_attr", "output"):
            if not isinstance(node.target, OpOverload) and node.target not in _NAMES:
                raise _unstorable(f"calls {node.target}")
            data["target"] = _NAMES.get(node.target) or str(node.target)
            data["kwargs"] = {name: _encode_argument(value) for name, value in node.kwargs.items()}
        nodes.append({**data, "value": None if node.op == "output" else encode_example(node.meta.get("val"), printer)})
    return nodes


def _encode_argument(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return {"node": value.name}
    return list(map(_encode_argument, value)) if isinstance(value, (list, tuple)) else encode(value)


def _decode_nodes(nodes: list[dict[str, Any]], examples: dict[fx.Node, Any]) -> fx.GraphModule:
    """Build the module, and put each node's encoded example in `examples`."""
    graph, branches = fx.Graph(), {}
    made: dict[str, fx.Node] = {}

    def argument(data: Any) -> Any:
        if isinstance(data, list):
            return list(map(argument, data))
        return made[data["node"]] if isinstance(data, dict) and "node" in data else decode(data)

    for data in nodes:
        name, kwargs = data["name"], data.get("kwargs", {})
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
            target = operator_named(data["target"])
            made[name] = graph.create_node("call_function", target, tuple(argument(data["args"])), keywords, name)
        examples[made[name]] = data["value"]
    return fx.GraphModule(branches, graph)


@lru_cache(maxsize=None)
def operator_named(name: str) -> Any:
    """The function that a stored node's target names. Raises `ArtifactError` if a stored graph may not call it."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    found: Any = torch.ops
    for part in name.split("."):
        found = None if part.startswith("__") and not name.startswith("aten.") else getattr(found, part, None)
    if not isinstance(found, OpOverload) or str(found).startswith(_FILE_OPERATORS):
        raise ArtifactError(
            f"the artifact calls {name}, which is not an operator that it may call here",
            help="import the library that defines the operator before loading, or upgrade torch",
        )
    return found


def _unstorable(problem: str) -> ArtifactError:
    return ArtifactError(
        f"the model's graph {problem}, which cannot be saved", help="rewrite it with torch's operators"
    )
