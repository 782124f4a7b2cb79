"""Refusing a backward that has side effects in Python, since a compiled backward runs none."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hal._torch.autograd import function_of
from hal._torch.eager import MODULE_TABLES
from hal.errors import CompileError
from hal.frontend.eager import observed
from hal.frontend.effects import names_of
from hal.frontend.isolation import private_rng
from hal.frontend.snapshots import Snapshot
from hal.frontend.survey import Survey
from hal.jobs.train.graphs.marks import custom_nodes
from hal.jobs.train.source import Bound, Function, plain_kernels


class _NotingHooks(TorchFunctionMode):
    """Collects the hooks that are registered on tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.hooks: list[Callable[..., Any]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.register_hook:
            self.hooks.append(args[1])
        return function(*args, **(kwargs or {}))


def refuse_python_side_effects(function: Function, inputs: Sequence[Tensor], draws: bool) -> None:
    """Run any custom backward or tensor hook in eager, and raise if it changes a Python value."""
    primals = function.primals(inputs, function.tracked)
    with torch.enable_grad(), plain_kernels(), private_rng(enabled=draws):
        if not function.has_gradients or not _forward(function, primals)[2]:
            return
        # The backward may write to the weights, which lie in the caller's memory.
        primals = [primal.detach().clone().requires_grad_(primal.requires_grad) for primal in primals]
        bound, results, code = _forward(function, primals)
        model = bound.module.model
        vars(model)["backward"] = code  # So that the survey reaches their globals and closures.
        snapshot, tracked = Snapshot(model), [primals[place] for place in function.tracked]
        try:
            torch.autograd.grad(results, tracked, [*map(torch.ones_like, results)], allow_unused=True)
            changes = snapshot.changes(snapshot.before, Survey(model))
        finally:
            snapshot.undo()
    # A buffer that the backward replaces is written back, like one that it writes into.
    if paths := [change.path for change in changes if change.path[0][1] not in MODULE_TABLES]:
        names = ", ".join(names_of(paths))
        raise CompileError(
            f"a custom backward or a tensor's hook sets Python values, which a compiled backward cannot: {names:.300}",
            code="python-state",
            help="write into a buffer; or return the tensor from forward, and register the hook on that result",
        )


def _forward(function: Function, primals: Sequence[Tensor]) -> tuple[Bound, list[Tensor], list[Callable[..., Any]]]:
    """The copy of the model that ran, its results that require a gradient, and the Python that their backward runs."""

    def run(watch: bool) -> tuple[Bound, list[Tensor], list[Callable[..., Any]]]:
        bound, mode = function.bound(primals), _NotingHooks()
        with mode if watch else nullcontext():
            results = [result for result in bound.compute() if result.requires_grad]
        return (
            bound,
            results,
            [*mode.hooks, *(function_of(node).backward for node in custom_nodes(results))],
        )

    return observed(run)
