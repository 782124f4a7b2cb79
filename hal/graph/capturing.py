"""Capturing a flat module with torch.export."""

from __future__ import annotations

import keyword
import logging
import re
from contextlib import ExitStack, nullcontext
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hal import torch_internals
from hal.errors import CompileTimeoutError, HalError, summarize
from hal.graph.assertions import asserting_on_numbers
from hal.graph.graph import Graph, Weight
from hal.graph.layers import repeated_layers
from hal.graph.operators import is_statistic
from hal.graph.refusals import export_error, export_refusal, unfollowable_write
from hal.graph.repeats import Repeats
from hal.graph.slices import push_slices_back
from hal.graph.stand_ins import restore_operators, stand_ins, traceable_methods
from hal.graph.symbols import Symbols
from hal.graph.tracing import Tracing, decomposition_table, inline_effects, undisturbed
from hal.graph.unrolling import unroll
from hal.model.eager import observed
from hal.model.frames import model_frames
from hal.model.isolation import patched
from hal.model.shadow import shadow, slots
from hal.model.tensors import inner_names, leaves_of, view_of
from hal.stages import stage

log = logging.getLogger("hal")

_MANY_INPUTS = 16
_ABOUT_SIZES = {torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int}
"""Export leaves these in, though it has decompositions for them."""


def capture(
    module: nn.Module,
    inputs: Sequence[Tensor],
    input_names: Sequence[str],
    decompositions: Mapping[Any, Callable[..., Any] | None],
    saved: Graph | None = None,
    symbols: Symbols | None = None,
) -> Graph:
    """`module` in Core ATen, changed as `hal_decompositions` says: its `saved` graph if that is one, or an export.

    With `symbols`, the export has symbolic sizes.
    """
    with stage("export"), ExitStack() as patches:
        for patch in torch_internals.export_savings(symbols is not None, all(tensor.is_cpu for tensor in inputs)):
            patches.enter_context(patched(*patch))
        if not all(tensor.is_cpu for tensor in inputs):  # A GPU's fused attention would tie the graph to that device.
            patches.enter_context(sdpa_kernel(SDPBackend.MATH))
        table = decomposition_table(decompositions)
        if saved is not None and _fits(saved, module, table):
            return saved
        mode = Tracing(stand_ins(table))
        try:
            with undisturbed():
                program = _decomposed(module, inputs, mode, symbols, table)
        except HalError:
            raise
        except Exception as error:
            raise export_error(error, module, mode.called) from error
        return _as_graph(program, module, tuple(input_names))


def _fits(saved: Graph, module: nn.Module, table: Any) -> bool:
    """It may have been saved for another backend or precision."""
    dtypes = all(node.meta["val"].dtype == w.read(module).dtype for node, w in zip(saved.arguments, saved.weights))
    branches = [branch for branch in saved.module.modules() if isinstance(branch, fx.GraphModule)]
    operators = {node.target for branch in branches for node in branch.graph.nodes} - _ABOUT_SIZES
    return dtypes and not any(op in table for op in operators if isinstance(op, torch_internals.OpOverload))


class _Nameless(nn.Module):
    """Hides a module's tree from the tracer, which then takes its weights as constants."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._forward = module.forward

    def forward(self, *inputs: Tensor) -> Any:
        return self._forward(*inputs)


def _decomposed(module: nn.Module, inputs: Sequence[Tensor], mode: Tracing, symbols: Symbols | None, table: Any) -> Any:
    """With each repeated layer traced once. If that fails, an export of every layer works, or says why not."""

    def export(mode: Tracing | None, once: bool = False) -> Any:
        with patched(*torch_internals.FRAME_FILTER, lambda tracer, stack: model_frames(stack)):
            return _export(module, inputs, mode, symbols, once)

    if any(repeated_layers(module)):
        try:
            program = export(mode, once=True).run_decompositions(table)
            unroll(program.graph_module)
            return program
        except CompileTimeoutError:
            raise
        except Exception as error:
            log.info("each layer is traced by itself: %s", summarize(error))
    return observed(lambda watch: export(mode if watch else None)).run_decompositions(table)


def _export(
    module: nn.Module, inputs: Sequence[Tensor], mode: Tracing | None, symbols: Symbols | None, once: bool
) -> Any:
    throwaway = shadow(module)  # Tracing leaves fake tensors in whatever the model caches.
    forward = Repeats(throwaway).forward if once else throwaway.forward

    def traceable(*inputs: Tensor) -> Any:
        if once and symbols and len(inputs) > _MANY_INPUTS:  # A decoder's cache: symbolic keys are dear, and few recur.
            torch_internals.stop_caching_results(inputs[0])
        watching = symbols and symbols.watching(module, inputs, lambda: bool(mode and mode.in_torch))
        with watching or nullcontext(), mode or nullcontext(), asserting_on_numbers(), traceable_methods():
            return forward(*inputs)

    vars(throwaway)["forward"] = traceable
    # torch.fx pastes names into Python source without escaping them.
    parts = {part for name in (*slots(module), *dict(module.named_modules())) for part in name.split(".")}
    if any(keyword.iskeyword(part) or not re.fullmatch(r"[\w -]*", part) for part in parts):
        throwaway = _Nameless(throwaway.requires_grad_(False))
    varying = (tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in symbols.dims),) if symbols else None
    examples = tuple(tensor.detach() for tensor in inputs)  # Export leaves its marks on them.
    return torch.export.export(throwaway, examples, dynamic_shapes=varying, strict=False)


def _as_graph(program: Any, module: nn.Module, input_names: tuple[str, ...]) -> Graph:
    signature, graph = program.graph_signature, program.graph
    restore_operators(program.graph_module)
    inline_effects(graph)
    _keep_user_results(graph, signature.output_specs)
    objects = [program.constants.get(spec.target) for spec in signature.input_specs if spec.kind.name == "CUSTOM_OBJ"]
    if objects:
        own_generator = any("Generator" in repr(each) for each in objects)
        cause = "draws from a torch.Generator of its own" if own_generator else "uses a TorchScript object"
        raise export_refusal(
            module, f"it {cause}", "draw without generator=..." if own_generator else "remove that object"
        )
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
    push_slices_back(graph)
    return Graph(fx.GraphModule(program.graph_module, graph), tuple(weights), input_names)


def _by_exported_name(module: nn.Module) -> dict[str, tuple[str, Tensor]]:
    """The module's ordinary tensors with their own names. Export takes wrappers apart, as parametrizations."""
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
