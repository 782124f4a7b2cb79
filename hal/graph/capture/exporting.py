"""Capturing a flat module with torch.export."""

from __future__ import annotations

import keyword
import logging
import re
from contextlib import nullcontext
from typing import Any, Sequence

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hal._torch.eager import OpOverload
from hal._torch.tracing import confined_library_switches, export_stage, filter_stack_traces, stop_caching_results
from hal.errors import CompileTimeoutError, summarize
from hal.frontend.eager import observed
from hal.frontend.frames import model_frames
from hal.frontend.shadow import shadow, slots
from hal.frontend.tensors import inner_names, leaves_of, view_of
from hal.graph.capture.assertions import asserting_on_numbers
from hal.graph.capture.stand_ins import restore_operators, stand_ins, traceable_methods
from hal.graph.capture.symbols import Symbols
from hal.graph.capture.tracing import (
    OWN_GENERATOR,
    Decompositions,
    Tracing,
    decomposition_table,
    explaining_failures,
    export_refusal,
    inline_effects,
    undisturbed,
    unfollowable_write,
)
from hal.graph.graph import Graph, Weight
from hal.graph.nodes import graph_modules, is_statistic
from hal.graph.passes.repeats.templates import Repeats, repeated_layers
from hal.graph.passes.repeats.unrolling import unroll
from hal.graph.passes.slices import push_slices_back

log = logging.getLogger("hal")

_MANY_INPUTS = 16
_SIZE_OPERATORS = {torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int}
"""Export leaves these operators in a graph, though it has decompositions for them."""


def capture(
    module: nn.Module,
    inputs: Sequence[Tensor],
    input_names: Sequence[str],
    decompositions: Decompositions,
    saved: Graph | None = None,
    symbols: Symbols | None = None,
) -> Graph:
    """Export `module` to Core ATen, changed by `decompositions`; or return the `saved` graph, if that fits.

    With `symbols`, the export has symbolic sizes.
    """
    on_cpu = all(tensor.is_cpu for tensor in inputs)  # A GPU's fused attention would tie the graph to that device.
    kernels = confined_library_switches() if on_cpu else sdpa_kernel(SDPBackend.MATH)
    with export_stage(inputs, symbols is not None), kernels:
        table = decomposition_table(decompositions)
        if saved is not None and _fits(saved, module, table):
            return saved
        mode = Tracing(stand_ins(table))
        with explaining_failures(module, mode.called), undisturbed():
            program = _decomposed(module, inputs, mode, symbols, table)
        return _as_graph(program, module, tuple(input_names))


def _fits(saved: Graph, module: nn.Module, table: Any) -> bool:
    """Whether a saved graph has these dtypes and decompositions. It may be for another backend or precision."""
    dtypes = all(node.meta["val"].dtype == w.read(module).dtype for node, w in zip(saved.arguments, saved.weights))
    operators = {node.target for part in graph_modules(saved.module) for node in part.graph.nodes} - _SIZE_OPERATORS
    return dtypes and not any(op in table for op in operators if isinstance(op, OpOverload))


