"""A model's forward and backward as one graph, by PyTorch's joint tracing."""

from __future__ import annotations

import inspect
import operator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Collection, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from hal._torch import autograd
from hal._torch.autograd import is_backward
from hal.frontend.eager import observed
from hal.frontend.frames import module_at, source_at
from hal.graph.capture.assertions import asserting_on_numbers
from hal.graph.capture.refusals import OWN_GENERATOR, explaining_failures, export_refusal, unfollowable_write
from hal.graph.capture.stand_ins import averaging_batch_norm, stand_ins_with_gradients, traceable_methods
from hal.graph.capture.tracing import (
    Decompositions,
    Tracing,
    decomposition_table,
    export_stage,
    inline_effects,
    undisturbed,
)
from hal.graph.editing import add_argument, ancestors, descendants
from hal.graph.graph import Graph, Weight
from hal.graph.nodes import (
    example_of,
    examples_of,
    is_static_tensor,
    is_statistic,
)
from hal.jobs.train.graphs.backward_rules import backward_rules
from hal.jobs.train.graphs.marks import Marks, ResultInfo, Write, take_marks
from hal.jobs.train.graphs.noise import Draw, hoist_draws, is_random
from hal.jobs.train.source import Function, plain_kernels


@dataclass(frozen=True)
class Joint:
    """The graph's arguments are the keys of `constants`, the `primals`, the keys of `draws` and the `grad_outputs`."""

    module: fx.GraphModule
    constants: Mapping[fx.Node, Tensor]
    primals: Sequence[fx.Node]
    """The call's tensors, and then the model's."""
    draws: Mapping[fx.Node, Draw]
    grad_outputs: Mapping[int, fx.Node]
    """For each result that has a gradient, by its place: the gradient of the caller's loss by that result."""
    results: Sequence[fx.Node]
    gradients: Mapping[int, fx.Node]
    """By the primal's place."""
    info: Mapping[int, ResultInfo]
    """For each result that has a gradient, by its place. A result comes after those that it is computed from."""
    intermediates: Mapping[int, fx.Node]
    """For each result that others are computed from, by its place: its whole gradient, theirs included."""
    writes: Mapping[int, Write]
    """By the primal's place. Each adds an argument to the graph."""
    returned_primals: Mapping[int, int]
    """For a result that is one of the model's parameters, the place of that primal."""

    @property
    def draws_by_itself(self) -> bool:
        """Whether some random numbers are not among its arguments."""
        return any(map(is_random, self.module.graph.nodes))

    def outputs_of_backward(self) -> list[fx.Node]:
        """All that some backward may have to compute."""
        return [*self.gradients.values(), *self.intermediates.values(), *(each.new for each in self.writes.values())]

    def in_order_of_gradients(self) -> list[int]:
        """The primals that have one, as the backward reaches them. A compiler that follows it holds little at once."""
        order = {node: index for index, node in enumerate(self.module.graph.nodes)}
        return sorted(self.gradients, key=lambda place: order[self.gradients[place]])


def trace_joint(function: Function, primals: Sequence[Tensor], decompositions: Decompositions) -> Joint:
    """Trace to Core ATen, changed by `decompositions`. Each primal that requires a gradient gets one."""
    with export_stage(primals, symbolic=False):
        table = dict(decomposition_table({**backward_rules(), **decompositions}).items())
        mode = _Locating(function)
        with explaining_failures(function.model, mode.called), undisturbed(), plain_kernels():
            joint = observed(lambda watch: _trace(function, primals, table, mode if watch else None))
        _refuse_unusual(joint, function.model)
        return joint


class _Locating(Tracing):
    """Notes where in the model each node comes from."""

    def __init__(self, function: Function) -> None:
        super().__init__(stand_ins_with_gradients())
        self._function = function
        self._uniform: list[Tensor] = []
        self.places: list[tuple[str, str]] = []
        self.marks = Marks()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("lt", "__lt__") and self._is_never_below(*args):
            return False
        if function is Tensor.register_hook:
            return self.marks.register_hook(*args, **(kwargs or {}))
        frame = inspect.currentframe()
        self.places.append((module_at(frame, self._function.module_names), source_at(frame)))
        fx.traceback.set_stack_trace([str(len(self.places) - 1)])
        result = super().__torch_function__(function, types, args, kwargs)
        self._uniform += [result] if function is torch.rand and not result.dim() else []
        return result

    def _is_never_below(self, x: Tensor, bound: Any = None) -> bool:
        """Layer drop branches on `torch.rand([]) < chance` even where the chance is 0."""
        return isinstance(bound, (int, float)) and bound <= 0 and any(x is each for each in self._uniform)


