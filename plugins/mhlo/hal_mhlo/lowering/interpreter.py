"""Walking a captured graph, and lowering each node to primitives."""

from __future__ import annotations

import logging
import operator
from dataclasses import replace
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map, tree_map_only

from hal import CompileError
from hal.graph import Graph, draws_numbers, unsupported
from hal.plugin import Request, stage, summarize
from hal_mhlo.devices.listing import machine_of
from hal_mhlo.interface import Check, Interface
from hal_mhlo.kernels.specs import host_cpu
from hal_mhlo.lowering import limits, preparing, primitives, scalars
from hal_mhlo.lowering.dispatch import RULES, Dispatcher, on_cpu
from hal_mhlo.lowering.tracing import Target, Tracer, Unsupported, Value, is_constant, leaves
from hal_mhlo.options import has_kernels, route_of
from hal_mhlo.passes.atomic import update_atomically
from hal_mhlo.passes.pipeline import optimize
from hal_mhlo.rules import bounded, higher_order, randomness, strides
from hal_mhlo.rules.bounded.tensors import Bounded, among, open_dims
from hal_mhlo.targets.exactness import SMOOTH, sensitive_nodes
from hal_mhlo.targets.expansions import expansions_for

log = logging.getLogger("hal.mhlo")


class _Unknown:
    """The result of a node that could not be lowered, where not even its shape is known."""


class _Consequence(Unsupported):
    """A node takes an `_Unknown`."""


def kept_whole() -> list[Any]:
    """The operators that export must not decompose: chiefly those that have a rule."""
    return [op for op in (*RULES, *SMOOTH) if isinstance(op, torch._ops.OpOverload)]


def lower_request(request: Request, prepare: bool = True) -> tuple[fx.Graph, Interface]:
    """The request's graph as primitives, or an `UnsupportedOperatorError` that lists every node which cannot be.

    Without `prepare`, the program takes the weights as they are.
    """
    graph, machine = request.graph(), machine_of(request)
    target = Target(
        *route_of(request),
        on_cpu=machine.kind == "cpu",
        bfloat16=request.config.precision == "bfloat16",
        winograd=request.options.winograd,
        lent=request.lends_weights,
        shaders=machine.runs_shaders,
        has_float64="float64" not in machine.lacks,
        kernels=host_cpu() if prepare and has_kernels(request) else None,
        quantized=request.config.quantize is not None,
    )
    tracer = Tracer(Dispatcher(), target, expansions_for(target))
    tracer.sensitive = sensitive_nodes(graph.module.graph)
    with stage("lower"), tracer.active():
        lowered, interface = _lower_graph(graph, tracer, prepare, request.carried if request.atomic else ())
    if refused := limits.refusals(lowered, machine) if prepare else {}:
        if None in refused:
            raise CompileError(f"a result cannot be passed through: {refused[None]}", help="use another device")
        raise unsupported("mhlo", {node: refused[node] for node in graph.module.graph.nodes if node in refused})
    return lowered, interface


def _lower_graph(
    graph: Graph, tracer: Tracer, prepare: bool, atomic: Sequence[tuple[int, int]]
) -> tuple[fx.Graph, Interface]:
    placeholders = graph.module.graph.find_nodes(op="placeholder")
    arguments = [_stand_in(tracer, node.meta["val"]) for node in placeholders]
    count = len(graph.weights)
    weights = {value.node: {"weight": i} for i, value in enumerate(arguments[:count]) if isinstance(value, Value)}
    for node in weights:
        node.meta["fixed"] = True
    failures: dict[fx.Node, str] = {}
    results = _Walker(tracer, failures).run(graph.module, arguments)
    for result in among(results):
        failures.setdefault(result.origin, "its shape depends on values, and so does a result's")
    if failures:
        raise unsupported("mhlo", failures)
    if any(isinstance(result, _Unknown) for result in results):
        raise CompileError("a result has a type that the mhlo backend lacks", help="return tensors of ordinary dtypes")

    tracer.place = None
    outputs, flags = [tracer.value_of(tracer.node_of(result)) for result in results if result.numel()], None
    if tracer.guards:
        flags = tracer.lift(
            primitives.concatenate([Value(tracer, node, [1], torch.int32) for node in tracer.guards], 0)
        )
    if atomic:
        before = {tracer.node_of(results[new]): tracer.value_of(arguments[count + old].node) for old, new in atomic}
        outputs = update_atomically(outputs, before, flags)
    outputs += [] if flags is None else [flags]
    tracer.graph.output(tuple(value.node for value in optimize(outputs, tracer.target)))
    _prune(tracer.graph)
    used = {node: tensor for node, tensor in tracer.constants.items() if node.users}
    constants = [*used.values()]
    resident: dict[fx.Node, Any] = {**weights, **{node: {"constant": i} for i, node in enumerate(used)}}
    if prepare:
        resident.update(preparing.hoist(tracer.graph, resident, constants))
        _prune(tracer.graph)
    kernels = {node: spec for spec, node in tracer.kernels.items() if node.users}
    resident.update({node: {"kernel": number} for number, node in enumerate(kernels)})
    resident = {node: recipe for node, recipe in resident.items() if node.users}
    inputs = {value.node: index for index, value in enumerate(arguments[count:]) if isinstance(value, Value)}
    _order_arguments(tracer.graph, [*resident, *inputs, *tracer.draws])
    return tracer.graph, Interface(
        [*resident.values()],
        constants,
        [*inputs.values()],
        [*tracer.draws.values()],
        [torch.empty(result.shape, dtype=result.dtype, device="meta") for result in results],
        [
            Check(each.message, each.is_index, each.place.name if each.place else None)
            for each in tracer.guards.values()
        ],
        [*kernels.values()],
    )