class _WithoutNames(nn.Module):
    """Hides a module's tree from the tracer, which then takes its weights as constants."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._forward = module.forward

    def forward(self, *inputs: Tensor) -> Any:
        return self._forward(*inputs)


def _decomposed(module: nn.Module, inputs: Sequence[Tensor], mode: Tracing, symbols: Symbols | None, table: Any) -> Any:
    """Export with each repeated layer traced once. If that fails, trace every layer, which gives the right error."""
    if any(repeated_layers(module)):
        try:
            program = _export(module, inputs, mode, symbols, once=True).run_decompositions(table)
            unroll(program.graph_module)
            return program
        except CompileTimeoutError:
            raise
        except Exception as error:
            log.info("each layer is traced by itself: %s", summarize(error))
    program = observed(lambda watch: _export(module, inputs, mode if watch else None, symbols, once=False))
    return program.run_decompositions(table)


def _export(
    module: nn.Module, inputs: Sequence[Tensor], mode: Tracing | None, symbols: Symbols | None, once: bool
) -> Any:
    throwaway = shadow(module)  # Tracing leaves fake tensors in whatever the model caches.
    forward = Repeats(throwaway).forward if once else throwaway.forward

    def traceable(*inputs: Tensor) -> Any:
        filter_stack_traces(model_frames)
        if once and symbols and len(inputs) > _MANY_INPUTS:  # Each has its own symbols, so cache hits are rare.
            stop_caching_results(inputs[0])
        watching = symbols and symbols.watching(module, inputs, lambda: bool(mode and mode.in_torch))
        with watching or nullcontext(), mode or nullcontext(), asserting_on_numbers(), traceable_methods():
            return forward(*inputs)

    vars(throwaway)["forward"] = traceable
    # torch.fx pastes names into Python source without escaping them.
    parts = {part for name in (*slots(module), *dict(module.named_modules())) for part in name.split(".")}
    if any(keyword.iskeyword(part) or not re.fullmatch(r"[\w -]*", part) for part in parts):
        throwaway = _WithoutNames(throwaway.requires_grad_(False))
    varying = (tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in symbols.dims),) if symbols else None
    examples = tuple(tensor.detach() for tensor in inputs)  # Export sets attributes on its inputs.
    return torch.export.export(throwaway, examples, dynamic_shapes=varying, strict=False)


def _as_graph(program: Any, module: nn.Module, input_names: tuple[str, ...]) -> Graph:
    signature, graph = program.graph_signature, program.graph
    restore_operators(program.graph_module)
    inline_effects(graph)
    _keep_user_results(graph, signature.output_specs)
    objects = [program.constants.get(spec.target) for spec in signature.input_specs if spec.kind.name == "CUSTOM_OBJ"]
    if any("Generator" in repr(each) for each in objects):
        raise export_refusal(module, *OWN_GENERATOR)
    if objects:
        raise export_refusal(module, "it uses a TorchScript object", "remove that object")
    weights = _take_weights(program, module)
    push_slices_back(graph)
    return Graph(fx.GraphModule(program.graph_module, graph), weights, input_names)


def _take_weights(program: Any, module: nn.Module) -> tuple[Weight, ...]:
    """Keep one placeholder for each weight that the graph uses, and return where each weight is read from."""
    signature, graph = program.graph_signature, program.graph
    tensors = _by_exported_name(module)
    names = {view_of(tensor): name for name, tensor in reversed(tensors.values())}
    weights = []
    first_use: dict[Any, fx.Node] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs):
        if spec.kind.name == "TOKEN":
            graph.erase_node(node)
        if spec.kind.name in ("USER_INPUT", "TOKEN"):
            continue
        name, tensor = tensors.get(spec.target) or (spec.target, program.constants[spec.target])
        constant, view = None if spec.target in tensors else tensor, view_of(tensor)
        if view in first_use:
            node.replace_all_uses_with(first_use[view])
        if not node.users:
            graph.erase_node(node)
            continue
        first_use[view] = node
        # A weight that is reached through a closure looks like a constant, but must follow new weights.
        reached = constant is not None and view in names
        weights.append(Weight(names[view]) if reached else Weight(name, constant))
    return tuple(weights)


def _by_exported_name(module: nn.Module) -> dict[str, tuple[str, Tensor]]:
    """By export's name, each ordinary tensor with hal's name. Export unwraps subclasses as parametrizations."""
    found = {}
    for name, slot in slots(module, repeats=True).items():
        unwrapped = f"{name[: -len(slot.key)]}parametrizations.{slot.key}.original"
        for index, leaf in enumerate(leaves_of(name, slot.tensor).items()):
            found[f"{unwrapped}{index}" if inner_names(slot.tensor) else name] = leaf
    return found


def _keep_user_results(graph: fx.Graph, specs: Sequence[Any]) -> None:
    output = graph.output_node()
    results: Any = output.args[0]
    for result, spec in zip(results, specs):
        if spec.kind.name not in ("USER_OUTPUT", "TOKEN") and not is_statistic(result):
            raise unfollowable_write(spec.target)
    output.args = (tuple(result for result, spec in zip(results, specs) if spec.kind.name == "USER_OUTPUT"),)
