"""Lowering a request: its graph is interpreted, then optimized, and then its weights are prepared."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, fx

from hal import CompileError
from hal.graph import Graph, unsupported
from hal.plugin import Request, stage
from hal_mhlo.devices.listing import machine_of
from hal_mhlo.expansions.table import expansions_for
from hal_mhlo.frontend import limits
from hal_mhlo.frontend.interpreter import Interpreter, Unknown, stand_in
from hal_mhlo.frontend.optimizing import optimize
from hal_mhlo.frontend.sensitivity import SMOOTH, sensitive_nodes
from hal_mhlo.interface import Check, Interface
from hal_mhlo.kernels.specs import Kernels, host_cpu
from hal_mhlo.lowering.dispatch import RULES, Dispatcher
from hal_mhlo.lowering.preparing import Recipe, hoist
from hal_mhlo.lowering.primitives import concatenate
from hal_mhlo.lowering.tracing import Target, Tracer, Value
from hal_mhlo.options import calls_cudnn, has_kernels, route_of
from hal_mhlo.passes.atomic import update_atomically
from hal_mhlo.rules.bounded.tensors import among


def kept_whole() -> list[Any]:
    """The operators that export must not decompose: chiefly those that have a rule."""
    return [op for op in (*RULES, *SMOOTH) if isinstance(op, torch._ops.OpOverload)]


def lower_request(request: Request, prepare: bool = True) -> tuple[fx.Graph, Interface]:
    """The request's graph as primitives, or an `UnsupportedOperatorError` that lists every node which cannot be.

    Without `prepare`, the program takes the weights as they are.
    """
    graph, machine = request.graph(), machine_of(request)
    is_nvidia = machine.kind == "cuda" and route_of(request).runtime == "xla"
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
        is_nvidia=is_nvidia,
        tf32=is_nvidia and request.config.precision == "tf32",
        cudnn=machine.compute_capability if calls_cudnn(request) else 0,
        decodes=request.generates and not request.runs_seldom,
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
    arguments = [stand_in(tracer, node.meta["val"]) for node in graph.arguments]
    count = len(graph.weights)
    weights = {value.node: {"weight": i} for i, value in enumerate(arguments[:count]) if isinstance(value, Value)}
    for node in weights:
        node.meta["fixed"] = True
    results = _interpret(graph, tracer, arguments)
    _add_outputs(tracer, results, [(arguments[count + old], results[new]) for old, new in atomic])
    resident, constants, kernels = _resident_arguments(tracer, weights, prepare)
    inputs = {value.node: index for index, value in enumerate(arguments[count:]) if isinstance(value, Value)}
    _order_arguments(tracer.graph, [*resident, *inputs, *tracer.draws])
    guards = tracer.guards.values()
    return tracer.graph, Interface(
        [*resident.values()],
        constants,
        [*inputs.values()],
        [*tracer.draws.values()],
        [torch.empty(result.shape, dtype=result.dtype, device="meta") for result in results],
        [Check(each.message, each.is_index, each.place.name if each.place else None) for each in guards],
        kernels,
    )


def _interpret(graph: Graph, tracer: Tracer, arguments: Sequence[Any]) -> Any:
    """The graph's results as values; or raise, with every node that has no lowering."""
    failures: dict[fx.Node, str] = {}
    results = Interpreter(tracer, failures).run(graph.module, arguments)
    for result in among(results):
        failures.setdefault(result.origin, "its shape depends on values, and so does a result's")
    if failures:
        raise unsupported("mhlo", failures)
    if any(isinstance(result, Unknown) for result in results):
        raise CompileError("a result has a type that the mhlo backend lacks", help="return tensors of ordinary dtypes")
    return results


def _add_outputs(tracer: Tracer, results: Sequence[Tensor], atomic: Sequence[tuple[Value, Tensor]]) -> None:
    """Optimize the results and the guards' flags, and end the graph. `atomic` pairs state with its next value."""
    tracer.place = None
    outputs, flags = [tracer.value_of(tracer.node_of(result)) for result in results if result.numel()], None
    if tracer.guards:
        flags = tracer.lift(concatenate([Value(tracer, node, [1], torch.int32) for node in tracer.guards], 0))
    if atomic:
        before = {tracer.node_of(new): tracer.value_of(old.node) for old, new in atomic}
        outputs = update_atomically(outputs, before, flags)
    outputs += [] if flags is None else [flags]
    tracer.graph.output(tuple(value.node for value in optimize(outputs, tracer.target)))
    _prune(tracer.graph)


def _resident_arguments(
    tracer: Tracer, weights: Mapping[fx.Node, Recipe], prepare: bool
) -> tuple[dict[fx.Node, Recipe], list[Tensor], Kernels]:
    """The recipe of each argument that stays on the device; and the constants and kernels that the recipes name."""
    used = {node: tensor for node, tensor in tracer.constants.items() if node.users}
    constants = [*used.values()]
    resident = {**weights, **{node: {"constant": i} for i, node in enumerate(used)}}
    if prepare:
        resident.update(hoist(tracer.graph, resident, constants))
        _prune(tracer.graph)
    kernels = {node: spec for spec, node in tracer.kernels.items() if node.users}
    resident.update({node: {"kernel": number} for number, node in enumerate(kernels)})
    return {node: recipe for node, recipe in resident.items() if node.users}, constants, [*kernels.values()]


def _prune(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)


def _order_arguments(graph: fx.Graph, arguments: list[fx.Node]) -> None:
    for node in set(graph.find_nodes(op="placeholder")).difference(arguments):
        graph.erase_node(node)
    for node in reversed(arguments):
        first = next(iter(graph.nodes))
        if first is not node:
            first.prepend(node)