def _prune(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)


class _Walker:
    """After a node fails, it goes on with a stand-in for the result, so that one run finds every failure."""

    def __init__(self, tracer: Tracer, failures: dict[fx.Node, str] | None) -> None:
        self._tracer = tracer
        self._failures = failures
        self._values: dict[fx.Node, Any] = {}

    def run(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        remaining = iter(arguments)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._values[node] = next(remaining)
            elif node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                self._values[node] = self._attempt(node)
        return fx.node.map_arg(module.graph.output_node().args[0], self._values.__getitem__)

    def _attempt(self, node: fx.Node) -> Any:
        expected = node.meta.get("val")
        if self._failures is not None:  # In a body, the place is the loop or the branch that holds it.
            self._tracer.place = node
        try:
            return _conform(self._lower(node), expected)
        except Exception as error:
            if self._failures is None:
                raise
            if not isinstance(error, Unsupported):
                log.debug("lowering %s failed", node.target, exc_info=True)
            # Arithmetic on the sizes of what has failed already is no news to the user.
            if not isinstance(error, _Consequence) or any(isinstance(leaf, Tensor) for leaf in leaves(expected)):
                self._failures[node] = str(error) if isinstance(error, Unsupported) else summarize(error)
            for operand in among([self._values[each] for each in node.all_input_nodes]):
                self._failures.setdefault(
                    operand.origin, f"its shape depends on values, which {node.target} cannot take"
                )
            return tree_map(lambda leaf: _stand_in(self._tracer, leaf), expected)

    def _lower(self, node: fx.Node) -> Any:
        op: Any = node.target
        args: Any = fx.node.map_arg(node.args, self._values.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, self._values.__getitem__)
        if op is operator.getitem and not isinstance(args[0], _Unknown):
            if args[0][args[1]] is None and node.users and self._failures is not None:
                self._failures[node.all_input_nodes[0]] = "a result that only its gradient needs has no lowering"
                return _stand_in(self._tracer, node.meta["val"])
            return args[0][args[1]]
        if any(isinstance(leaf, _Unknown) for leaf in leaves((args, kwargs))):
            raise _Consequence("its operand has a shape that depends on values, or a type that the backend lacks")
        if bounded.is_needed(op, args, kwargs, node.meta.get("val")):
            return bounded.lower(op, args, on_cpu(kwargs), node.meta.get("val"))
        if isinstance(op, torch._ops.HigherOrderOperator):
            return higher_order.lower(op, tree_map_only(fx.GraphModule, self._callable, args), kwargs, node.meta["val"])
        if not hasattr(op, "_schema"):
            return scalars.apply(op, args)
        if op in strides.OPERATORS:
            return strides.lower(node, self._values)
        if draws_numbers(op, args, kwargs):
            return randomness.lower(self._tracer, op, args, kwargs, node.meta["val"])
        if is_constant((args, kwargs)) and op.namespace in ("aten", "prims"):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._as_in_eager)
            constant = op(*args, **on_cpu(kwargs))
            # Uninitialized memory would make the program differ from one compilation to the next.
            return constant.zero_() if "empty" in op.name() else constant
        return self._tracer.apply(op, args, on_cpu(kwargs))

    def _as_in_eager(self, node: fx.Node) -> Any:
        """A number that export took to depend on values is a 0-d tensor here, even where it proves constant."""
        value = self._values[node]
        return (
            value.item() if isinstance(value, Tensor) and not isinstance(node.meta.get("val", value), Tensor) else value
        )

    def _callable(self, module: fx.GraphModule) -> Callable[..., Any]:
        return lambda *arguments: _Walker(self._tracer, None).run(module, arguments)


def _conform(result: Any, expected: Any) -> Any:
    """Hold a lowering to the shape that export recorded, and round it to the dtype."""
    if isinstance(expected, (list, tuple)):
        return [_conform(item, like) for item, like in zip(result, expected)]
    if isinstance(result, Bounded):
        padded = primitives.convert(result.padded, expected.dtype)
        return replace(result, padded=padded)
    if not isinstance(expected, Tensor) or not isinstance(result, Tensor):
        return result
    if expected.layout != torch.strided:
        raise Unsupported("its result is sparse")
    if result.shape != expected.shape:
        if expected.numel() == 0:
            return torch.empty(expected.shape, dtype=expected.dtype)
        raise Unsupported(f"its lowering has the shape {list(result.shape)}, not {list(expected.shape)}")
    return primitives.convert(result, expected.dtype)


def _stand_in(tracer: Tracer, example: Any) -> Any:
    if isinstance(example, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return tracer.argument("number", (), scalars.DTYPES[type(example)])
    if not isinstance(example, Tensor):
        return example
    dtype = example.dtype.to_real() if example.is_complex() else example.dtype
    if open_dims(example) or example.layout != torch.strided or dtype not in primitives.DTYPES:
        return _Unknown()
    if example.numel() == 0:
        return torch.empty(example.shape, dtype=example.dtype)
    return tracer.argument("argument", example.shape, example.dtype)


def _order_arguments(graph: fx.Graph, arguments: list[fx.Node]) -> None:
    for node in set(graph.find_nodes(op="placeholder")).difference(arguments):
        graph.erase_node(node)
    for node in reversed(arguments):
        first = next(iter(graph.nodes))
        if first is not node:
            first.prepend(node)
