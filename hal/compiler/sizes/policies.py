"""The size policies. Each captures a model once, with symbolic sizes, and gives a size plan."""

from __future__ import annotations

import itertools
import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Sequence, Tuple

import torch
from torch import nn

from hal._torch.tracing import OLDEST_FOR_GRAPHS
from hal.compiler.reference import Reference, run_reference
from hal.compiler.selection import Selection
from hal.compiler.sizes.small_sizes import Prober
from hal.config.schema import Config
from hal.errors import ArtifactError, CompileError, CompileTimeoutError, HalError, IncompatibleConfigError, suggest
from hal.frontend.calls import Binder, Call
from hal.frontend.domain import Constraint, Domain, Values, substituted, symbols_in
from hal.frontend.source import Source
from hal.frontend.tensors import blank, resized, spec_of
from hal.sizes.plan import Mode, SizePlan, Steps, rows_of, shapes_of
from hal.sizes.symbolic import SymbolicGraph, analysed, unpadded
from hal.stages import stage

if TYPE_CHECKING:
    from hal.graph import Graph

Place = Tuple[int, int]
"""A flat input's index, and one of its dimensions."""

_LONGEST = 2**31
_NO_LARGER = "the model takes no other size there, beside the other inputs"


def obstacle(selection: Selection, source: Source) -> str | None:
    """Why there can be no symbolic graph, whatever the call."""
    backend = selection.plugin.backend
    if backend.needs_model:
        return f"the {backend.name} backend compiles the model itself, not its graph"
    if source.why_fixed_sizes:
        return source.why_fixed_sizes
    if selection.plugin.implements("hal_batching"):
        return f"the {backend.name} backend splits batches itself"
    if torch.__version__ < OLDEST_FOR_GRAPHS:
        return f"symbolic sizes need torch {OLDEST_FOR_GRAPHS} or later"
    return None if selection.device else "there is no device"


def wants_plan(selection: Selection, source: Source, call: Call) -> bool:
    """Whether the call is to be captured with symbolic sizes."""
    config = selection.config
    if not (config.dynamic or config.buckets) or obstacle(selection, source):
        return False
    return source.live or source.symbolic(call) is not None


def padded_plan(reference: Reference, lengths: Steps | None = None) -> SizePlan:
    """hal pads the dimensions that the config lets vary. `lengths` overrides how all but the first are rounded.

    The plan is static if no symbolic graph serves the reference's call.
    """
    static = SizePlan(reference.call, reference.results, "static", reads=reference.run.reads)
    call, carried = reference.call, [index for index, _ in reference.results.carried]
    saved = reference.source.symbolic(call)
    if saved is not None:
        shapes = saved.domain.shapes
        places = [(i, dim) for i, shape in enumerate(shapes) for dim, size in enumerate(shape) if isinstance(size, str)]
    else:
        places = _varying(reference.selection.config, call, reference.source.binder)
    places = [(index, dim) for index, dim in places if index not in carried and call.tensors[index].shape[dim]]
    ones, gaps = [place for place in places if _size(call, place) == 1], list[Call]()
    try:
        while True:
            grown = _grown(reference, ones, gaps)
            dims = [place for place in places if _size(grown.call, place) > 1]
            if not dims:
                return replace(static, gaps=gaps, any_size=False)
            symbolic, more = _capture(grown, dims, [place for place in places if place not in dims], saved)
            if symbolic.domain.admits(shapes_of(call)):
                return _plan(reference, grown, symbolic, [*gaps, *more], lengths)
            gaps.append(grown.call)
            ones = _safe_to_grow(symbolic.domain, call, [place for place in ones if place in dims])
    except CompileTimeoutError:
        raise
    except (CompileError, ArtifactError) as error:
        return replace(static, why=error.message)


def exact_plan(reference: Reference, dims: Sequence[Sequence[int]]) -> SizePlan:
    """The job's caller pads, and keeps to a few sizes. `dims` has the varying dimensions of each flat argument.

    Each size is verified by itself, so sizes of 1 need no probe.
    """
    call, static = reference.call, SizePlan(reference.call, reference.results, "static", reads=reference.run.reads)
    saved = reference.source.symbolic(call)
    shapes = [
        [max(size, 2) if dim in own else size for dim, size in enumerate(t.shape)] for t, own in zip(call.tensors, dims)
    ]
    grown = call.with_tensors([blank(shape, t.dtype, t.device) for shape, t in zip(shapes, call.tensors)])
    try:
        graph, domain, _ = _traced(reference.selection, _flat_module(reference), grown, dims, saved)
    except CompileTimeoutError:
        raise
    except (CompileError, ArtifactError) as error:
        return replace(static, why=error.message)
    symbolic = saved
    if symbolic is None or graph is not symbolic.graph:
        example = domain.values(shapes)
        domain = domain._replace(constraints=tuple(c for c in domain.constraints if not _is_about_ones(c, example)))
        symbolic = unpadded(graph, _within(domain, saved.domain) if saved else domain, example)
    if not symbolic.domain.admits(shapes_of(call)):
        return replace(static, any_size=False)
    mode: Mode = "symbolic" if reference.selection.plugin.backend.symbolic_sizes else "exact"
    return replace(static, mode=mode, symbolic=symbolic)


