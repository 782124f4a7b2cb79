"""Whether a symbolic graph also holds at the sizes that the tracer treats as special.

The tracer takes every size to be 2 or more, and torch's operators ask whether sizes are 1 for their own reasons, such
as strides. Those constraints are dropped where the graph proves to be the model there too.
"""

from __future__ import annotations

import itertools
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, Collection, ContextManager, Iterator, Sequence

import torch
from torch import Tensor, fx, nn

from hal.compiler.reference import Reference
from hal.compiler.steps import Step, Steps, same_path
from hal.errors import CompileTimeoutError, HalError
from hal.model.eager import observed
from hal.model.isolation import OwnRandomNumbers, reseed
from hal.model.sizes import Constraint, Domain, Values, evaluate, symbols_in
from hal.model.tensors import resized
from hal.verify.samples import DRAWS

if TYPE_CHECKING:
    from hal.graph import Graph

_SEARCHED = 2048
_BEYOND = 128
_EVERY_COMBINATION = 4
REFUSED, DIFFERS = "the model refuses smaller sizes", "the model takes another path at smaller sizes"


class Prober:
    """Holds a symbolic graph against the flat module that it was captured from."""

    def __init__(self, reference: Reference, module: nn.Module, graph: Graph, domain: Domain) -> None:
        self._reference, self._module, self._graph, self._domain = reference, module, graph, domain
        self._verifier = reference.verifier()
        self._example = domain.values([tensor.shape for tensor in reference.call.tensors])
        self._steps: list[list[Step]] = []
        self.gaps: list[list[Tensor]] = []
        """Inputs that the model takes, and on which the graph is not the model."""

    def widened(self, incidental: Collection[Constraint]) -> Domain:
        """The domain, with the constraints that really hold. `incidental` ones come from torch, not from the model."""
        above_one = [Constraint(f"{symbol} != 1") for symbol in self._example]
        strict = self._domain._replace(constraints=(*self._domain.constraints, *above_one))
        doubtful = {*above_one, *filter(self._is_about_small_sizes, incidental)}
        dropped, kept = set[Constraint](), dict[Constraint, str]()
        passed: dict[str, list[int]] = {}
        failures = []
        for symbol in self._example:
            for broken, sizes in self._regions(strict, symbol).items():
                problem = self.problem({**self._example, symbol: sizes[0]}) if broken <= doubtful else ""
                if problem is None:
                    dropped |= broken
                    passed.setdefault(symbol, []).extend(sizes)
                else:
                    failures.append((broken, problem))
        for broken, problem in failures:
            kept.update(dict.fromkeys(broken - dropped or broken, problem))
        passed = {symbol: sizes for symbol, sizes in passed.items() if self._is_open(strict, symbol, sizes[0], kept)}
        added = []
        for symbols in _combinations(list(passed)):
            values = {**self._example, **{symbol: passed[symbol][0] for symbol in symbols}}
            broken = frozenset(strict.broken(values))
            problem = self.problem(values) if broken <= doubtful - kept.keys() else ""
            if problem is None:
                dropped |= broken
            else:
                added.append(Constraint(" or ".join(f"{symbol} > {passed[symbol][-1]}" for symbol in symbols), problem))
        remaining = [each for each in strict.constraints if each not in dropped or each in kept]
        explained = [each._replace(place=each.place or kept.get(each, "")) for each in remaining]
        return strict._replace(constraints=(*explained, *added))

    def problem(self, values: Values) -> str | None:
        """Why the graph is not the model at these sizes, if it is not."""
        given = list(map(resized, self._reference.call.tensors, self._domain.at(values)))
        # Integers may be lengths or positions, which no longer fit.
        small = [tensor.clamp(max=1) if tensor.dtype in (torch.int32, torch.int64) else tensor for tensor in given]
        zeros = [tensor.clamp(max=0) if tensor.dtype in (torch.int32, torch.int64) else tensor for tensor in given]
        for inputs in (given, small, zeros):
            agrees = self._agrees(inputs, values)
            if agrees is not None:
                drawn = self._reference.sampler(inputs).draw(DRAWS[0], 0)
                if agrees and (values == self._example or self._agrees(drawn, values, steps=False) is not False):
                    return None
                self.gaps.append(inputs)
                return DIFFERS
        return REFUSED

    def _agrees(self, inputs: Sequence[Tensor], values: Values, steps: bool = True) -> bool | None:
        """None if eager refuses them. Equal results may be luck, so the model must also take the same steps."""
        try:
            expected, taken = self._eager(inputs)
        except CompileTimeoutError:
            raise
        except Exception as error:
            return False if isinstance(error, HalError) else None
        try:
            if steps and values != self._example and not self._takes_usual_path(taken, inputs):
                return False
            with self._seeded():
                weights = [weight.read(self._module) for weight in self._graph.weights]
                actual = _ShapeChecker(self._graph.module, values).run(*weights, *inputs)
        except CompileTimeoutError:
            raise
        except Exception:
            return False
        kinds = [[(tensor.shape, tensor.dtype) for tensor in results] for results in (actual, expected)]
        return kinds[0] == kinds[1] and (self._reference.run.random or self._verifier.is_near(actual, expected, inputs))

    def _eager(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[Any]]:
        def run(watch: bool) -> tuple[Sequence[Tensor], list[Any]]:
            recorder = Steps()
            with self._seeded(), recorder if watch else nullcontext():
                return self._module(*inputs), recorder.taken

        return observed(run)

    def _seeded(self) -> ContextManager[Any]:
        reseed(0)
        return OwnRandomNumbers() if self._reference.run.drew else nullcontext()

    def _usual_steps(self, inputs: Sequence[Tensor]) -> list[list[Step]]:
        """With these values: at the example's sizes, and at others that the graph takes."""
        steps = [self._eager(list(map(resized, inputs, self._domain.at(self._example))))[1]]
        other = dict(self._example)
        for symbol, size in self._example.items():
            sizes = (each for step in range(1, _BEYOND) for each in (size + step, size - step) if each > 1)
            other[symbol] = next((each for each in sizes if not self._domain.broken({**other, symbol: each})), size)
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):
            return [*steps, self._eager(list(map(resized, inputs, self._domain.at(other))))[1]]
        return steps * 2

    def _takes_usual_path(self, steps: Sequence[Step], inputs: Sequence[Tensor]) -> bool:
        """Eager code may branch on values too, as on a mask with no holes. So the inputs' own get a try as well."""
        self._steps = self._steps or self._usual_steps(self._reference.call.tensors)
        return same_path(steps, *self._steps) or same_path(steps, *self._usual_steps(inputs))

    def _is_about_small_sizes(self, constraint: Constraint) -> bool:
        """As against one such as `size % 4 == 0`."""
        larger = itertools.product(symbols_in(constraint.text), range(_BEYOND))
        return all(constraint.holds({**self._example, name: self._example[name] + more}) for name, more in larger)

    def _regions(self, domain: Domain, symbol: str) -> dict[frozenset[Constraint], list[int]]:
        """The sizes below the example's that break constraints, grouped by which."""
        own = domain._replace(constraints=tuple(each for each in domain.constraints if symbol in symbols_in(each.text)))
        regions: dict[frozenset[Constraint], list[int]] = {}
        for size in range(1, min(self._example[symbol], _SEARCHED)):
            regions.setdefault(frozenset(own.broken({**self._example, symbol: size})), []).append(size)
        return {broken: sizes for broken, sizes in regions.items() if broken}

    def _is_open(self, domain: Domain, symbol: str, size: int, kept: Collection[Constraint]) -> bool:
        return not any(each in kept for each in domain.broken({**self._example, symbol: size}))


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


def _combinations(symbols: Sequence[str]) -> Iterator[tuple[str, ...]]:
    counts = range(2, len(symbols) + 1) if len(symbols) <= _EVERY_COMBINATION else [len(symbols)]
    return (each for count in counts for each in itertools.combinations(symbols, count))
