"""Choosing how to lower one operator: by a rule of this backend, or else by a PyTorch decomposition."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_map_only

from hal_mhlo.lowering.primitives import convert
from hal_mhlo.lowering.tracing import Unsupported, Value, leaves, values_in

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
COMPLEX_RULES: dict[Any, Callable[..., Any]] = {}
"""Used instead of `RULES` for a call in which anything is complex."""


def rule(*operators: Any, table: dict[Any, Callable[..., Any]] = RULES) -> Callable[[Rule], Rule]:
    """Register a lowering. It gets every argument of the schema, and may return NotImplemented."""

    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(operators, function))
        return function

    return register


class Dispatcher:
    """Applies operators to values."""

    def __init__(self) -> None:
        self._decomposing: list[Any] = []

    def __call__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Lower one call of an operator."""
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        result = NotImplemented
        table = COMPLEX_RULES if any(map(_is_complex, leaves((args, kwargs)))) else RULES
        if op in table:
            positional, keywords = complete(op, args, kwargs)
            result = table[op](*positional, **keywords)
        if result is NotImplemented:
            result = self._decompose(op, args, kwargs)
        result = tree_map_only(Value, lambda value: value.twin(), result)
        if op.is_view:
            for value in values_in((args[0], result)):
                value.aliased = True
        return result

    def _decompose(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Decompositions go both ways between ATen and prims, and some call themselves on simpler arguments.
        if self._decomposing.count(op) > 2:
            raise Unsupported
        self._decomposing.append(op)
        try:
            result = NotImplemented
            if op.namespace == "prims" and hasattr(op, "impl_aten"):
                result = op.impl_aten(*args, **kwargs)
            elif op in decomposition_table:
                result = decomposition_table[op](*args, **kwargs)
            if result is NotImplemented:
                result = op.decompose(*args, **kwargs)
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise Unsupported(f"it needs {op}" if self._decomposing else "")
        return result

    def _in_place(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Decompositions update their temporaries in place, which is safe while nothing views them."""
        target, name = args[0], op.overloadpacket.__name__
        functional = (
            getattr(getattr(torch.ops.aten, name[:-1], None), op._overloadname, None) if name[-1] == "_" else None
        )
        if functional is None or not isinstance(target, Value) or (target.aliased and not functional.is_view):
            raise Unsupported(f"it needs {op}")
        result = convert(self(functional, args, kwargs), target.dtype)
        if name in ("squeeze_", "unsqueeze_"):
            with torch._C._DisableTorchDispatch():
                op(*args, **kwargs)
        if result.shape != target.shape:
            raise Unsupported(f"it needs {op}")
        target.node = target.tracer.lift(result).node
        return target


def complete(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every argument of the schema: by position where it can be, and by name otherwise."""
    positional, keywords = list(args), {}
    for argument in op._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return positional, keywords


def on_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments for computing a constant here, wherever the model is."""
    return {name: torch.device("cpu") if name == "device" else value for name, value in kwargs.items()}


def _is_complex(leaf: Any) -> bool:
    dtype = leaf.dtype if isinstance(leaf, Tensor) else leaf
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(leaf, complex)
