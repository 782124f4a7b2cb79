"""Finding whether a symbolic graph is also right at size 1, and at other small sizes that its guards exclude.

The tracer assumes that every size is 2 or more. Torch's operators add *incidental* guards, which ask whether a size is
1 for their own reasons, such as strides. A *probe* runs the graph and the model at sizes that break such constraints,
and the constraints are dropped if the two agree.

Torch's `backed_size_oblivious` cannot replace the probes (tried on torch 2.13 and 2.16). It traces
`x / x.squeeze().shape[0]` with no guard, so for a batch of 1 the graph silently divides by the wrong size. It also
keeps incidental guards, so a BERT whose first input is one token is exported three times instead of once.
"""

from __future__ import annotations

import gc
import itertools
import sys
from contextlib import nullcontext, suppress
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Collection, ContextManager, NamedTuple, Sequence

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from hal._torch.eager import tree_flatten
from hal.compiler.reference import Reference
from hal.errors import CompileTimeoutError, HalError
from hal.frontend.domain import Constraint, Domain, Values, evaluate, symbols_in
from hal.frontend.eager import observed
from hal.frontend.frames import is_model_code
from hal.frontend.isolation import private_rng, reseed
from hal.frontend.tensors import find_leaves, resized, spec_of
from hal.verify.samples import DRAWS

if TYPE_CHECKING:
    from hal.graph import Graph

_MAX_SMALL_SIZE = 2048
_NEARBY_SIZES = 128
_MAX_COMBINED_SYMBOLS = 4
_INDEX_DTYPES = (torch.int32, torch.int64)
_REFUSED, _DIFFERS = "the model refuses smaller sizes", "the model takes another path at smaller sizes"


class _Probe(NamedTuple):
    """The outcome of a probe: the constraints that its sizes break, and whether they are needed."""

    broken: frozenset[Constraint]
    problem: str
    """Why the graph cannot serve those sizes; empty if it can."""


class _EagerFailed(Exception):
    """The model raises an error for these inputs."""


