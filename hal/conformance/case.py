"""A conformance case, and the tools that it is given."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn

from hal.facade.compiled import CompiledModel, compile
from hal.model.calls import spec_of
from hal.model.tree import Flattener, paths
from hal.verify.tolerance import TOLERANCES, coarsest, compare


class Wrong(AssertionError):
    """The compiled model did not do what eager PyTorch does."""


class Function(nn.Module):
    """A function as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function."""
        return self.function(*args, **kwargs)


class Subject:
    """The backend under test. It compiles without verification, so that a wrong result shows as one."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = {**config, "verify": False}
        self.compiled: list[CompiledModel] = []

    def compile(self, model: Callable[..., Any], inputs: Any = None, **overrides: Any) -> CompiledModel:
        """Compile a module or a function."""
        module = model if isinstance(model, nn.Module) else Function(model)
        self.compiled.append(compile(module, self.config, inputs=inputs, **overrides))
        return self.compiled[-1]

    def agrees(self, model: Callable[..., Any], *calls: tuple[Any, ...]) -> None:
        """Compile for the first call; then each call's result, and what it mutates, must be eager's."""
        eager = copy.deepcopy(model)
        compiled = self.compile(model, calls[0])
        for arguments in calls:
            mine, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
            with torch.no_grad():
                expect(compiled(*mine), eager(*theirs))
            expect(mine, theirs, "arguments")
            if isinstance(eager, nn.Module):
                expect(dict(compiled.named_buffers()), dict(eager.named_buffers()), "buffers")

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


def expect(actual: Any, expected: Any, name: str = "result") -> None:
    """Raise `Wrong` unless structure, shapes, dtypes and values agree."""
    got, want = Flattener(), Flattener()
    structure = want.visit(expected)
    if got.visit(actual) != structure:
        raise Wrong(f"{name} is {actual!r:.200}, but eager gives {expected!r:.200}")
    names = [path for path, node in paths(structure, name) if node.kind == "tensor"]
    for path, mine, theirs in zip(names, got.tensors, want.tensors):
        _expect_tensor(mine, theirs, path)


def require(condition: object, problem: str) -> None:
    """Raise `Wrong` unless the condition holds."""
    if not condition:
        raise Wrong(problem)


def _expect_tensor(actual: Tensor, expected: Tensor, name: str) -> None:
    require(
        spec_of(actual) == spec_of(expected),
        f"{name} is {spec_of(actual)}, but eager gives {spec_of(expected)}",
    )
    difference = compare(actual, expected, TOLERANCES[coarsest([expected.dtype])], None)
    require(not difference.wrong, f"{name} has {difference.wrong} wrong values, by up to {difference.largest:.3g}")
