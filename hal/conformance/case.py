"""A conformance case, and the tools that it is given."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from hal.api.compiling import compile
from hal.api.module import CompiledModel
from hal.errors import summarize
from hal.frontend.tensors import spec_of
from hal.frontend.tree import Flattener, paths
from hal.verify.ties import settle
from hal.verify.tolerance import TOLERANCES, Difference, coarsest, compare, is_rounding, numbers

Maker = Callable[[], Tensor]
"""Makes one of a case's inputs, so that each call gets a new tensor."""


class Wrong(AssertionError):
    """The compiled model did not do what eager PyTorch does."""


class Excluded(Exception):
    """The case cannot judge the backend, for example because eager PyTorch cannot run the case."""


class Function(nn.Module):
    """A function as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Subject:
    """The backend under test. hal's verification is off, so that the case itself sees a wrong result."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = {**config, "verify": False, "cache": False}
        self.compiled: list[CompiledModel] = []

    def compile(self, model: Callable[..., Any], inputs: Any = None, **overrides: Any) -> CompiledModel:
        """Compile a module or a function."""
        module = model if isinstance(model, nn.Module) else Function(model)
        self.compiled.append(compile(module, self.config, inputs=inputs, **overrides))
        return self.compiled[-1]

    def agrees(self, model: Callable[..., Any], *calls: tuple[Any, ...]) -> None:
        """Compile for the first call; then each call's result, and what it mutates, must be eager's."""
        unused, eager, expectations = copy.deepcopy(model), copy.deepcopy(model), []
        for call in calls:
            try:
                expectations.append(copy.deepcopy(_outcome(eager, [call])))
            except (RuntimeError, NotImplementedError) as error:
                raise Excluded(f"eager PyTorch cannot run it here: {summarize(error)}") from error
        compiled = self.compile(model, calls[0])

        def replay(count: int) -> Any:
            return _outcome(copy.deepcopy(unused), calls[:count])

        for count, (arguments, expected) in enumerate(zip(map(copy.deepcopy, calls), expectations), 1):
            actual = compiled(*arguments), arguments, _buffers(model)
            expect(actual, expected, "(result, arguments, buffers)", eager=partial(replay, count))

    def close(self) -> None:
        """Release everything that was compiled."""
        for compiled in self.compiled:
            compiled.close()


@dataclass(frozen=True)
class Case:
    """One check. Every backend must pass the `basic` ones, without fallback."""

    name: str
    run: Callable[[Subject], None]
    basic: bool = False
    subnormal: bool = False
    """Whether the case needs subnormal numbers. Some hardware has none, so a wrong result may be a known failure."""


def floats(*shape: int, dtype: torch.dtype = torch.float32) -> Maker:
    """Normal random numbers."""
    return lambda: torch.randn(shape).to(dtype)


def integers(*shape: int, low: int = -9, high: int = 10, dtype: torch.dtype = torch.int64) -> Maker:
    """Random, from `low` to below `high`."""
    return lambda: torch.randint(low, high, shape).to(dtype)


def exactly(values: Any, dtype: torch.dtype | None = None) -> Maker:
    """A tensor of these values."""
    return lambda: torch.tensor(values, dtype=dtype)


def expect(
    actual: Any, expected: Any, name: str = "result", precise: Any = None, eager: Callable[[], Any] | None = None
) -> None:
    """Raise `Wrong` unless structure, shapes, dtypes and values agree.

    With eager's `precise` result in a finer type, a value may be about as far from that as `expected` is.
    With `eager`, which computes `expected` again, any valid choice among equals will do.
    """
    got, want = Flattener(), Flattener()
    structure = want.visit(expected)
    if got.visit(actual) != structure:
        raise Wrong(f"{name} is {actual!r:.200}, but eager gives {expected!r:.200}")
    names = [path for path, node in paths(structure, name) if node.kind == "tensor"]
    try:
        _expect_tensors(names, got.tensors, want.tensors, tensors_of(precise))
    except Wrong:
        settled = eager and settle(lambda: tensors_of(eager()), got.tensors, _compare)
        if not settled:
            raise
        # The precise result made eager's own choices, so it speaks only for the tensors that are still the same.
        finer = [
            new if _compare(new, old).wrong else exact
            for new, old, exact in zip(settled.expected, want.tensors, tensors_of(precise))
        ]
        _expect_tensors(names, settled.actual, settled.expected, finer)


def _expect_tensors(
    names: Sequence[str], actual: Sequence[Tensor], expected: Sequence[Tensor], precise: Sequence[Tensor]
) -> None:
    for path, mine, theirs, exact in zip(names, actual, expected, precise or expected):
        require(spec_of(mine) == spec_of(theirs), f"{path} is {spec_of(mine)}, but eager gives {spec_of(theirs)}")
        difference = _compare(mine, theirs)
        if difference.wrong and (exact is theirs or not is_rounding(mine, theirs, exact, coarsest([theirs.dtype]), ())):
            at = difference.worst
            values = f"at {list(at)} it is {numbers(mine)[at].item():.7g}, not {numbers(theirs)[at].item():.7g}"
            raise Wrong(f"{path} has {difference.wrong} wrong values: {values}")


def require(condition: object, problem: str) -> None:
    """Raise `Wrong` unless the condition holds."""
    if not condition:
        raise Wrong(problem)


def _compare(actual: Tensor, expected: Tensor) -> Difference:
    return compare(actual, expected, TOLERANCES[coarsest([expected.dtype])], None)


def tensors_of(tree: Any) -> list[Tensor]:
    """The tensors in a nested result, in order."""
    flattener = Flattener()
    flattener.visit(tree)
    return flattener.tensors


def _outcome(model: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Any:
    """After these calls in eager PyTorch: the last one's result and arguments, and the buffers."""
    with torch.no_grad():
        for arguments in map(copy.deepcopy, calls):
            result = model(*arguments)
    return result, arguments, _buffers(model)


def _buffers(model: object) -> dict[str, Tensor]:
    return dict(model.named_buffers()) if isinstance(model, nn.Module) else {}