class Prober:
    """Compares a symbolic graph with the flat module that it was captured from."""

    def __init__(self, reference: Reference, module: nn.Module, graph: Graph, domain: Domain) -> None:
        self._reference, self._module, self._graph, self._domain = reference, module, graph, domain
        self._verifier = reference.verifier()
        self._example = domain.values([tensor.shape for tensor in reference.call.tensors])
        self._example_paths: list[CodePath] = []
        self.gaps: list[list[Tensor]] = []
        """Inputs that the model takes, and on which the graph differs from the model."""

    def agrees_on_example(self) -> bool:
        """Whether the graph gives eager's results at the example's own sizes."""
        with suppress(_EagerFailed):
            return self._same_results(self._reference.call.tensors, self._example)
        return False

    def widened(self, incidental: Collection[Constraint]) -> Domain:
        """The domain without the constraints that prove needless. `incidental` has those that come from torch."""
        above_one = [Constraint(f"{symbol} != 1") for symbol in self._example]
        strict = self._domain._replace(constraints=(*self._domain.constraints, *above_one))
        droppable = {*above_one, *filter(self._is_about_small_sizes, incidental)}
        # First one symbol at a time, with the others at the example's sizes.
        probes = [
            (symbol, sizes, self._probe(strict, {symbol: sizes[0]}, droppable))
            for symbol in self._example
            for sizes in self._regions(strict, symbol)
        ]
        dropped = {constraint for _, _, probe in probes if not probe.problem for constraint in probe.broken}
        kept: dict[Constraint, str] = {}
        for _, _, probe in probes:
            if probe.problem:  # Its sizes must stay excluded; if possible, by constraints that no other probe drops.
                kept.update(dict.fromkeys(probe.broken - dropped or probe.broken, probe.problem))
        small: dict[str, list[int]] = {}
        for symbol, sizes, probe in probes:
            if probe.broken.isdisjoint(kept):
                small.setdefault(symbol, []).extend(sizes)
        # Then several at once, since a model may branch only where both batch and length are 1.
        added = []
        counts = range(2, len(small) + 1) if len(small) <= _MAX_COMBINED_SYMBOLS else [len(small)]
        for symbols in (each for count in counts for each in itertools.combinations(small, count)):
            probe = self._probe(strict, {symbol: min(small[symbol]) for symbol in symbols}, droppable - kept.keys())
            if probe.problem:
                added.append(Constraint(" or ".join(f"{each} > {max(small[each])}" for each in symbols), probe.problem))
            else:
                dropped |= probe.broken
        remaining = [each for each in strict.constraints if each not in dropped or each in kept]
        return strict._replace(constraints=(*(c._replace(place=c.place or kept.get(c, "")) for c in remaining), *added))

    def _probe(self, strict: Domain, sizes: Values, droppable: Collection[Constraint]) -> _Probe:
        values = {**self._example, **sizes}
        broken = frozenset(strict.broken(values))
        if not broken.issubset(droppable):
            return _Probe(broken, _DIFFERS)
        given = list(map(resized, self._reference.call.tensors, self._domain.at(values)))
        for limit in (None, 1, 0):  # Integers may be lengths or positions, which no longer fit.
            inputs = [t.clamp(max=limit) if limit is not None and t.dtype in _INDEX_DTYPES else t for t in given]
            with suppress(_EagerFailed):
                if self._equals_model(inputs, values):
                    return _Probe(broken, "")
                self.gaps.append(inputs)
                return _Probe(broken, _DIFFERS)
        return _Probe(broken, _REFUSED)

    def _equals_model(self, inputs: Sequence[Tensor], values: Values) -> bool:
        """Equal results may be luck, so the model must also take its usual path."""
        if not self._same_results(inputs, values):
            return False
        path = self._path(inputs)
        self._example_paths = self._example_paths or self._usual_paths(self._reference.call.tensors)
        # Eager code may branch on values too, as on a mask with no holes. So these inputs' values are tried too.
        if not (path.follows(self._example_paths) or path.follows(self._usual_paths(inputs))):
            return False
        with suppress(_EagerFailed):
            return self._same_results(self._reference.sampler(inputs).draw(DRAWS[0], 0), values)
        return True

    def _same_results(self, inputs: Sequence[Tensor], values: Values) -> bool:
        expected = self._eager(inputs)
        try:
            with self._seeded():
                weights = [weight.read(self._module) for weight in self._graph.weights]
                actual = _ShapeChecker(self._graph.module, values).run(*weights, *inputs)
        except CompileTimeoutError:
            raise
        except Exception:
            return False
        if expected is None or list(map(spec_of, actual)) != list(map(spec_of, expected)):
            return False
        return self._reference.run.random or self._verifier.is_near(actual, expected, inputs)

    def _eager(self, inputs: Sequence[Tensor], path: CodePath | None = None) -> Sequence[Tensor] | None:
        """Eager's flat results; None if its result has another structure than the example's."""

        def run(watch: bool) -> Sequence[Tensor]:
            with self._seeded(), path if path and watch else nullcontext():
                results: Sequence[Tensor] = self._module(*inputs)
                return results

        try:
            return observed(run)
        except CompileTimeoutError:
            raise
        except HalError:
            return None
        except Exception as error:
            raise _EagerFailed from error

    def _path(self, inputs: Sequence[Tensor]) -> CodePath:
        path = CodePath()
        self._eager(inputs, path)
        return path

    def _usual_paths(self, inputs: Sequence[Tensor]) -> list[CodePath]:
        """The model's paths on these values: at the example's sizes, and at nearby sizes that the graph takes."""
        other = dict(self._example)
        for symbol, size in self._example.items():
            sizes = (each for step in range(1, _NEARBY_SIZES) for each in (size + step, size - step) if each > 1)
            other[symbol] = next((each for each in sizes if not self._domain.broken({**other, symbol: each})), size)
        paths = []
        for values in (self._example, other):
            with suppress(_EagerFailed):
                paths.append(self._path(list(map(resized, inputs, self._domain.at(values)))))
        return [*paths, *paths, CodePath(), CodePath()][:2]

    def _seeded(self) -> ContextManager[Any]:
        reseed(0)
        return private_rng(enabled=self._reference.run.uses_rng)

    def _is_about_small_sizes(self, constraint: Constraint) -> bool:
        """Whether the constraint holds at all sizes above the example's, which `size % 4 == 0` does not."""
        larger = itertools.product(symbols_in(constraint.text), range(_NEARBY_SIZES))
        return all(constraint.holds({**self._example, name: self._example[name] + more}) for name, more in larger)

    def _regions(self, domain: Domain, symbol: str) -> list[list[int]]:
        """The sizes below the example's that break constraints, grouped by the constraints that they break."""
        relevant = domain._replace(constraints=tuple(c for c in domain.constraints if symbol in symbols_in(c.text)))
        regions: dict[tuple[Constraint, ...], list[int]] = {}
        for size in range(1, min(self._example[symbol], _MAX_SMALL_SIZE)):
            regions.setdefault(tuple(relevant.broken({**self._example, symbol: size})), []).append(size)
        return [sizes for broken, sizes in regions.items() if broken]