def _is_about_ones(constraint: Constraint, example: Values) -> bool:
    """Whether the constraint rules out only sizes of 1."""
    symbols = sorted(symbols_in(constraint.text))
    cases = itertools.product(*({1, 2, 3, example[symbol]} for symbol in symbols))
    broken = [sizes for sizes in cases if not constraint.holds(dict(zip(symbols, sizes)))]
    return bool(broken) and all(1 in sizes for sizes in broken)


def _traced(
    selection: Selection, module: nn.Module, call: Call, dims: Sequence[Sequence[int]], saved: SymbolicGraph | None
) -> tuple[Graph, Domain, set[Constraint]]:
    """The graph as it is stored, its domain, and the constraints that come from torch. A saved graph may do."""
    from hal.graph.capture.exporting import capture
    from hal.graph.capture.symbols import Symbols
    from hal.graph.stored.restored import RestoredGraph

    symbols, decompositions = Symbols(dims), selection.plugin.decompositions()
    graph = capture(
        module, call.tensors, call.spec.tensor_names(), decompositions, saved.graph if saved else None, symbols
    )
    if saved is not None and graph is saved.graph:
        return graph, saved.domain, set()
    with stage("sizes"):
        domain, incidental = symbols.domain(graph.module, graph.arguments[len(graph.weights) :])
        return RestoredGraph(graph.stored.text, graph.stored.constants), domain, incidental


def _flat_module(reference: Reference) -> nn.Module:
    source, precision = reference.source, reference.selection.precision
    return source.flat(source.converted(precision), reference.call, reference.results, precision)


def _size(call: Call, place: Place) -> int:
    return call.tensors[place[0]].shape[place[1]]


def _grown(reference: Reference, ones: Sequence[Place], gaps: list[Call]) -> Reference:
    """The tracer fixes a size of 1, so the example gets a 2 in as many of those places as the model takes.

    A call for which the model's result has another structure is added to `gaps`.
    """

    def with_twos(places: Sequence[Place]) -> Call:
        shapes = [list(tensor.shape) for tensor in reference.call.tensors]
        for index, dim in places:
            shapes[index][dim] = 2
        return reference.call.with_tensors(list(map(resized, reference.call.tensors, shapes)))

    by_dim = [[place for place in ones if place[1] == dim] for dim in sorted({dim for _, dim in ones})]
    grown, taken, structure = reference, list[Place](), reference.results._replace(carried=())
    for group in (ones, *by_dim, *([place] for place in ones)):
        if not set(group) <= set(taken):
            with suppress(HalError):
                other = run_reference(reference.selection, reference.source, with_twos([*taken, *group]))
                if other.source is reference.source and other.results._replace(carried=()) == structure:
                    grown, taken = other, [*taken, *group]
                else:
                    gaps.append(other.call)
    return grown


def _safe_to_grow(domain: Domain, call: Call, grown: Sequence[Place]) -> list[Place]:
    """The places to grow in the next try: these, without those that kept the call itself out of the domain."""
    if not grown:
        raise CompileError("the symbolic graph does not take its own example")
    values = domain.values(shapes_of(call))
    symbols = symbols_in(*(constraint.text for constraint in domain.broken(values)))
    shapes = domain.at(values)
    fine = [(i, dim) for i, dim in grown if shapes[i][dim] == 1 and not symbols_in(domain.shapes[i][dim]) & symbols]
    return fine if len(fine) < len(grown) else []


def _capture(
    grown: Reference, dims: Sequence[Place], stuck: Sequence[Place], saved: SymbolicGraph | None
) -> tuple[SymbolicGraph, list[Call]]:
    """The graph, and the calls that the model takes at small sizes and the graph does not."""
    selection, call = grown.selection, grown.call
    module = _flat_module(grown)
    by_input = [[dim for index, dim in dims if index == own] for own in range(len(call.tensors))]
    graph, domain, incidental = _traced(selection, module, call, by_input, saved)
    if saved is not None and graph is saved.graph:
        return saved, []
    with stage("sizes"):
        domain = domain._replace(fixed=(*domain.fixed, *((*place, _NO_LARGER) for place in stuck)))
        example = domain.values(shapes_of(call))
        prober = Prober(grown, module, graph, domain)
        if not prober.agrees_on_example():
            raise CompileError("its graph with symbolic sizes gives other results than the model")
        domain = _within(prober.widened(incidental), saved.domain) if saved else prober.widened(incidental)
        may_split = not (grown.run.uses_rng or call.spec.state)
        return analysed(graph, domain, example, may_split), list(map(call.with_tensors, prober.gaps))


def _within(domain: Domain, outer: Domain) -> Domain:
    """The domain, narrowed to `outer`: a saved graph that is traced again must take no new sizes."""
    renamed = {symbol: f"({domain.shapes[index][dim]})" for symbol, (index, dim) in outer.places().items()}
    pairs = [pair for shapes in zip(domain.shapes, outer.shapes) for pair in zip(*shapes) if isinstance(pair[1], str)]
    ties = [(new, substituted(str(old), renamed)) for new, old in pairs]
    constraints = [Constraint(f"{new} == {old}") for new, old in ties if f"({new})" != old]
    constraints += [each._replace(text=substituted(each.text, renamed)) for each in outer.constraints]
    return domain._replace(constraints=(*constraints, *domain.constraints), fixed=outer.fixed)


