"""Putting together one call of a kernel: its operands, and its formula."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx

from hal_mhlo.fusing.layouts import Layout, beneath
from hal_mhlo.kernels.specs import MOST_BUFFERS, POINTWISE, Spec, Step, View
from hal_mhlo.lowering.primitives import kernel
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.passes.rewriting import is_pointwise

MOST_NODES = MOST_BUFFERS // 2 - 2
"""In one formula. Each has at most two operands from outside."""


class KernelCall:
    """It gathers operands as views of them are asked for."""

    def __init__(self, operands: Sequence[Value] = ()) -> None:
        self._tracer = Tracer.current()
        self._operands = [operand.node for operand in operands]
        self._steps: dict[Step, int] = {}

    @property
    def formula(self) -> tuple[Step, ...]:
        return tuple(self._steps)

    def view(self, x: Tensor, suits: Callable[[View], bool] = lambda view: True) -> View:
        """Of the earliest tensor beneath `x` whose view `suits`; or else of `x`, which XLA then makes."""
        for base, layout in beneath(self._tracer.node_of(x)):  # noqa: B007
            if suits(view := View(0, str(x.dtype).removeprefix("torch."), *layout)):
                break
        if base not in self._operands:
            self._operands.append(base)
        return view._replace(buffer=self._operands.index(base))

    def result_view(self, layout: Layout) -> View:
        """For a kernel that has all of its operands."""
        return View(len(self._operands), "float32", *layout)

    def step(self, op: str, *operands: Any) -> int:
        """Its number in the formula."""
        return self._steps.setdefault(Step(op, operands), len(self._steps))

    def load(self, x: Tensor) -> int:
        """The step that gives a stack of matrices."""
        base: Any = beneath(self._tracer.node_of(x))[0][0]
        if base.target is aten.lift_fresh_copy.default and x.dtype == torch.float32:
            return self.step("number", base.args[0].item().hex())
        return self.step("load", self.view(x, has_plain_rows))

    def emit(self, spec: Spec, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Value:
        """Its result."""
        launch = self._tracer.launch(spec, len(self._operands))
        return self._tracer.record(kernel, (launch, *self._operands), {}, shape, dtype)


def has_plain_rows(view: View) -> bool:
    """Whether each row is contiguous, or all one element."""
    return view.stride(2) in (0, 1)


def operator_of(node: Any) -> str | None:
    """Its name in a formula, if it can be in one."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
    if name not in POINTWISE or node.kwargs or not all(isinstance(each, fx.Node) for each in node.args):
        return None
    numbers = node.args[name == "where" :]
    return name if is_pointwise(node) and all(map(is_float32, numbers)) else None


def is_float32(node: Any) -> bool:
    """The one dtype that kernels compute in."""
    return bool(node.meta["tensor_meta"].dtype == torch.float32)