class _ShapeChecker(fx.Interpreter):
    """Raises where a tensor does not have the shape that the graph has on record."""

    def __init__(self, module: fx.GraphModule, values: Values) -> None:
        super().__init__(module)
        self.extra_traceback, self._values = False, values

    def run_node(self, node: fx.Node) -> Any:
        result, sizes = super().run_node(node), node.meta["sizes"]
        known = isinstance(result, Tensor) and isinstance(sizes, tuple) and None not in sizes
        if known and result.shape != tuple(evaluate(size, self._values) for size in sizes):
            raise ValueError(f"{node.name} has another shape")
        return result


class CodePath(TorchFunctionMode):
    """Records what runs inside its `with` block, to tell whether the model takes the same path at another size."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        """Each call of torch that gives a tensor: the function's name, then its numbers, strings and parameters."""
        self.instructions: set[tuple[CodeType, int]] = set()
        """The bytecode instructions of the model's own Python that ran."""

    def __enter__(self) -> Any:
        self._tracer, self._collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # The collector's callbacks and finalizers would pass for the model's own code.
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame has asked before.
        sys.settrace(self._trace)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        sys.settrace(self._tracer)
        if self._collects:
            gc.enable()
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if find_leaves(result):
            # Libraries switch is_causal off for a single token, where it makes no difference.
            leaves = [] if function is nn.functional.scaled_dot_product_attention else tree_flatten((args, kwargs))[0]
            settings = [repr(leaf) for leaf in leaves if isinstance(leaf, (int, float, str, slice))]
            weights = [id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)]
            self.calls.append((getattr(function, "__name__", ""), *settings, *weights))
        return result

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "call":
            if not is_model_code(frame):
                return None
            frame.f_trace = self._trace  # From Python 3.13, a frame with no tracer yet ignores the next line.
            frame.f_trace_opcodes = True
        self.instructions.add((frame.f_code, frame.f_lasti))
        return self._trace

    def follows(self, usual: Sequence[CodePath]) -> bool:
        """Whether this path equals the `usual` paths, of two runs at ordinary sizes.

        An argument may differ if it differs between those two runs as well. This run may skip code, as
        `length > 1 and flag` does, but may run none of its own: such code could branch on what the tracer never saw.
        """
        first, second = (path.calls for path in usual)
        second = second if list(map(len, second)) == list(map(len, first)) else first
        parts = (part for three in zip(self.calls, first, second) for part in zip(*three))
        return (
            self.instructions <= usual[0].instructions | usual[1].instructions
            and list(map(len, self.calls)) == list(map(len, first))
            and all(here == one or one != other for here, one, other in parts)
        )