def _plan(
    reference: Reference, grown: Reference, symbolic: SymbolicGraph, gaps: Sequence[Call], lengths: Steps | None
) -> SizePlan:
    config, call, domain = reference.selection.config, reference.call, symbolic.domain
    sizes = [(domain.shapes[index][dim], steps) for (index, dim), steps in _bucketed(config, call)]
    buckets = {size: steps for size, steps in sizes if isinstance(size, str) and size in symbolic.example}
    if lengths is not None:
        buckets = {symbol: lengths.up_to(_LONGEST) for symbol, (_, dim) in domain.places().items() if dim}
    mode: Mode = "symbolic" if reference.selection.plugin.backend.symbolic_sizes else "padded"
    if not config.dynamic and not (all(size in buckets for size, _ in sizes) and _needs_masks(symbolic, buckets)):
        mode = "static"
    carried = tuple(
        (index, result) for index, result in grown.results.carried if not symbols_in(*symbolic.results[result])
    )
    reads = reference.run.reads.merged(grown.run.reads)
    return SizePlan(call, grown.results._replace(carried=carried), mode, symbolic, buckets, reads=reads, gaps=gaps)


def _needs_masks(symbolic: SymbolicGraph, buckets: dict[str, list[int]]) -> bool:
    """Whether the buckets need what pad values alone cannot give: a batch that is split, or results at a stride."""
    domain, example = symbolic.domain, symbolic.example
    every_size = all(not domain.broken({**example, name: size}) for name, sizes in buckets.items() for size in sizes)
    strided = any("//" in str(size) for shape in symbolic.results for size in shape)
    return every_size and not symbolic.exact and (strided or rows_of(symbolic, buckets) is not None)


def _varying(config: Config, call: Call, binder: Binder) -> list[Place]:
    """The dimensions that the config lets vary.

    With `dynamic`, an input that is not named also varies where it has a named dimension's position and size.
    """
    every = [(index, dim) for index, tensor in enumerate(call.tensors) for dim in range(tensor.dim())]
    if config.dynamic is True:
        return every
    named = [place for place, _ in _bucketed(config, call)]
    for name, dims in (config.dynamic or {}).items():
        _check_dynamic(name, dims, call, binder)
        named += [place for dim in dims for place in _places_of(call, name, dim)]
    alike = {(dim, call.tensors[index].shape[dim]) for index, dim in named} if config.dynamic else set()
    return [(i, dim) for i, dim in every if (i, dim) in named or (dim, call.tensors[i].shape[dim]) in alike]


def _bucketed(config: Config, call: Call) -> list[tuple[Place, list[int]]]:
    """Each dimension that the config's buckets name, with its sizes."""
    named = [(name, dim, table.sizes) for table in config.buckets for name, dim in table.dims.items()]
    return [(place, sizes) for name, dim, sizes in named for place in _places_of(call, name, dim)]


def _places_of(call: Call, name: str, dim: int) -> list[Place]:
    """The dimension `dim` of each tensor that goes by this name and has that dimension."""
    ranks = {index: call.tensors[index].dim() for index in tensors_named(call, name)}
    return [(index, dim % rank) for index, rank in ranks.items() if -rank <= dim < rank]


def tensors_named(call: Call, name: str) -> list[int]:
    """The indices of the flat inputs with this name: as an argument, inside that argument, or as a key in another."""
    paths = [path for path, node in call.spec.leaves() if node.kind == "tensor"]
    return sorted({place for path, place in zip(paths, call.spec.positions) if name in _names(path)})


def _names(path: str) -> list[str]:
    words = re.findall(r"\w+", path)
    return [path, *words[:1], *words[-1:]]


def _check_dynamic(name: str, dims: Sequence[int], call: Call, binder: Binder) -> None:
    """Raise unless `dynamic` can apply to this name. The name may be an argument that this call leaves out."""
    tensors = [call.tensors[index] for index in tensors_named(call, name)]
    known = [*binder.signature.parameters, *(each for path in call.spec.tensor_names() for each in _names(path))]
    if not tensors and name not in known:
        message = f"dynamic names {name!r}, which is not an argument of forward"
        raise IncompatibleConfigError(message, code="dynamic", help=suggest(name, dict.fromkeys(known)))
    if not tensors and any(name in _names(path) and node.detail is not None for path, node in call.spec.leaves()):
        message = f"dynamic names {name}, which is not a tensor"
        raise IncompatibleConfigError(message, code="dynamic", help="pass a number that changes as a tensor")
    for dim in dims:
        if tensors and not _places_of(call, name, dim):
            message = f"dynamic names dimension {dim} of {name}, which is {spec_of(tensors[0])}"
            raise IncompatibleConfigError(message, code="dynamic", help="count its dimensions from 0")