def _trace(function: Function, primals: Sequence[Tensor], table: Any, mode: _Locating | None) -> Joint:
    marks, returned = Marks(), {}

    def forward(*tensors: Tensor) -> list[Tensor]:
        nonlocal marks, returned
        bound, marks = function.bound(tensors), Marks()  # The tracer calls this twice.
        if mode is not None:
            mode.marks = marks
        grad_mode = torch.enable_grad() if function.has_gradients else torch.no_grad()
        with grad_mode, mode or nullcontext(), asserting_on_numbers(), traceable_methods(), averaging_batch_norm():
            results = bound.compute()
        marks.after_forward(results, bound.held)
        parameters = {id(tensor): place for place, tensor in enumerate(tensors) if tensor.requires_grad}
        returned = {place: parameters[id(result)] for place, result in enumerate(results) if id(result) in parameters}
        # So that no result is a view, and each grad_output is contiguous.
        return [result.clone(memory_format=torch.contiguous_format) for result in bound.converted(results)]

    module, tokens, written = autograd.trace_joint(forward, primals, table)
    graph, count = module.graph, len(function.result_names)
    arguments = graph.find_nodes(op="placeholder")[tokens:]
    inline_effects(graph)
    writes = graph.output_node().args[0][tokens : tokens + written]
    if not all(is_statistic(node, arguments) for node in writes):
        raise unfollowable_write("one that it leaves alone in eager")
    intermediates, backward_writes = take_marks(graph, arguments, function.names)
    _locate(graph, getattr(mode, "places", []))
    constants, draws = _lift_constants(module), hoist_draws(graph)
    outputs: Any = graph.output_node().args[0][tokens:]
    grad_outputs = dict(zip(sorted(marks.results), arguments[len(primals) :]))
    gradients = {
        place: node for place, node in enumerate(outputs[written + count :][: len(primals)]) if node is not None
    }
    results = outputs[written : written + count]
    return Joint(
        module,
        constants,
        arguments[: len(primals)],
        draws,
        grad_outputs,
        results,
        gradients,
        marks.results,
        intermediates,
        backward_writes,
        returned,
    )


def _refuse_unusual(joint: Joint, model: nn.Module) -> None:
    if any(tensor.requires_grad for tensor in joint.constants.values()):
        cause = "it uses a tensor that requires a gradient, but is neither an argument nor one of its parameters"
        raise export_refusal(model, cause, "register it, as in an nn.ParameterList")
    if not all(map(is_static_tensor, joint.grad_outputs.values())):
        cause = "the shape of a result that has a gradient depends on values"
        raise export_refusal(model, cause, "return a mask beside the whole tensor")
    attributes = (
        operator.attrgetter(node.target)(joint.module) for node in joint.module.graph.find_nodes(op="get_attr")
    )
    if any(isinstance(each, torch.Generator) for each in attributes):
        raise export_refusal(model, *OWN_GENERATOR)
    if any(getattr(example_of(node), "is_sparse", False) for node in joint.module.graph.nodes):
        raise export_refusal(model, "its gradients are sparse", "use sparse=False")


def _locate(graph: fx.Graph, places: Sequence[tuple[str, str]]) -> None:
    """Give each node its module and source line. One in the backward has those of the node whose gradient it is."""
    by_step: dict[Any, tuple[str, str]] = {}
    for node in graph.nodes:
        number, step = str(node.meta.get("stack_trace")), node.meta.get("seq_nr")
        place = by_step.get(step) if is_backward(node) else number.isdigit() and places[int(number)]
        node.meta = {"val": example_of(node), "place": place or ("", "")}
        if place:
            by_step.setdefault(step, place)


def _lift_constants(module: fx.GraphModule) -> dict[fx.Node, Tensor]:
    constants = {}
    for node in module.graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module)
        if isinstance(value, Tensor):
            with module.graph.inserting_before(node):
                argument = add_argument(module.graph, "constant", node.meta["val"])
            constants[argument] = value
            node.replace_all_uses_with(argument)
            module.graph.erase_node(node)
    return constants


def assertions(joint: Joint, forward_only: bool = False) -> list[fx.Node]:
    """The nodes that only check values, as of indices."""
    graph = joint.module.graph
    backward = descendants(graph, joint.grad_outputs.values()) if forward_only else ()
    checks = [node for node in graph.nodes if node.op == "call_function" and not examples_of(node)]
    return [node for node in checks if not node.users and node not in backward and _checks_values(node)]


def _checks_values(node: fx.Node) -> bool:
    return node.target is not operator.getitem and "_assert_tensor_metadata" not in str(node.target)


def as_graph(
    joint: Joint,
    arguments: Sequence[fx.Node],
    names: Sequence[str],
    results: Sequence[fx.Node],
    checks: Collection[fx.Node],
) -> Graph:
    """All that computes the results and the checks from the arguments. Its only weights are constants."""
    needed, graph = ancestors([*results, *checks]), fx.Graph()
    constants = [node for node in joint.constants if node in needed]
    copies = {node: add_argument(graph, node.name, example_of(node)) for node in (*constants, *arguments)}
    for node in joint.module.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.pop("original", None)
    graph.output(tuple(copies[node] for node in results))
    weights = tuple(Weight(node.name, joint.constants[node]) for node in constants)
    return Graph(fx.GraphModule(joint.module, graph), weights, tuple(names))
